"""Replay's memory for each Atari step at 84x84, and how the time of sampling grows with its size."""

import json
import math
import sys
import timeit

import numpy as np
import psutil
from common import GAME, in_own_process, quick_agent, verdict

import backtrail as bt
from backtrail.replay.samplers import PrioritizedSampler
from backtrail.replay.store import Store
from backtrail.replay.windows import Windows

LANES, EPISODE = 8, 400
EMBEDDING_BYTES = 512 * 2 + 64 * 4 + 4  # the embedding in float16, its search key, and the key's norm


def resident_bytes_a_step(name, steps):
    """How much the process grows while real frames, played over and over, fill replay."""
    envs, rng = bt.make_env(GAME, LANES), np.random.default_rng(0)
    frames = [envs.reset()[0]] + [envs.step(rng.integers(6, size=LANES))[0] for _ in range(EPISODE)]
    agent = quick_agent(getattr(bt.agents, name), steps, model="nature")
    agent.q_values(frames[0])
    embedding, state = rng.random((LANES, 512), np.float32), np.ones((LANES, agent.network.state_size), np.float32)
    nothing, process = np.zeros(LANES, bool), psutil.Process()
    before = process.memory_info().rss
    agent._allocate(LANES)
    replay = agent.replay
    for row in range(steps // LANES):
        step = row % EPISODE
        replay.store.begin_step((frames[step],))
        if agent.recurrent:
            replay.windows.record_state(state)
        if replay.memory is not None:
            replay.memory.write(replay.store.newest_slots, embedding)
        if step == 0:
            replay.index.refresh()
        replay.store.add(nothing + 1, nothing + 1.0, nothing, nothing | (step == EPISODE - 1), (frames[step + 1],))
    return (process.memory_info().rss - before) / steps


def microseconds_to_sample_and_update(size):
    store, rng = Store(size, 16, []), np.random.default_rng(0)
    store.has_action[:], store.newest[:] = True, store.lane_ids + size - 16
    sampler = PrioritizedSampler(Windows(store, 1), rng, 0.6, 1e-3, lambda starts: rng.random(len(starts)))
    sampler.refresh()
    return 1e6 * min(timeit.repeat(lambda: sampler.update(sampler.sample(64).starts, rng.random(64)), number=500)) / 500


def main():
    for name in ("DQN", "RecurrentDQN", "EVA"):
        limit = 7500 + EMBEDDING_BYTES * (name == "EVA")
        for steps in (20_000, 200_000):
            used = in_own_process("replay_cost.py", name, steps)
            print(f"  {name}, {steps:,} steps: {used:,.0f} bytes a step; target {limit:,} {verdict(used < limit)}")
    used = in_own_process("replay_cost.py", "EVA", 1_000_000) / 1000
    print(f"  EVA, 1,000,000 steps: {used:.2f} GB; target 8.5 {verdict(used < 8.5)}")
    small, large = map(microseconds_to_sample_and_update, (100_000, 1_000_000))
    limit = math.log(1e6) / math.log(1e5)
    print(
        f"  sampling 64 and updating their priorities: {small:.0f} µs at 100,000, {large:.0f} µs at 1,000,000, "
        f"{large / small:.2f}x; target {limit:.2f}x (the logarithm's) {verdict(large / small <= limit)}"
    )


if __name__ == "__main__":
    print(json.dumps(resident_bytes_a_step(sys.argv[1], int(sys.argv[2]))))
