"""Training runs that take turns on the machine, each in a process of its own.

A run pauses inside its own training loop, so a turn costs no start-up, and a machine whose speed drifts slows all
the runs alike. This file imports no Backtrail, because the runs may be of different versions.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

HERE = Path(__file__).parent
MARK = "steps a second: "


class Run(NamedTuple):
    """A script that calls `Clock.tick` as it trains. `tree` holds the Backtrail to import."""

    script: str
    arguments: tuple
    tree: Path = HERE.parent
    cores: int | None = None


class Clock:
    """The run's side: from step `first` on, it waits for its turn, and then times `steps` steps.

    On a single core it counts CPU time, which other processes disturb less.
    """

    def __init__(self, first, steps, turns):
        self.first, self.steps, self.last = first, steps, first + turns * steps
        self.next, self.began = first, None
        self.now = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter

    def tick(self, t):
        if t < self.next:
            return
        print(f"\n{MARK}{0 if self.began is None else self.steps / (self.now() - self.began)}", flush=True)
        self.next += self.steps
        sys.stdin.readline()
        self.began = self.now()


def take_turns(runs, turns):
    """For each of the named runs, its steps a second in each turn. Each gets `turns` as its last argument."""
    with contextlib.ExitStack() as stack:
        started = {name: _start(run, turns, stack) for name, run in runs.items()}
        for process in started.values():
            _rate(*process)  # all are warm before any is timed
        rates = {name: [] for name in runs}
        for _ in range(turns):
            for name, (process, errors) in started.items():
                print(file=process.stdin, flush=True)
                rates[name].append(_rate(process, errors))
        for process, errors in started.values():
            process.communicate("\n")
            if process.returncode:
                _fail(process, errors)
        return rates


def ratios(ours, theirs):
    return sorted(a / b for a, b in zip(ours, theirs))


def spread(values):
    return f"{median(values):.2f}x ({min(values):.2f} to {max(values):.2f})"


def _start(run, turns, stack):
    errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
    process = subprocess.Popen(
        [sys.executable, HERE / run.script, *map(str, run.arguments), str(turns)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=errors,
        text=True,
        env={**os.environ, "PYTHONPATH": str(run.tree)},
        preexec_fn=run.cores and (lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: run.cores])),
    )
    stack.callback(process.kill)
    return process, errors


def _rate(process, errors):
    for line in process.stdout:
        if line.startswith(MARK):
            return float(line.removeprefix(MARK))
    _fail(process, errors)


def _fail(process, errors):
    process.wait()
    errors.seek(0)
    sys.exit(f"{' '.join(map(str, process.args[1:]))} failed:\n{errors.read()[-2000:]}")
