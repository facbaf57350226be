"""The time a step of EVA's trajectories method against DQN's, both with the light preset and a full replay."""

import time
from statistics import median

import torch
from common import GAME, TRAJECTORIES, atari_agent, fill_by_repeating, verdict

import backtrail as bt
from backtrail.envs.make import open_envs
from backtrail.settings.run import EnvSettings

WARM_UP, STEPS, ROUNDS = 3200, 960, 5
TARGETS = {100_000: 1.25, 1_000_000: 1.5}


def seconds_for(agent, envs):
    marks = {}
    hooks = [lambda envs, agent, t: marks.setdefault(t, time.perf_counter())]
    bt.train(agent, envs, STEPS + 16, eval_interval=None, hooks=hooks, progress=False)
    return marks[STEPS + 16] - marks[16]


def main(short):
    envs = open_envs(GAME, 16, 0, EnvSettings(), threads=max(torch.get_num_threads() - 1, 1))  # as train would
    for capacity, target in list(TARGETS.items())[: 1 if short else None]:
        agents = atari_agent(bt.agents.EVA, capacity, **TRAJECTORIES), atari_agent(bt.agents.DQN, capacity)
        for agent in agents:
            bt.train(agent, envs, WARM_UP, eval_interval=None, progress=False)
            fill_by_repeating(agent)
        ratios = sorted(seconds_for(agents[0], envs) / seconds_for(agents[1], envs) for _ in range(ROUNDS))
        print(
            f"  {capacity:,} steps in replay: EVA takes {median(ratios):.2f}x DQN's time ({ratios[0]:.2f} to "
            f"{ratios[-1]:.2f}); target {target}x {verdict(median(ratios) <= target)}",
            flush=True,
        )
