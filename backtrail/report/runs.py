"""Reading one quantity of each run, ours or another library's, against another."""

import dataclasses
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.base.errors import UsageError
from backtrail.base.files import read_json
from backtrail.base.outputs import RUN_LOGS
from backtrail.envs.games import find_game, frameskip_of
from backtrail.envs.saved import as_trained, saved_options
from backtrail.report.foreign import Curve, join_monitors, read_curves
from backtrail.report.sources import Paths, find_sources, is_ours, monitors
from backtrail.report.table import Table, key_of, read_text

POLICIES = {"greedy": "mean", "stochastic": "stochastic_mean"}  # and their columns of scores.txt
_ANONYMOUS = (*RUN_LOGS, "progress.csv", "monitor.csv")  # file names that say nothing of their run
_LAST = ("mean", "stdev", "stochastic_mean", "stochastic_stdev", "greedy_cut", "stochastic_cut")


@dataclasses.dataclass
class Run:
    source: Path  # its folder or file
    name: str
    label: str
    env: str  # an Atari game's name in any spelling becomes one; empty if the log does not say
    x: np.ndarray
    y: np.ndarray
    episodes: bool  # whether a point is one training episode
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # of our own runs
    evaluations: dict[str, tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=dict)  # by policy
    evaluated_at: list[float] = dataclasses.field(default_factory=list)  # their steps
    last: dict[str, float] = dataclasses.field(default_factory=dict)  # the last evaluation's row of scores.txt
    exported_from: str | None = None  # the run that it says it is, if it comes from a table that names runs


def read_runs(paths: Paths, x: str = "steps", y: str = "return", frame_skip: int | None = None) -> list[Run]:
    """Each path is a run folder, a log file, or a tree of either."""
    sources = find_sources(paths)
    return [run for source in sources for run in _read(source, key_of(x), key_of(y), frame_skip)]


def _read(source: Path, x: str, y: str, frame_skip: int | None) -> list[Run]:
    if source.is_dir() and (is_ours(source) or not monitors(source)[1:]):
        return [_read_ours(source, x, y, frame_skip)]
    curves = [join_monitors(monitors(source), x, y)] if source.is_dir() else read_curves(source, x, y)
    if not any(len(curve.x) for curve in curves):
        names = "r, l, t" if source.is_dir() else ", ".join(Table(source, read_text(source), lambda keys: False).names)
        raise UsageError(f"{source} is empty: no row has both {x} and {y}. The columns found are: {names}.")
    anonymous = source.name.lower() in _ANONYMOUS or source.name.split(".")[0].isdigit()
    label = _folder_label(source.parent) if anonymous else _folder_label(source) if source.is_dir() else source.stem
    return [
        Run(
            source=source,
            name=str(source) + (f" ({curve.part})" if curve.part else ""),
            label=curve.label or label,
            env=_env_name(curve.env),
            x=curve.x * _frames_a_step(curve, x, curve.env, frame_skip, source),
            y=curve.y,
            episodes=curve.episodes,
            exported_from=curve.part if curve.label else None,
        )
        for curve in curves
        if len(curve.x)
    ]


def _read_ours(folder: Path, x: str, y: str, frame_skip: int | None) -> Run:
    config = read_json(folder / "config.json") if is_ours(folder) else {}
    played = as_trained(config.get("env"), config)
    skip: float | None = frame_skip
    if x == "frames" and skip is None and played and find_game(played):
        skip = _frame_skip(played, saved_options(config, {"wrappers": []})["env_kwargs"])
    logs = [folder / name for name in RUN_LOGS if (folder / name).exists()]
    texts = {path: read_text(path) for path in logs}  # a run that was killed at its start may have empty ones
    tables = {path: Table(path, text, lambda keys: "steps" in keys) for path, text in texts.items() if text.strip()}
    for table in tables.values():
        if not table.fits:
            raise table.error("is damaged: it has no column for steps", "Restore its first line.")
    for path in texts.keys() - tables.keys():
        warnings.warn(f"{path} is empty, and was left out.", stacklevel=2)

    def points(path: Path, column: str) -> Curve:
        """x may be in another of the run's logs, which is then read at the same steps."""
        if x in ("steps", "frames") or x in tables[path].keys:
            curve = read_curves(path, x, column)[0]
            return curve._replace(x=curve.x * _frames_a_step(curve, x, played, skip, folder))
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
    steps, last = _evaluations(tables[scores]) if evaluations else ([], {})
    is_blank = not tables or (y == "return" and evaluations and folder / "episodes.csv" not in tables)
    curve = Curve(np.zeros(0), np.zeros(0), "steps", False) if is_blank else points(holder(y), y)
    if not len(curve.x) and "greedy" in evaluations:
        curve = Curve(*evaluations["greedy"], "steps", False)
    label = str(config.get("run", {}).get("label") or config.get("agent", _folder_label(folder)))
    env = _env_name(played) or _own_env_name(str(config.get("own", {}).get("env_name", "")))
    return Run(folder, str(folder), label, env, *curve[:2], curve.episodes, config, evaluations, steps, last)


def _evaluations(table: Table) -> tuple[list[float], dict[str, float]]:
    """The steps of all, and the numbers of the last."""
    columns = table.read(["steps", *(key for key in _LAST if key in table.keys)], whole=("steps",))
    scored = np.isfinite(columns["steps"]) & np.isfinite(columns.get("mean", columns.get("stochastic_mean", 0)))
    rows = np.flatnonzero(scored)[np.argsort(columns["steps"][scored], kind="stable")]
    last = {key: float(column[row]) for row in rows[-1:] for key, column in columns.items() if np.isfinite(column[row])}
    return columns["steps"][rows].tolist(), last


def _frames_a_step(curve: Curve, x: str, env: str | None, frame_skip: float | None, source: Path) -> float:
    if x != "frames" or curve.x_is != "steps":
        return 1
    if frame_skip is None and env is None:
        raise UsageError(f"{source} counts steps, and does not say how many frames one is. Give --frame-skip.")
    return frame_skip or _frame_skip(env, {})


def _frame_skip(env: str | None, options: dict[str, Any]) -> float:
    """Where the skip is random, its mean."""
    if not env or not find_game(env):
        return 1
    skip = options.get("frameskip", frameskip_of(env))
    return (skip[0] + skip[1] - 1) / 2 if isinstance(skip, list | tuple) else skip


def _env_name(env: str | None) -> str:
    game = find_game(env) if env else None
    return game.rom.replace("_", " ").title() if game else env or ""


def _own_env_name(name: str) -> str:
    """A class or function of the user's that is called Tennis is not Atari's game."""
    return f"{name} (your own)" if name.isidentifier() and find_game(name) else _env_name(name)


def _folder_label(folder: Path) -> str:
    """`ppo/seed-3` is a run of ppo."""
    folder = folder.resolve()
    return (folder.parent if re.fullmatch(r"(seed|run)?[-_]?\d+", folder.name.lower()) else folder).name
