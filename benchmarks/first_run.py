"""How much longer the first run on images waits, while numba compiles, than a later one."""

import json
import os
import tempfile
import time
from unittest import mock

from common import GAME, in_own_process, verdict

import backtrail as bt

TARGET = 5  # seconds


def times():
    """From making the agent to its first step, and to the step after its first update."""
    began, reached = time.perf_counter(), []
    agent = bt.agents.DQN(*bt.spaces_of(GAME), replay_start_size=64, device="cpu")
    hooks = [lambda envs, agent, t: reached.append(time.perf_counter() - began)]
    bt.train(agent, GAME, 128, eval_interval=None, hooks=hooks, progress=False)
    return reached[0], reached[-1]


def main(short):
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        first, later = (in_own_process("first_run.py") for _ in range(2))
    to_play, in_all = (a - b for a, b in zip(first, later))
    met = verdict(to_play <= TARGET)
    print(f"  {to_play:.1f} s more before it plays, and {in_all:.1f} s in all; target {TARGET} s {met}")


if __name__ == "__main__":
    print(json.dumps(times()))
