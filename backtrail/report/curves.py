"""Learning curves."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from backtrail.base.errors import UsageError
from backtrail.base.outputs import require_free
from backtrail.report import comparisons, profiles
from backtrail.report.bands import CENTRES, bands_of
from backtrail.report.groups import Groups, distinct_runs, grouped
from backtrail.report.runs import Run
from backtrail.report.sources import Paths
from backtrail.report.statistics import moving_mean
from backtrail.report.style import add_caption, add_legend, finish, new_figure, require_format, save, styles_of
from backtrail.report.summary import scores_of
from backtrail.report.text import for_spreadsheets, write_csv

MARKERS: dict[str, dict[str, Any]] = {
    "greedy": dict(marker="o", markersize=7, markerfacecolor="white"),
    "stochastic": dict(marker="^", markersize=4.5),
}
X_LABELS = {"steps": "environment steps", "frames": "frames", "time": "wall time (s)"}
KINDS = ("curves", "profile", "improvement")
EPISODE_WINDOW, MOST_POINTS = 20, 20_000


def plot(
    paths: Paths,
    out: str | os.PathLike | None = None,
    *,
    csv: str | os.PathLike | None = None,
    x: str = "steps",
    y: str = "return",
    group_by: str | Sequence[str] | None = None,
    centre: str = "mean",
    window: int | None = None,
    frame_skip: int | None = None,
    kind: str = "curves",
) -> Figure:
    """The curves in `paths`: run folders, trees of them, or other libraries' logs. Each environment has a panel.

    `x` is "steps", "frames", "time" or a column, and `y` any logged column. Runs are grouped by agent, or by the
    settings in `group_by`. A group is drawn as its "mean" or "iqm" (`centre`), with a 95% bootstrap band.
    `window` is the points in each run's moving mean: by default 20 for episodes, and 1 for what is a mean already.
    `out` saves the figure, and `csv` the points that were read, unsmoothed. No display is needed.
    `frame_skip` is the frames in a step, for logs that do not name their environment.

    `kind` "profile" draws the final scores' performance profiles instead, and "improvement" the probability that one
    group beats another. `csv` then gets what is drawn.
    """
    require_format(out)
    if kind not in KINDS:
        raise UsageError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    is_plain = (x, y, centre, window) == ("steps", "return", "mean", None)
    if kind != "curves" and not is_plain:
        raise UsageError(f"x, y, centre and window are for curves. Leave them out for kind={kind}.")
    for name, value in dict(window=window, frame_skip=frame_skip).items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
    if centre not in CENTRES:
        raise UsageError(f"centre must be 'mean' or 'iqm', not {centre!r}.")
    runs = distinct_runs(paths, x, y, frame_skip)
    outputs = [Path(path) for path in (out, csv) if path is not None]
    if is_plain and kind == "curves" and out is not None and Path(out).resolve() == _own_curve(runs):
        outputs.pop(0)  # a run's curve may be drawn again
    require_free(outputs, [run.source for run in runs])
    groups = grouped(runs, group_by)
    rows: Iterator[tuple]
    if kind == "curves":
        header = ("label", "run", for_spreadsheets(x), for_spreadsheets(y))
        figure, rows = draw(groups, x, y, centre, window), itertools.chain([header], *map(_rows, runs))
    else:
        figure, rows = _compare(scores_of(groups), kind)
    if out is not None:
        save(figure, out)
    if csv is not None:
        write_csv(Path(csv), rows)
    return figure


def _own_curve(runs: list[Run]) -> Path | None:
    """The curve.png of the run that was asked for, which may have other runs inside its folder."""
    home = runs[0].source.resolve()
    return home / "curve.png" if all(run.source.resolve().is_relative_to(home) for run in runs) else None


def _compare(scores: comparisons.Scores, kind: str) -> tuple[Figure, Iterator[tuple]]:
    if kind == "profile":
        if (found := comparisons.profiles(scores)) is None:
            raise UsageError("No environment has a score of every arm, so there is no profile. Leave some arms out.")
        return profiles.draw_profiles(found), profiles.profile_rows(found)
    if not (pairs := list(comparisons.improvements(scores))):
        raise UsageError("No two arms have scores in one environment, so none can improve on another. Add runs.")
    return profiles.draw_improvements(pairs), profiles.improvement_rows(pairs)


def draw(groups: Groups, x: str, y: str, centre: str, window: int | None) -> Figure:
    columns = min(len(groups), 3)
    rows = -(-len(groups) // columns)
    figure = new_figure(2.4 + 4.6 * columns, 0.4 + 4 * rows)
    styles = styles_of(dict.fromkeys(label for panel in groups.values() for label in panel))
    uneven = False
    for index, (env, panel) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for label, runs in panel.items():
            uneven |= _draw_group(axes, runs, styles[label], centre, window, alone=len(panel) == 1)
        _legend(axes, panel, styles)
        finish(axes, env or ("other logs" if len(groups) > 1 else ""), X_LABELS.get(x, x), y)
        if x in X_LABELS:
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_caption(figure, " ".join(_caption(groups, centre, window, uneven)))
    return figure


def _draw_group(
    axes: Axes, runs: list[Run], style: dict[str, Any], centre: str, window: int | None, alone: bool
) -> bool:
    """Returns whether some runs end well before others."""
    curves = [(run.x, moving_mean(run.y, _window(run, window))) for run in runs if len(run.x)]
    colour, uneven = style["color"], False
    if len(curves) == 1:
        (xs, ys), raw = curves[0], next(run for run in runs if len(run.x))
        every = len(xs) // MOST_POINTS + 1
        if alone and _window(raw, window) > 1:
            axes.plot(xs[::every], raw.y[::every], ".", color=colour, alpha=0.2, markersize=3, rasterized=True)
        axes.plot(xs[::every], ys[::every], linewidth=1.6, marker="." if len(xs) == 1 else "", **style)
    elif curves:
        bands = bands_of([(np.sort(xs), ys[np.argsort(xs, kind="stable")]) for xs, ys in curves], centre)
        for band in bands:
            whole = band.runs == len(curves)
            if not whole and np.ptp(band.x) < 0.03 * (bands[-1].x[-1] - bands[0].x[0]):
                continue  # seeds of one length still end their last episodes a little apart
            uneven |= not whole
            axes.plot(
                band.x,
                band.centre,
                linewidth=1.6,
                marker="." if len(band.x) == 1 else "",
                **{**style, **({} if whole else {"linestyle": ":"})},
            )
            axes.fill_between(band.x, band.low, band.high, color=colour, alpha=0.16, linewidth=0)
    for policy, marker in MARKERS.items():
        by_step: dict[float, list[tuple[float, float]]] = {}
        for run in (run for run in runs if policy in run.evaluations):
            for step, *point in zip(run.evaluated_at, *run.evaluations[policy]):
                by_step.setdefault(step, []).append((point[0], point[1]))
        if by_step:
            points = [
                (np.mean(xs), CENTRES[centre](np.array(ys))) for xs, ys in (zip(*some) for some in by_step.values())
            ]
            axes.plot(*zip(*points), linestyle="", color=colour, zorder=3, **marker)
    return uneven


def _legend(axes: Axes, panel: dict[str, list[Run]], styles: dict[str, Any]) -> None:
    entries = {
        label + (f" ({len(runs)} runs)" if len(runs) > 1 else ""): Line2D([], [], **styles[label])
        for label, runs in panel.items()
    }
    for policy, marker in MARKERS.items():
        if any(len(run.evaluated_at) and policy in run.evaluations for runs in panel.values() for run in runs):
            entries[f"{policy} evaluation"] = Line2D([], [], linestyle="", color="0.3", **marker)
    add_legend(axes, entries)


def _caption(groups: Groups, centre: str, window: int | None, uneven: bool) -> Iterator[str]:
    everything = [runs for panel in groups.values() for runs in panel.values()]
    windows = {_window(run, window) for runs in everything for run in runs}
    unit = (
        "episodes" if all(run.episodes for runs in everything for run in runs if _window(run, window) > 1) else "points"
    )
    smoothed = f"Smoothing: moving mean of {max(windows)} {unit}" + (
        "; none for logs of means." if 1 in windows else "."
    )
    yield smoothed if max(windows) > 1 else "No smoothing."
    if any(len(runs) > 1 for runs in everything):
        yield f"Lines are the {'mean' if centre == 'mean' else 'interquartile mean'} of runs, with 95% bootstrap bands."
    if uneven:
        yield "Dotted: only some runs reach this far."


def _window(run: Run, window: int | None) -> int:
    return window or (EPISODE_WINDOW if run.episodes else 1)


def _rows(run: Run) -> Iterator[tuple]:
    xs = run.x.astype(np.int64) if (run.x == np.round(run.x)).all() else run.x
    names = (itertools.repeat(for_spreadsheets(name)) for name in (run.label, run.name))
    return zip(*names, xs.tolist(), run.y.tolist())
