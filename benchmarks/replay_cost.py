"""Replay's memory for each Atari step at 84x84, and how the time of sampling grows with its size."""

import json
import math
import sys
import timeit
from statistics import median

import numpy as np
import psutil
from common import GAMES, in_own_process, verdict

import backtrail as bt
from backtrail.replay.samplers import PrioritizedSampler
from backtrail.replay.store import Store
from backtrail.replay.windows import Windows

LANES, PLAYED = 4, 1000


def resident_bytes_a_step(game, steps):
    """How much the process grows while replay is filled with 1,000 steps of four random games, over and over."""
    envs, rng = bt.make_env(f"{game}NoFrameskip-v4", LANES, seed=0), np.random.default_rng(0)
    obs, played = envs.reset()[0], []
    for _ in range(PLAYED):
        next_obs, _, terminated, truncated, _ = envs.step(rng.integers(envs.single_action_space.n, size=LANES))
        played.append((obs, next_obs.copy(), ended := terminated | truncated))
        obs = envs.reset(options={"reset_mask": ended})[0].copy() if ended.any() else played[-1][1]

    def filled(capacity):
        store, no = Store(capacity, LANES, [(obs.shape[1:], obs.dtype)]), np.zeros(LANES, bool)
        for row in range(capacity // LANES):
            before, after, ended = played[row % PLAYED]
            store.begin_step((before,))
            store.add(no + 1, no + 1.0, no, ended, (after,))
        return store

    filled(100)  # numba's own memory is not replay's
    before = psutil.Process().memory_info().rss
    store = filled(steps)
    return (psutil.Process().memory_info().rss - before) / store.size


def microseconds_to_sample_and_update(size):
    store, rng = Store(size, 16, []), np.random.default_rng(0)
    store.has_action[:], store.newest[:] = True, store.lane_ids + size - 16
    sampler = PrioritizedSampler(Windows(store, 1), rng, 0.6, 1e-3, lambda starts: rng.random(len(starts)))
    sampler.refresh()
    return 1e6 * min(timeit.repeat(lambda: sampler.update(sampler.sample(64).starts, rng.random(64)), number=500)) / 500


def main(short):
    used = {game: in_own_process("replay_cost.py", game, 50_000) for game in (GAMES[::7] if short else GAMES)}
    print("  bytes a step: " + ", ".join(f"{game} {size:,.0f}" for game, size in used.items()))
    print(f"  the median game: {median(used.values()):,.0f}; target 1,500 {verdict(median(used.values()) <= 1500)}")
    small, large = map(microseconds_to_sample_and_update, (100_000, 1_000_000))
    limit = math.log(1e6) / math.log(1e5)
    print(
        f"  sampling 64 and updating their priorities: {small:.0f} µs at 100,000, {large:.0f} µs at 1,000,000, "
        f"{large / small:.2f}x; target {limit:.2f}x (the logarithm's) {verdict(large / small <= limit)}"
    )


if __name__ == "__main__":
    print(json.dumps(resident_bytes_a_step(sys.argv[1], int(sys.argv[2]))))
