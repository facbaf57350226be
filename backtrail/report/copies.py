"""A run counts once, though it has been copied or its points have been exported."""

import json
import warnings
from pathlib import Path

import numpy as np

from backtrail.base.outputs import RUN_LOGS
from backtrail.report.runs import Run


def without_copies(runs: list[Run]) -> list[Run]:
    """Of two copies, the one that got further stays. A file that is left out whole is no longer an input."""
    kept: dict[int, Run] = {}
    alike: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (bool(run.exported_from), -len(run.x))):
        if "seed" in run.config.get("run", {}):
            same_config = alike.setdefault(json.dumps({**run.config, "provenance": None}, sort_keys=True), [])
            if original := next((other for other in same_config if _is_copy(run.source, other.source)), None):
                warnings.warn(f"{run.name} is a copy of {original.name}, so it was left out.", stacklevel=2)
                continue
            same_config.append(run)
        if not (run.exported_from and any(_is_export(run, other) for other in kept.values())):
            kept[id(run)] = run
    return [run for run in runs if id(run) in kept]


def _is_copy(folder: Path, original: Path) -> bool:
    """A run that was repeated has the same scores, but only a copy has the same wall times too."""
    logs = {name: [_lines(side / name) for side in (folder, original)] for name in RUN_LOGS}
    is_timed = any(len(logs[name][0]) > 1 for name in ("statistics.csv", "scores.txt"))
    return is_timed and all(own == theirs[: len(own)] for own, theirs in logs.values())


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []


def _is_export(run: Run, other: Run) -> bool:
    """The paths that name them may be relative to another folder, or have moved, so the points decide."""
    count = len(run.x)
    if run.source == other.source or count > len(other.x):
        return False
    if other.exported_from:
        is_named_alike = (run.label, run.exported_from) == (other.label, other.exported_from)
    else:
        is_named_alike = Path(str(run.exported_from)).name == Path(other.name).name or run.label.startswith(other.label)
    return is_named_alike and np.array_equal(run.x, other.x[:count]) and np.allclose(run.y, other.y[:count], 1e-9, 0)
