"""Does planning make a half-trained Pong agent play better?

python results/scripts/planning_variants.py

One network and one replay for each seed are played with several planners, so nothing but planning differs. The
measure is the mean reward in 1,000 steps of 16 games.
"""

import csv
from pathlib import Path

import numpy as np

import backtrail as bt

GAME, RUNS = "PongNoFrameskip-v4", Path("runs/planning-variants")
OUT = Path(__file__).parents[1] / "planning/variants.csv"
HALF_TRAINED = {  # these settings get there quickly
    "agent": "eva",
    "env": GAME,
    "preset": "light",
    "seeds": "100-101",
    "planner": "TrajectoryPlanner",
    "steps": 56_000,
    "eval_interval": "none",
    "advantage_learning": 0.7,
    "gamma": 0.98,
    "n_step": 5,
    "optimization": {"final_lr_ratio": 0.1},
}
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
    store, memory = agent.replay.store, agent.loop.planner.embeddings
    for slots in np.array_split(np.arange(store.extent), store.extent // 256):
        memory.write(slots, agent.network.infer(store.read(slots), agent.device)[1])


def scores_of(run):
    found = {name: score(bt.load(run, **settings)) for name, settings in VARIANTS.items()}
    agent = bt.load(run)
    bt.train(agent, GAME, outdir=run, resume=True)  # the run is finished, so this only brings back its replay
    renew_embeddings(agent)
    return {"seed": agent.seed, **found, "no stale embeddings": score(agent)}


if __name__ == "__main__":
    rows = [scores_of(run) for run in bt.run_study(HALF_TRAINED, RUNS).finished]
    with open(OUT, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(OUT.read_text())
