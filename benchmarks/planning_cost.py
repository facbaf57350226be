"""The time a step of each of EVA's planners against DQN's, both with the light preset and a full replay."""

import time
from statistics import median

import torch
from common import GAME, TRAJECTORIES, atari_agent, fill_by_repeating, verdict

import backtrail as bt
from backtrail.envs.make import open_envs
from backtrail.settings.run import EnvSettings

WARM_UP, STEPS, ROUNDS = 3200, 960, 5
PLANNERS = {"graph": {"planner": "GraphPlanner"}, "trajectories": TRAJECTORIES}
TARGETS = {100_000: dict(graph=1.15, trajectories=1.25), 1_000_000: dict(graph=1.15, trajectories=1.5)}


def seconds_for(agent, envs):
    marks = {}
    hooks = [lambda envs, agent, t: marks.setdefault(t, time.perf_counter())]
    bt.train(agent, envs, STEPS + 16, eval_interval=None, hooks=hooks, progress=False)
    return marks[STEPS + 16] - marks[16]


def filled(agent, envs):
    bt.train(agent, envs, WARM_UP, eval_interval=None, progress=False)
    fill_by_repeating(agent)
    return agent


def main(short):
    envs = open_envs(GAME, 16, 0, EnvSettings(), threads=max(torch.get_num_threads() - 1, 1))  # as train would
    for capacity, targets in list(TARGETS.items())[: 1 if short else None]:
        dqn = filled(atari_agent(bt.agents.DQN, capacity), envs)
        for name, target in targets.items():
            eva = filled(atari_agent(bt.agents.EVA, capacity, **PLANNERS[name]), envs)
            ratios = sorted(seconds_for(eva, envs) / seconds_for(dqn, envs) for _ in range(ROUNDS))
            print(
                f"  {name}, {capacity:,} steps in replay: {median(ratios):.2f}x DQN's time ({ratios[0]:.2f} to "
                f"{ratios[-1]:.2f}); target {target}x {verdict(median(ratios) <= target)}",
                flush=True,
            )
