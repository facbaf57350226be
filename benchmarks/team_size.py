"""How the time of an update of QMIX with shared weights grows with the team."""

import timeit

import numpy as np
import torch
from common import verdict
from gymnasium import spaces

import backtrail as bt

SIZES, LANES, EPISODE = (3, 10, 30), 8, 25


def filled(size):
    """A team with the quick preset and simple_spread's sizes for one agent, and a replay of noise."""
    names, rng = [f"agent_{index}" for index in range(size)], np.random.default_rng(0)
    both = dict.fromkeys(names, spaces.Box(-9, 9, (18,))), dict.fromkeys(names, spaces.Discrete(5))
    agent, no = bt.agents.QMIX(*both, device="cpu"), np.zeros(LANES, bool)
    obs = {name: rng.normal(size=(LANES, 18)) for name in names}
    for step in range(1, 4 * EPISODE):
        agent.batch_act(obs)
        obs = {name: rng.normal(size=(LANES, 18)) for name in names}
        agent.batch_observe(obs, rng.normal(size=(LANES, size)), no, no | (step % EPISODE == 0))
    return agent


def main(short):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    agents = [filled(size) for size in SIZES]
    rounds = [
        [timeit.timeit(lambda agent=agent: agent.learn(1), number=5) / 5 for agent in agents]
        for _ in range(3 if short else 7)
    ]
    seconds = np.median(rounds, 0)
    torch.set_num_threads(threads)
    growth, allowed = seconds[-1] / seconds[0], SIZES[-1] / SIZES[0]
    print("  " + ", ".join(f"{size} agents {1e3 * time:.1f} ms" for size, time in zip(SIZES, seconds)))
    print(f"  {growth:.1f}x the time for {allowed:.0f}x the team: {verdict(growth <= allowed)}")
