"""Things that should feel instant."""

import subprocess
import sys
import timeit

import numpy as np
from common import verdict

import backtrail as bt


def main():
    command = [sys.executable, "-m", "backtrail", "--help"]
    seconds = min(timeit.repeat(lambda: subprocess.run(command, capture_output=True, check=True), number=1, repeat=3))
    print(f"  backtrail --help: {seconds:.2f} s")

    rng = np.random.default_rng(0)
    episodes = (rng.random(10**6) < 0.02).cumsum()
    features, states = (
        [{"obs": rng.random((10**6, 8), np.float32)}, rng.random(10**6)],
        [rng.random((10**6, 16), np.float32)],
    )
    chop = bt.replay.chop_into_sequences
    seconds = min(
        timeit.repeat(lambda: chop(episodes, None, None, features, states, 20, shuffle=True), number=1, repeat=3)
    )
    print(f"  chop_into_sequences, a million rows: {seconds:.2f} s; target 1 {verdict(seconds < 1)}")
