"""Does planning make a half-trained Pong agent play better? python results/planning_variants.py

One network and one replay for each seed are played with several planners, so nothing but planning differs. The
measure is the mean reward in 1,000 steps of 16 games. Seeds that are done are skipped.
"""

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np

import backtrail as bt

GAME, STEPS, SEEDS = "PongNoFrameskip-v4", 56_000, (100, 101)
LEARNER = dict(advantage_learning=0.7, gamma=0.98, n_step=5, optimization={"final_lr_ratio": 0.1})  # quick to get there
OUT = Path(__file__).with_name("planning-variants.csv")
VARIANTS = {
    "no planning": {"memory_weight": 0},
    "memory_weight=0.1": {"memory_weight": 0.1},
    "memory_weight=0.4": {"memory_weight": 0.4},
    "memory_weight=0.8": {"memory_weight": 0.8},
    "neighbours=25": {"memory_weight": 0.4, "planning": {"neighbours": 25}},
    "interval=4": {"memory_weight": 0.4, "planning": {"interval": 4}},
    "length=8": {"memory_weight": 0.4, "planning": {"length": 8}},
    "whole keys": {"memory_weight": 0.4, "planning": {"key_size": None}},
}


def score(agent):
    return bt.evaluate(agent, GAME, 16, "stochastic", max_episode_steps=1000).mean


def renew_embeddings(agent):
    """Encode every stored frame with today's network, so that no embedding is stale."""
    store, memory = agent._replay.store, agent._replay.memory
    for slots in np.array_split(np.arange(store.extent), store.extent // 256):
        memory.write(slots, agent._network.infer(store.read(slots), agent.device)[1])


def scores_of(seed):
    agent = bt.agents.EVA(*bt.spaces_of(GAME), seed=seed, **LEARNER)
    bt.train(agent, GAME, STEPS, eval_interval=None, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        agent.save(folder)
        found = {name: score(bt.load(folder, **settings)) for name, settings in VARIANTS.items()}
    renew_embeddings(agent)
    return {"seed": seed, **found, "no stale embeddings": score(agent)}


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:] or SEEDS):
        if not OUT.exists() or f"\n{seed}," not in OUT.read_text():
            row = scores_of(seed)
            with open(OUT, "a", newline="") as file:
                writer = csv.DictWriter(file, row, lineterminator="\n")
                if not file.tell():
                    writer.writeheader()
                writer.writerow(row)
    print(OUT.read_text())
