"""Reading one log file, of any library, as curves."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from backtrail.base.errors import UsageError
from backtrail.report.formats import MONITOR, TENSORBOARD, columns_of, is_header
from backtrail.report.table import Table, key_of, read_text

DOPAMINE_ITERATION = 250_000  # steps
_LABELS, _RUNS = ("label", "agent", "algorithm"), ("run", "seed")


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_is: str  # "steps", "time" or "other"
    episodes: bool  # whether a point is one episode
    label: str | None = None  # these three, if the file says
    part: str | None = None
    env: str | None = None


def read_curves(path: Path, x: str = "steps", y: str = "return") -> list[Curve]:
    """One curve for each run in the file. Points with a missing value are left out, so a curve may be empty."""
    text, x, y = read_text(path), key_of(x), key_of(y)
    if path.suffix.lower() == ".json" or re.match(r"\s*\[\s*\{", text[:200]):
        return _dopamine(path, text, x, y)
    table = Table(path, text, lambda keys: is_header(keys, x, y))
    columns = columns_of(table, x, y)
    names = tuple(key for key in (*_LABELS, *_RUNS) if key in table.keys and key not in columns[:2])
    cells = table.read([columns.x, columns.y], whole=(columns.x,) if columns.x_is == "steps" else (), text=names)
    xs, ys = cells[columns.x], cells[columns.y]
    if columns.format is MONITOR and columns.x_is == "steps":
        xs = np.cumsum(xs)
    if columns.format is TENSORBOARD and columns.x_is == "time" and len(xs):
        xs = xs - xs.min()
    runs: dict[tuple[str, ...], Any] = {(): slice(None)}
    if names and len(xs):
        runs = {}
        for index, values in enumerate(zip(*(cells[name].tolist() for name in names))):
            runs.setdefault(values, []).append(index)
    curves = []
    for values, rows in runs.items():
        said = {name: value.removeprefix("'") for name, value in zip(names, values)}
        kept = np.isfinite(xs[rows]) & np.isfinite(ys[rows])
        run_x, run_y = xs[rows][kept], ys[rows][kept]
        if columns.x_is != "other" and (run_x[1:] < run_x[:-1]).any():
            if columns.format is not TENSORBOARD:  # which keeps the rows that a resumed run went back over
                _require_one_run(table, columns.x, run_x)
            order = np.argsort(run_x, kind="stable")
            run_x, run_y = run_x[order], run_y[order]
        label = next((said[name] for name in _LABELS if said.get(name)), None)
        part = " ".join(said[name] for name in _RUNS if name in said) or None
        curves.append(
            Curve(run_x, run_y, columns.x_is, columns.format.episodes, label, part, _notes(table).get("env_id"))
        )
    return curves


def _require_one_run(table: Table, name: str, xs: np.ndarray) -> None:
    """Rows in reverse order, or a few out of place, are one run. A count that starts again is several."""
    first, second, *_ = np.split(xs, np.flatnonzero(xs[1:] < xs[:-1]) + 1)
    starts_again = len(first) > 1 and second[0] <= first[1]
    if starts_again and (len(np.unique(xs)) < len(xs) or min(len(first), len(second)) > 5):
        raise table.error(
            f"is ambiguous: {name} falls from {first[-1]:g} to {second[0]:g}, as if it held several runs",
            "Add a column called run, or give each run a file.",
        )


def join_monitors(paths: list[Path], x: str, y: str) -> Curve:
    """Stable-Baselines3 writes a monitor for each environment of a run. Their episodes are merged by the clock."""
    parts = []
    for path in paths:
        table = Table(path, read_text(path), lambda keys: {"r", "l", "t"} <= set(keys))
        column = "r" if y == "return" else key_of(y)
        if not table.fits or column not in table.keys or x not in ("steps", "frames", "time"):
            raise table.error(f"cannot give {y} against {x}", "Plot the file by itself, with --x and --y.")
        cells = table.read(["l", "t", column], whole=("l",))
        parts.append((cells["l"], cells["t"], cells[column], _notes(table).get("t_start", 0)))
    first = min(part[3] for part in parts)
    lengths, times, values = map(np.concatenate, zip(*((n, t + start - first, v) for n, t, v, start in parts)))
    order = np.argsort(times, kind="stable")
    xs, ys = times[order] if x == "time" else np.cumsum(lengths[order]), values[order]
    kept = np.isfinite(xs) & np.isfinite(ys)
    return Curve(xs[kept], ys[kept], "time" if x == "time" else "steps", True, env=_notes(table).get("env_id"))


def _notes(table: Table) -> dict[str, Any]:
    """What a monitor's first line says. A spreadsheet may have quoted it, so it is not parsed as JSON."""
    text = " ".join(table.above)
    env, start = re.search(r'env_id"+: *"+([^"]+)', text), re.search(r't_start"+: *([\d.]+)', text)
    return {**({"env_id": env[1]} if env else {}), **({"t_start": float(start[1])} if start else {})}


def _dopamine(path: Path, text: str, x: str, y: str) -> list[Curve]:
    try:
        try:
            records = json.loads(text)
        except ValueError:  # half written: keep the records that are whole
            records = json.loads(text[: text.rindex("}") + 1] + "]")
        rows = [{key_of(key): value for key, value in record.items()} for record in records]
    except (ValueError, AttributeError, TypeError) as error:
        raise UsageError(
            f"{path} is not a JSON list of records, so no columns were found. Export it as CSV."
        ) from error
    found, column = list(dict.fromkeys(key for row in rows for key in row)), "value" if y == "return" else y
    if not {"iteration", column} <= set(found) or x not in ("steps", "frames", "iteration"):
        raise UsageError(
            f"{path} cannot give {y} against {x}. The columns found are: {', '.join(found) or 'none'}. "
            "JSON must be Dopamine's, with Iteration and Value."
        )
    runs: dict[str | None, list[list[tuple[float, float]]]] = {}
    for row in rows:
        try:
            point = float(row["iteration"]), float("nan" if row.get(column) in (None, "", "None") else row[column])
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{path} has a record that is not numbers: {row}. Correct or remove it.") from None
        own = runs.setdefault(None if row.get("agent") is None else str(row["agent"]), [])
        if not own or point[0] <= own[-1][-1][0]:
            own.append([])
        own[-1].append(point)
    curves = []
    for agent, own in runs.items():
        for number, points in enumerate(own):
            xs, ys = np.array([point for point in points if np.isfinite(point[1])]).reshape(-1, 2).T
            xs, x_is = (xs, "other") if x == "iteration" else ((xs + 1) * DOPAMINE_ITERATION, "steps")
            curves.append(
                Curve(xs, ys, x_is, False, agent and f"Dopamine {agent}", f"{agent} {number}", _game_in(path.stem))
            )
    return curves


def _game_in(name: str) -> str | None:
    from backtrail.envs.atari import find_game

    words = re.findall("[a-z]+", name.lower())
    spans = ("".join(words[start:end]) for start in range(len(words)) for end in range(len(words), start, -1))
    return next(filter(find_game, spans), None)
