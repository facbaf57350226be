"""Learning curves."""

import itertools
import os
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from backtrail.base.errors import UsageError
from backtrail.base.files import atomic_file
from backtrail.report.bands import CENTRES, bands_of
from backtrail.report.groups import Groups, grouped
from backtrail.report.runs import Paths, Run, read_runs
from backtrail.report.statistics import moving_mean
from backtrail.report.text import for_spreadsheets, write_csv

# Okabe and Ito's colours, which colour-blind readers can tell apart. Further groups repeat them with other dashes.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS: dict[str, dict[str, Any]] = {
    "greedy": dict(marker="o", markersize=7, markerfacecolor="white"),
    "stochastic": dict(marker="^", markersize=4.5),
}
X_LABELS = {"steps": "environment steps", "frames": "frames", "time": "wall time (s)"}
FORMATS = ("png", "svg", "pdf")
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
) -> Figure:
    """The curves of run folders, trees of them, or other libraries' logs: a panel for each environment.

    `x` is "steps", "frames", "time" or a column, and `y` any logged column. Runs are grouped by agent, or by the
    settings in `group_by`. A group is drawn as its "mean" or "iqm" (`centre`), with a 95% bootstrap band.
    `window` is the points in each run's moving mean: by default 20 for episodes, and 1 for what is a mean already.
    `out` saves the figure, and `csv` the points that were read, unsmoothed. No display is needed.
    """
    if out is not None and Path(out).suffix[1:].lower() not in FORMATS:
        raise UsageError(f"Cannot save a figure as {out}. End the name in .png, .svg or .pdf.")
    for name, value in dict(window=window, frame_skip=frame_skip).items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
    if centre not in CENTRES:
        raise UsageError(f"centre must be 'mean' or 'iqm', not {centre!r}.")
    runs = read_runs(paths, x, y, frame_skip)
    for target in (Path(path).resolve() for path in (out, csv) if path is not None):
        if any(target == (source := Path(run.name).resolve()) or target == source / "episodes.csv" for run in runs):
            raise UsageError(f"{target} is one of the logs. Write to another file.")
    figure = draw(grouped(runs, group_by), x, y, centre, window)
    if out is not None:
        with atomic_file(Path(out)) as file:
            figure.savefig(file, format=Path(out).suffix[1:].lower())
    if csv is not None:
        write_csv(
            Path(csv), itertools.chain([("label", "run", for_spreadsheets(x), for_spreadsheets(y))], *map(_rows, runs))
        )
    return figure


def draw(groups: Groups, x: str, y: str, centre: str, window: int | None) -> Figure:
    columns = min(len(groups), 3)
    rows = -(-len(groups) // columns)
    figure = Figure(figsize=(2.4 + 4.6 * columns, 0.4 + 4 * rows), dpi=130, layout="constrained")
    labels = dict.fromkeys(label for panel in groups.values() for label in panel)
    looks = itertools.cycle(itertools.product(("-", "--", "-."), COLOURS))
    styles = {label: {"linestyle": dashes, "color": colour} for label, (dashes, colour) in zip(labels, looks)}
    uneven = False
    for index, (env, panel) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for label, runs in panel.items():
            uneven |= _draw_group(axes, runs, styles[label], centre, window, alone=len(panel) == 1)
        _legend(axes, panel, styles)
        axes.set_title(env or ("other logs" if len(groups) > 1 else ""), parse_math=False)
        axes.set_xlabel(X_LABELS.get(x, x), parse_math=False)
        axes.set_ylabel(y, parse_math=False)
        if x in X_LABELS:
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    caption = " ".join(_caption(groups, centre, window, uneven))
    figure.supxlabel(textwrap.fill(caption, int(figure.get_figwidth() * 16)), fontsize=8, color="0.3")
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
        textwrap.fill(label + (f" ({len(runs)} runs)" if len(runs) > 1 else ""), 60): Line2D([], [], **styles[label])
        for label, runs in panel.items()
    }
    for policy, marker in MARKERS.items():
        if any(len(run.evaluated_at) and policy in run.evaluations for runs in panel.values() for run in runs):
            entries[f"{policy} evaluation"] = Line2D([], [], linestyle="", color="0.3", **marker)
    legend = axes.legend(entries.values(), ["label"] * len(entries), edgecolor="none", framealpha=0.85, fontsize=8.5)
    for text, label in zip(legend.get_texts(), entries):  # set afterwards, or matplotlib would read _ and $ in them
        text.set(text=label, parse_math=False)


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
