"""Finding runs, ours and others', and reading one quantity of each against another."""

import dataclasses
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.base.errors import NotFoundError, UsageError
from backtrail.base.files import read_json
from backtrail.envs.atari import find_game
from backtrail.report.foreign import Curve, join_monitors, read_curves
from backtrail.report.table import Table, key_of, read_text

Paths = str | os.PathLike | Iterable[str | os.PathLike]
OUR_LOGS = ("episodes.csv", "statistics.csv", "scores.txt")
POLICIES = {"greedy": "mean", "stochastic": "stochastic_mean"}  # and their columns of scores.txt
_ANONYMOUS = (*OUR_LOGS, "progress.csv", "monitor.csv")  # file names that say nothing of their run
ATARI_FRAME_SKIP = 4


@dataclasses.dataclass
class Run:
    name: str
    label: str
    env: str  # an Atari game's name in any spelling becomes one; empty if the log does not say
    x: np.ndarray
    y: np.ndarray
    episodes: bool  # whether a point is one training episode
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # of our own runs
    evaluations: dict[str, tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=dict)  # by policy
    evaluated_at: list[float] = dataclasses.field(default_factory=list)  # their steps


def read_runs(paths: Paths, x: str = "steps", y: str = "return", frame_skip: int | None = None) -> list[Run]:
    """Each path is a run folder, a log file, or a tree of either."""
    sources: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise NotFoundError(f"{path} does not exist. Give a run folder, a log file, or a folder of them.")
        sources += [path] if path.is_file() else _search(path)
    if not sources:
        raise UsageError("There is nothing to plot. Give at least one run folder or log file.")
    return [run for source in dict.fromkeys(sources) for run in _read(source, key_of(x), key_of(y), frame_skip)]


def _search(root: Path) -> list[Path]:
    """Folders that are one run each, and other logs. Files with unusual names count only where there is neither."""
    usual: list[Path] = []
    others: list[Path] = []
    for name, folders, names in os.walk(root, followlinks=True):
        folder, lowered = Path(name), {name.lower(): Path(name) for name in sorted(names)}
        folders[:] = sorted(set(folders) - {"checkpoint", "best", "final"} - {f for f in folders if f[0] == "."})
        if "episodes.csv" in names or {"scores.txt", "config.json"} <= set(names) or _monitors(folder)[1:]:
            usual.append(folder)
            continue
        logs = [name for name in lowered if name.endswith(("scores.txt", "monitor.csv", "progress.csv"))]
        logs = [name for name in logs if not (name == "progress.csv" and "monitor.csv" in logs)]  # one run, twice
        usual += [folder / lowered[name] for name in logs]
        usual += [
            folder / file for name, file in lowered.items() if name.endswith(".json") and _is_dopamine(folder / file)
        ]
        rest = [
            folder / file
            for name, file in lowered.items()
            if name.endswith((".csv", ".tsv", ".txt")) and name not in logs
        ]
        usual += (known := [path for path in rest if _is_readable(path)] if not logs or folder == root else [])
        others += [path for path in rest if path not in known]
    if not usual and not others:
        raise NotFoundError(
            f"{root} holds no run folder and no log. Give a run folder, a log file, or a folder of them."
        )
    return usual or others


