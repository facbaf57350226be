"""How well an update uses one core, and what a second adds, beside a plain matrix product in the same run."""

import time
from statistics import median

import numpy as np
import torch
from common import verdict
from turns import ratios, spread
from workloads import WORK

import backtrail as bt
from backtrail.run.cpu import keep_freed_memory, torch_threads

CASES = (("pooled", "MsPacman"), ("nature", "Pong"))
SIDE, REPEATS = 1024, 8  # of the matrices, and the products or updates in a turn


def operations(agent):
    """Of an update with plain layers: two passes forwards, and one backwards, which needs no gradient of the pixels."""
    counts = []

    def count(layer, inputs, output):
        counts.append(2 * layer.weight.numel() * output.numel() // len(layer.weight))

    layers = [x for x in agent.network.modules() if isinstance(x, torch.nn.Conv2d | torch.nn.Linear)]
    handles = [layer.register_forward_hook(count) for layer in layers]
    agent.q_values(np.zeros((1, *agent.observation_space.shape), np.uint8))
    for handle in handles:
        handle.remove()
    return agent.settings.minibatch_size * (4 * sum(counts) - counts[0])


def main(short):
    keep_freed_memory()
    matrix = torch.randn(SIDE, SIDE)
    for work, game in CASES:
        _, settings, first = WORK[work]
        agent = bt.agents.DQN(*bt.spaces_of(env := f"{game}NoFrameskip-v4"), device="cpu", **settings)
        bt.train(agent, env, first, eval_interval=None, progress=False)
        jobs = {
            "update": lambda agent=agent: agent.learn(REPEATS),
            "product": lambda: [matrix @ matrix for _ in range(REPEATS)],
        }
        rates = {(name, threads): [] for name in jobs for threads in (1, 2)}
        for _ in range(5 if short else 15):
            for (name, threads), found in rates.items():
                with torch_threads(threads):
                    began = time.perf_counter()
                    jobs[name]()
                    found.append(REPEATS / (time.perf_counter() - began))
        peak = 2 * SIDE**3 * median(rates["product", 1])
        share = operations(agent) * median(rates["update", 1]) / peak
        update, product = (ratios(rates[name, 2], rates[name, 1]) for name in jobs)
        print(
            f"  {work}, {game}: an update takes {1000 / median(rates['update', 1]):.1f} ms on one thread, as plain "
            f"layers would at {share:.0%} of the product's {peak / 1e9:.0f} GFLOPS. A second thread gives it "
            f"{spread(update)} and the product {spread(product)}; "
            f"target 0.9 of that {verdict(median(update) >= 0.9 * median(product))}",
            flush=True,
        )
