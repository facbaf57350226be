"""How many of the nearest rows by whole embedding EVA's search finds: python benchmarks/recall.py RUN_FOLDER

The run must plan by the trajectories method.
"""

import sys

import numpy as np
import torch

import backtrail as bt

COUNT, QUERIES = 10, 200

if __name__ == "__main__":
    memory = bt.load(sys.argv[1]).loop.planner.embeddings
    slots = np.flatnonzero(memory.store.has_action)
    stored = memory.embeddings(slots)
    asked = np.random.default_rng(0).choice(len(slots), min(QUERIES, len(slots)), replace=False)
    exact = slots[torch.cdist(stored[asked], stored).topk(COUNT + 1, largest=False).indices]
    found = memory.nearest(memory.keys(stored[asked]), COUNT + 1)[0] % memory.store.size
    print(f"{np.mean([len(set(a) & set(b) - {own}) / COUNT for a, b, own in zip(exact, found, slots[asked])]):.0%}")
