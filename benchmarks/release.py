"""This tree against an earlier release, side by side. It needs the repository's history."""

import contextlib
import subprocess
import tarfile
import tempfile
from pathlib import Path
from statistics import median

from common import GAME, GAMES, verdict
from turns import HERE, Run, ratios, spread, take_turns

RELEASE = "6bbc33a"
# For each: the script, its arguments but the last two, and the steps in a turn.
DEFAULTS = {
    "CartPole, DoubleDQN's defaults": ("workloads.py", ("double-dqn", "CartPole-v1"), 1600),
    "CartPole, the peers' work": ("contenders.py", ("backtrail", "cartpole", "cpu"), 1600),
    "Pong, EVA's light preset": ("workloads.py", ("eva", GAME), 640),
}


@contextlib.contextmanager
def released():
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "release.tar")
        subprocess.run(["git", "archive", "-o", archive, RELEASE, "backtrail"], cwd=HERE.parent, check=True)
        with tarfile.open(archive) as file:
            file.extractall(folder, filter="data")
        yield Path(folder)


def compare(name, script, arguments, tree, turns):
    rates = take_turns({"ours": Run(script, arguments), "release": Run(script, arguments, tree)}, turns)
    found, ours, theirs = ratios(rates["ours"], rates["release"]), median(rates["ours"]), median(rates["release"])
    print(f"  {name}: {ours:,.0f} against {theirs:,.0f} steps/s, {spread(found)}", flush=True)
    return median(found)


def defaults(short):
    with released() as tree:
        found = [
            compare(name, script, (*arguments, steps), tree, 3 if short else 9)
            for name, (script, arguments, steps) in DEFAULTS.items()
        ]
    print(f"  none slower: {verdict(min(found) >= 1)}")


def games(short):
    """The pooled network, learning from a batch of 64 every 4 steps."""
    with released() as tree:
        found = [
            compare(game, "workloads.py", ("pooled", f"{game}NoFrameskip-v4", 192), tree, 3 if short else 5)
            for game in (GAMES[:: len(GAMES) - 1] if short else GAMES)
        ]
    met = median(found) >= 1.5 and min(found) >= 0.95
    print(f"  the median game: {median(found):.2f}x; target 1.5x, and none under 0.95x: {verdict(met)}")
