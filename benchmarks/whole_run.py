"""The times of whole Atari runs, with start-up and evaluation, as the steps that PFRL's DQN makes meanwhile."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from common import verdict
from turns import Run, take_turns

RUNS = [  # the arguments, the steps, and the target
    ("dqn PongNoFrameskip-v4 --preset light", 300_000, 15_000),
    ("dqn BoxingNoFrameskip-v4", 100_000, 30_000),
]


def pfrl_rates(turns):
    return take_turns({"pfrl": Run("contenders.py", ("pfrl", "nature", "cpu", 480))}, turns)["pfrl"]


def main(short):
    for arguments, steps, target in RUNS:
        measure(arguments, steps, target, short)


def measure(arguments, steps, target, short):
    steps, turns = (steps // 10, 2) if short else (steps, 5)
    train = [sys.executable, *f"-m backtrail train {arguments} --steps {steps} --device cpu --no-progress".split()]
    before = pfrl_rates(turns)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(train, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - began
    rates = before + pfrl_rates(turns)
    cost = seconds * median(rates)
    print(
        f"  {steps:,} steps of {arguments}: {seconds:.0f} s; PFRL {median(rates):.0f} steps/s "
        f"({min(rates):.0f} to {max(rates):.0f}); {cost:,.0f} of its steps",
        "" if short else f"; target {target:,} {verdict(cost <= target)}",
        sep="",
    )
