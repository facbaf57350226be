"""Kill training runs at random moments, resume them, and compare each with a run that was left alone.

    python benchmarks/kills.py [--kills 68]

Every third kill waits for a save to be under way. Needs fork, so Linux or macOS.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

import backtrail as bt
from backtrail.cli import main as backtrail

COMMON = "--n-envs 4 --eval-interval 1000 --eval-episodes 2 --hidden-size 32 --no-progress --resume"
Q = "--replay-capacity 1000 --replay-start-size 100 --minibatch-size 16"
RUNS = {  # the arguments, and the steps
    "dqn": (f"dqn CartPole-v1 {COMMON} {Q}", 5000),
    "recurrent prioritized eva": (f"eva CartPole-v1 {COMMON} {Q} --recurrent --prioritized --sequence-length 8", 2000),
    "reinforce": (f"reinforce CartPole-v1 {COMMON}", 8000),
    "qmix": (f"qmix mpe2/simple_spread_v4 {COMMON} {Q}", 1600),
}


def train(arguments, out, *more):
    def quietly():
        with open(os.devnull, "w") as sys.stdout:
            backtrail(["train", *arguments.split(), f"--out={out}", *more])

    process = multiprocessing.get_context("fork").Process(target=quietly)  # a fork skips the seconds of importing
    process.start()
    return process


def is_saving(out):
    return any(out.glob(".*.partial")) or any(out.glob("checkpoint/.*.partial"))


def results_of(out):
    scores = [line.split("\t") for line in (out / "scores.txt").read_text().splitlines()]
    files = [torch.load(out / name / "model.pt") for name in ("final", "best")]
    weights = [value.numpy().tobytes() for state in files for value in state.values()]
    return weights, (out / "episodes.csv").read_text(), [row[:2] + row[3:] for row in scores]  # all but the clock


def survives(arguments, kills, folder, rng):
    """Whether every killed run ended bit-identical, and how many kills came during a save."""
    began = time.monotonic()
    train(arguments, folder / "alone").join()
    duration, expected, during_save, same = time.monotonic() - began, results_of(folder / "alone"), 0, True
    for out in (folder / f"killed-{number}" for number in itertools.count()):
        while True:
            process = train(arguments, out, "--checkpoint-interval=200")
            process.join(rng.uniform(0, 0.4 * duration) if kills else None)
            while kills and kills % 3 == 1 and process.is_alive() and not is_saving(out):
                time.sleep(0.001)
            process.kill()
            process.join()
            if process.exitcode >= 0:
                break
            kills, during_save = kills - 1, during_save + is_saving(out)
        same &= process.exitcode == 0 and results_of(out) == expected
        if not kills or not same:
            return same, during_save


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=68)
    parser.add_argument("--length", type=float, default=1, help="scales the steps of every run")
    args, all_same = parser.parse_args(), True
    torch.set_num_threads(1)
    bt.train, bt.plot, bt.agents.DQN(*bt.spaces_of("CartPole-v1"))  # import everything before the first fork
    for index, (name, (command, steps)) in enumerate(RUNS.items()):
        arguments, kills = f"{command} --steps {steps * args.length:.0f}", len(range(index, args.kills, len(RUNS)))
        with tempfile.TemporaryDirectory() as folder:
            same, during_save = survives(arguments, kills, Path(folder), random.Random(index))
        print(
            f"{name}: {kills} kills, {during_save} during a save: {'bit-identical' if same else 'DIFFERENT'}",
            flush=True,
        )
        all_same &= same
    sys.exit(not all_same)
