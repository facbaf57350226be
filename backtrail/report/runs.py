"""Finding run folders and reading their scores."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from backtrail.base.errors import NotFoundError, UsageError
from backtrail.base.files import read_json

Points = tuple[np.ndarray, np.ndarray]  # steps and returns


class Run(NamedTuple):
    name: str
    label: str
    env: str
    episodes: Points
    evaluations: dict[str, Points]  # by policy

    @property
    def points(self) -> Points:
        """The training episodes or, if there are none, the greedy evaluations."""
        return self.episodes if len(self.episodes[0]) else self.evaluations["greedy"]


def read_runs(paths: Iterable[str | os.PathLike]) -> list[Run]:
    """Each path is a run folder, one of its two logs, or a tree of run folders."""
    folders: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise NotFoundError(f"{path} does not exist. Give a run folder, or a folder of them.")
        logs = [path] if path.is_file() else sorted([*path.rglob("episodes.csv"), *path.rglob("scores.txt")])
        if not logs or logs[0].name not in ("episodes.csv", "scores.txt"):
            raise NotFoundError(f"{path} holds no episodes.csv or scores.txt. Give a run folder, or a folder of them.")
        folders += [log.parent for log in logs]
    if not folders:
        raise UsageError("There is nothing to plot. Give at least one run folder.")
    return [_read_run(folder) for folder in dict.fromkeys(folders)]


def _read_run(folder: Path) -> Run:
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    scores = folder / "scores.txt"
    evaluations = {
        "greedy": _read_points(scores, "\t", "mean"),
        "stochastic": _read_points(scores, "\t", "stochastic_mean", optional=True),
    }
    label = config.get("agent", folder.resolve().name)
    return Run(
        str(folder), label, config.get("env") or "", _read_points(folder / "episodes.csv", ",", "return"), evaluations
    )


def _read_points(path: Path, separator: str, column: str, optional: bool = False) -> Points:
    empty = np.zeros(0), np.zeros(0)
    if not path.exists():
        return empty
    header, *lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    names = header.split(separator)
    if optional and column not in names:
        return empty
    if "steps" not in names or column not in names:
        raise UsageError(f"{path} needs the columns steps and {column}, and has {', '.join(names) or 'none'}.")
    lines = [line for line in lines[:-1] if line.strip()]  # what follows the last newline may be half written
    if not lines:
        return empty
    try:
        table = np.loadtxt(lines, delimiter=separator, usecols=(names.index("steps"), names.index(column)), ndmin=2)
    except ValueError as error:
        raise UsageError(f"{path} has a row that is not numbers: {error} Remove that row.") from error
    return table[:, 0], table[:, 1]
