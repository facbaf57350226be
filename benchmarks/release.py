"""This tree against an earlier release, side by side. It needs the repository's history."""

import contextlib
import subprocess
import tarfile
import tempfile
from pathlib import Path
from statistics import median

from common import GAMES, verdict
from turns import HERE, Run, ratios, spread, take_turns

RELEASE = "e0d664c"
# For each workload on vectors: its environment, the steps in a turn, and the target.
DEFAULTS = {
    "dqn": ("CartPole-v1", 1200, 1.4),
    "ppo": ("CartPole-v1", 4096, 1.4),
    "a2c": ("CartPole-v1", 4000, 1),
    "sac": ("Pendulum-v1", 80, 1),
    "td3": ("Pendulum-v1", 80, 1),
    "recurrent-dqn": ("CartPole-v1", 800, 2),
}


@contextlib.contextmanager
def released():
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "release.tar")
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "backtrail"], cwd=HERE.parent, check=True)
        with tarfile.open(archive) as file:
            file.extractall(folder, filter="data")
        yield Path(folder)


def compare(name, script, arguments, tree, turns, cores=None):
    rates = take_turns(
        {"ours": Run(script, arguments, cores=cores), "release": Run(script, arguments, tree, cores)}, turns
    )
    found, ours, theirs = ratios(rates["ours"], rates["release"]), median(rates["ours"]), median(rates["release"])
    print(f"  {name}: {ours:,.0f} against {theirs:,.0f} steps/s, {spread(found)}", flush=True)
    return median(found)


def defaults(short):
    with released() as tree:
        for work, (env, steps, target) in DEFAULTS.items():
            found = compare(work, "workloads.py", (work, env, steps), tree, 5 if short else 11, cores=1)
            print(f"    target {target}x {verdict(found >= target)}")


def games(short):
    """DQN's defaults, in colour."""
    with released() as tree:
        found = [
            compare(game, "workloads.py", ("dqn", f"{game}NoFrameskip-v4", 320), tree, 3 if short else 5)
            for game in (GAMES[:: len(GAMES) - 1] if short else GAMES)
        ]
    met = median(found) >= 1.3 and min(found) >= 0.95
    print(f"  the median game: {median(found):.2f}x; target 1.3x, and none under 0.95x: {verdict(met)}")
