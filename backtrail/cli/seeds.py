"""backtrail train --seeds: one process for each seed, as many at a time as there are cores."""

import os
import subprocess
import sys
import time
from pathlib import Path

import click

from backtrail.base.errors import BacktrailError
from backtrail.base.machine import usable_cores


def run_seeds(seeds: list[int], home: Path, arguments: list[str]) -> None:
    """Each seed is started with --resume, so a finished one only reports its scores."""
    from backtrail.run.signals import STOPPABLE, Interrupted, Signals, ask_to_stop

    side_by_side = min(len(seeds), usable_cores())
    environment = {**os.environ, "LOCAL_WORLD_SIZE": str(side_by_side)}  # each takes its share of cores and memory
    environment["PYTHONIOENCODING"] = "utf-8"
    command = [sys.executable, "-m", "backtrail", "train", *arguments, "--resume", "--no-progress"]
    waiting, failed, told = list(seeds), [], False
    running: dict[int, subprocess.Popen] = {}
    with Signals(patient=True) as signals:
        while running or (waiting and not signals.received):
            if signals.received and not told:
                told = True
                for process in running.values():
                    ask_to_stop(process)
            if waiting and len(running) < side_by_side and not signals.received:
                seed = waiting.pop(0)
                own = [f"--seed={seed}", f"--out={home / f'seed-{seed}'}"]
                running[seed] = subprocess.Popen(
                    [*command, *own],
                    env=environment,
                    stdout=subprocess.PIPE,
                    encoding="utf-8",
                    errors="replace",
                    creationflags=STOPPABLE,
                )
                click.echo(f"seed {seed}: started", err=True)
                continue
            time.sleep(0.1)
            for seed in [seed for seed, process in running.items() if _has_ended(process)]:
                process = running.pop(seed)
                for line in process.communicate()[0].splitlines():
                    click.echo(f"seed {seed}: {line}")
                if process.returncode:
                    failed.append(seed)
                if process.returncode == 2:  # bad input, which the seeds still waiting would meet too
                    waiting.clear()
    if signals.received:
        raise Interrupted("Stopped and saved. Run the same command again to resume.", signals.received)
    if failed:
        raise BacktrailError(f"Seed {', '.join(map(str, failed))} failed, as said above. The same command resumes it.")


def _has_ended(process: subprocess.Popen) -> bool:
    try:
        process.communicate(timeout=0.01)  # reads its output, so that a full pipe never blocks it
    except subprocess.TimeoutExpired:
        return False
    return True
