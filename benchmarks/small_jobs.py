"""Things that should feel instant."""

import functools
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from common import verdict

import backtrail as bt


def main(short):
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

    with tempfile.TemporaryDirectory() as folder:
        text = "steps,return,length\n" + "".join(f"{50 * i},{x!r},50\n" for i, x in enumerate(features[1].tolist()))
        spreadsheet = text.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
        for name, content in (("plain", text), ("with decimal commas", spreadsheet)):
            (log := Path(folder, "log.csv")).write_text(content)
            command = [sys.executable, "-m", "backtrail", "plot", log, "--out", Path(folder, "curve.png")]
            seconds = timeit.timeit(
                functools.partial(subprocess.run, command, capture_output=True, check=True), number=1
            )
            print(f"  backtrail plot, a million rows, {name}: {seconds:.1f} s; target 10 {verdict(seconds < 10)}")
