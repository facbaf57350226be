"""Time to a result: the README's command on five seeds, against the time PFRL's DQN takes for 20,000 steps.

PFRL is timed before each seed, over 1,000 steps, so that both see the machine at the same speed.
"""

import csv
import subprocess
import sys
import time
from pathlib import Path

from common import GAME, in_own_process, verdict
from planning_cost import recall

import backtrail as bt

SEEDS, SCORE, OUT = range(5, 10), 18, Path("runs/benchmark-pong")


def main():
    successes = 0
    for seed in SEEDS:
        allowed, out = 20_000 / in_own_process("contenders.py", "pfrl", "nature", 1000), OUT / f"seed-{seed}"
        command = [sys.executable, "-m", "backtrail", "train", "eva", GAME, f"--seed={seed}", f"--out={out}"]
        began = time.perf_counter()
        subprocess.run([*command, "--no-progress"], check=True, stdout=subprocess.DEVNULL)
        took = time.perf_counter() - began
        with open(out / "scores.txt") as file:
            *_, last = csv.DictReader(file, delimiter="\t")
        successes += float(last["stochastic_mean"]) >= SCORE and took <= allowed
        print(
            f"  seed {seed}: stochastic {last['stochastic_mean']}, greedy {last['mean']}; {took:.0f} s, "
            f"{took / allowed:.2f}x PFRL's {allowed:.0f} s; search recall {recall(bt.load(out)):.2f}",
            flush=True,
        )
    print(f"  {successes} of {len(SEEDS)} reached +{SCORE} in time; target 4 {verdict(successes >= 4)}")