def _monitors(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.monitor.csv") if path.name.split(".")[0].isdigit())


def _is_dopamine(path: Path) -> bool:
    with open(path, "rb") as file:
        return b'"iteration"' in file.read(300).lower()


def _is_readable(path: Path) -> bool:
    try:
        return path.name != "progress.csv" and any(len(curve.x) for curve in read_curves(path))
    except UsageError as error:
        if path.suffix != ".txt":
            warnings.warn(f"Left out: {error}", stacklevel=2)
        return False


def _read(source: Path, x: str, y: str, frame_skip: int | None) -> list[Run]:
    if source.is_dir() and not _monitors(source)[1:]:
        return [_read_ours(source, x, y, frame_skip)]
    curves = [join_monitors(_monitors(source), x, y)] if source.is_dir() else read_curves(source, x, y)
    if not any(len(curve.x) for curve in curves):
        names = "r, l, t" if source.is_dir() else ", ".join(Table(source, read_text(source), lambda keys: False).names)
        raise UsageError(f"{source} is empty: no row has both {x} and {y}. The columns found are: {names}.")
    anonymous = source.name.lower() in _ANONYMOUS or source.name.split(".")[0].isdigit()
    label = _folder_label(source.parent) if anonymous else _folder_label(source) if source.is_dir() else source.stem
    return [
        Run(
            name=str(source) + (f" ({curve.part})" if curve.part else ""),
            label=curve.label or label,
            env=_env_name(curve.env),
            x=curve.x * _frames_a_step(curve, x, curve.env, frame_skip, source),
            y=curve.y,
            episodes=curve.episodes,
        )
        for curve in curves
        if len(curve.x)
    ]


def _read_ours(folder: Path, x: str, y: str, frame_skip: int | None) -> Run:
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    logs = [folder / name for name in OUR_LOGS if (folder / name).exists()]
    tables = {path: Table(path, read_text(path), lambda keys: "steps" in keys) for path in logs}

    def points(path: Path, column: str) -> Curve:
        """x may be in another of the run's logs, which is then read at the same steps."""
        if x in ("steps", "frames") or x in tables[path].keys:
            curve = read_curves(path, x, column)[0]
            return curve._replace(x=curve.x * _frames_a_step(curve, x, config.get("env"), frame_skip, folder))
        curve, wanted = read_curves(path, "steps", column)[0], "elapsed" if x == "time" else x
        other = read_curves(path if wanted in tables[path].keys else holder(wanted), "steps", wanted)[0]
        start = [0] * (x == "time")
        if len(curve.x) and not len(other.x):
            raise UsageError(f"{folder} has logged no {wanted} yet. Plot it against steps.")
        if not len(curve.x):
            return curve
        return curve._replace(x=np.interp(curve.x, [*start, *other.x], [*start, *other.y]))

    def holder(column: str) -> Path:
        for path in (path for path, table in tables.items() if column in table.keys):
            return path
        names = dict.fromkeys(name for table in tables.values() for name in table.names)
        raise UsageError(f"{folder} has no column for {column}. The columns found are: {', '.join(names)}.")

    scores, evaluations = folder / "scores.txt", {}
    if y == "return" and scores in tables:
        evaluations = {name: points(scores, key)[:2] for name, key in POLICIES.items() if key in tables[scores].keys}
    only_scores = y == "return" and evaluations and folder / "episodes.csv" not in tables
    curve = Curve(np.zeros(0), np.zeros(0), "steps", False) if only_scores else points(holder(y), y)
    if not len(curve.x) and "greedy" in evaluations:
        curve = Curve(*evaluations["greedy"], "steps", False)
    label = config.get("run", {}).get("label") or config.get("agent", _folder_label(folder))
    steps = read_curves(scores, y="mean")[0].x.tolist() if evaluations else []
    return Run(str(folder), label, _env_name(config.get("env")), *curve[:2], curve.episodes, config, evaluations, steps)


def _frames_a_step(curve: Curve, x: str, env: str | None, frame_skip: int | None, source: Path) -> int:
    if x != "frames" or curve.x_is != "steps":
        return 1
    if frame_skip is None and env is None:
        raise UsageError(f"{source} counts steps, and does not say how many frames one is. Give --frame-skip.")
    return frame_skip or (ATARI_FRAME_SKIP if env and find_game(env) else 1)


def _env_name(env: str | None) -> str:
    game = find_game(env) if env else None
    return game.rom.replace("_", " ").title() if game else env or ""


def _folder_label(folder: Path) -> str:
    """`ppo/seed-3` is a run of ppo."""
    folder = folder.resolve()
    return (folder.parent if re.fullmatch(r"(seed|run)?[-_]?\d+", folder.name.lower()) else folder).name
