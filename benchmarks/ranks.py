"""Where data-parallel scaling would stop, from each network's gradient size and the time between its updates."""

import time

from common import GAME, atari_agent

import backtrail as bt

LINKS = {"1 Gbit/s, 100 µs": (125e6, 100e-6), "10 Gbit/s, 30 µs": (1.25e9, 30e-6)}  # bytes a second, and latency


def most_ranks(size, seconds, bandwidth, latency):
    """The largest ring whose all-reduce, 2(n − 1)(latency + size / (n × bandwidth)), takes no longer than the work."""
    return max(n for n in range(1, 10_000) if 2 * (n - 1) * (latency + size / n / bandwidth) <= seconds)


def main(short):
    for preset, first, last in (("quick", 2400, 5600), ("paper", 2080, 2480)):
        agent, marks = atari_agent(bt.agents.DQN, 10_000, preset=preset, replay_start_size=2000), {}
        hooks = [lambda envs, agent, t, marks=marks: marks.setdefault(t, time.perf_counter())]
        bt.train(agent, GAME, last, eval_interval=None, hooks=hooks, progress=False)
        seconds = (marks[last] - marks[first]) / (last - first) * agent.update_interval
        size = sum(weights.nbytes for weights in agent.model.parameters())
        limits = "; ".join(f"{most_ranks(size, seconds, *link)} ranks at {name}" for name, link in LINKS.items())
        print(f"  {preset}: {size / 1e6:.2f} MB of gradient every {1e3 * seconds:.1f} ms")
        print(f"    half the time goes on exchange at {limits}")
