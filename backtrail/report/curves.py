"""Learning curves, and `plot`, which draws every kind of figure."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from backtrail.base.errors import UsageError
from backtrail.base.outputs import require_free
from backtrail.report import comparison_figures
from backtrail.report.bands import aligned, range_seen, smoothed, window_of
from backtrail.report.groups import Groups, distinct_runs, grouped
from backtrail.report.markers import Markers, draw_apart
from backtrail.report.runs import POLICIES, Run
from backtrail.report.sources import Paths
from backtrail.report.statistics import centre_interval, t_interval
from backtrail.report.style import MARKERS, Drawing, Limits, Sheet, Width, require_format, save
from backtrail.report.summary import WITHIN_SEEN, series_read
from backtrail.report.text import for_spreadsheets, write_csv

KINDS = ("curves", "aggregates", "profile", "improvement", "efficiency")
MOST_POINTS = 20_000
Range = tuple[float, float]
Estimates = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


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
    evaluations: bool = True,
    width: Width = None,
    title: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    xlim: Limits = None,
    ylim: Limits = None,
) -> Figure:
    """The curves in `paths`: run folders, trees of them, or other libraries' logs. Each environment has a panel.

    A path written "NAME=PATH" names its line. `x` is "steps", "frames", "time" or a column, and `y` any logged column.
    Runs are grouped by agent, or by the settings in `group_by`. A group is drawn as its "mean" or "iqm" (`centre`),
    with a 95% band, and its `evaluations` as markers with intervals.
    `window` is the points in each run's moving mean: by default 20 for episodes, and 1 for what is a mean already.
    `out` saves the figure, and `csv` the points that were read, unsmoothed. No display is needed.
    `frame_skip` is the frames in a step, for logs that do not name their environment.
    `width` is "column", "page" or inches, for a paper. The caption is then not drawn, but is `figure.get_label()`.
    `title`, `xlabel` and `ylabel` replace the figure's own words. `xlim` and `ylim` are every panel's (low, high),
    where None leaves an end as it is.

    `kind` "aggregates", "profile", "improvement" or "efficiency" draws one of rliable's figures instead. `csv` then
    gets what is drawn.
    """
    require_format(out)
    x, y = str(x), str(y)
    drawing = Drawing(x, y, centre, window, evaluations, width, title, xlabel, ylabel, xlim, ylim)
    if kind not in KINDS:
        raise UsageError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    if kind != "curves" and (centre != "mean" or not evaluations or (window and kind != "efficiency")):
        raise UsageError(f"centre, window and evaluations are for curves. Leave them out for kind={kind}.")
    if kind in ("aggregates", "improvement") and (ylabel is not None or ylim is not None):
        raise UsageError(f"kind={kind} has names on its y axis. Leave ylabel and ylim out.")
    if window is not None and (not isinstance(window, int) or window < 1):
        raise UsageError(f"window must be a whole number of at least 1, not {window!r}.")
    if centre not in ("mean", "iqm"):
        raise UsageError(f"centre must be 'mean' or 'iqm', not {centre!r}.")
    runs = distinct_runs(paths, x, y, frame_skip, group_by)
    outputs = [Path(path) for path in (out, csv) if path is not None]
    home = runs[0].source.resolve()  # which may have other runs inside it
    is_own_curve = (kind, drawing) == ("curves", Drawing()) and Path(out or "").resolve() == home / "curve.png"
    if is_own_curve and all(run.source.resolve().is_relative_to(home) for run in runs):
        outputs.pop(0)  # a run's curve may be drawn again
    require_free(outputs, [run.source for run in runs])
    figure, rows = draw(kind, grouped(runs, group_by), drawing)
    if out is not None:
        save(figure, out)
    if csv is not None:
        write_csv(Path(csv), (map(_as_cell, row) for row in rows))
    return figure


def _as_cell(value: Any) -> Any:
    return for_spreadsheets(value) if isinstance(value, str) else value if math.isfinite(value) else ""


def draw(kind: str, groups: Groups, drawing: Drawing) -> tuple[Sheet, Iterable[tuple]]:
    """The figure, and the rows of its CSV file."""
    if kind != "curves":
        figure, rows = getattr(comparison_figures, kind)(groups, drawing)
        figure.customise(drawing)
        return figure, rows
    figure, uneven = Sheet(drawing.width, len(groups)), False
    styles = figure.styles_of(dict.fromkeys(label for panel in groups.values() for label in panel))
    markers = {
        label: dict(marker=shape, ms=figure.points / 1.8) for label, shape in zip(styles, itertools.cycle(MARKERS))
    }
    evaluations: dict[Axes, list[Markers]] = {axes: [] for axes in figure.axes}
    for axes, (env, panel) in zip(figure.axes, groups.items()):
        seen = range_seen([run for runs in panel.values() for run in runs])
        gap = min(figure.points / len(panel) / 2, 2.5)  # in points, between evaluations of one step
        for shift, (label, runs) in zip(gap * np.arange(1 - len(panel), len(panel), 2), panel.items()):
            uneven |= _draw_curve(axes, runs, styles[label], drawing, seen, alone=len(panel) == 1)
            if drawing.evaluations:
                look = dict(color=styles[label]["color"], **markers[label])
                for policy, aside in zip(POLICIES, (shift - gap / 2, shift + gap / 2)):
                    if points := _evaluations(axes, runs, policy, drawing.centre, seen):
                        evaluations[axes].append(Markers(*points, aside, _filled(look, policy)))
        if not figure.is_printed:
            figure.add_legend(axes, _entries([panel], styles, markers, drawing))
        figure.finish(axes, env or ("Other logs" if len(groups) > 1 else ""), drawing.x, drawing.y)
    if figure.is_printed:
        figure.add_legend(None, _entries(list(groups.values()), styles, markers, drawing))
    figure.add_caption(" ".join(_caption(groups, drawing, uneven)))
    figure.customise(drawing)
    for axes, series in evaluations.items():
        draw_apart(figure, axes, series)
    return figure, _rows(groups, drawing)


def _draw_curve(axes: Axes, runs: list[Run], style: dict[str, Any], drawing: Drawing, seen: Range, alone: bool) -> bool:
    """Returns whether some runs end well before others."""
    runs, colour, uneven = [run for run in runs if len(run.x)], style["color"], False
    curves = [smoothed(run, drawing.window) for run in runs]
    if len(curves) == 1:
        (xs, ys), every = curves[0], len(runs[0].x) // MOST_POINTS + 1
        if alone and window_of(runs[0], drawing.window) > 1:
            axes.plot(xs[::every], runs[0].y[::every], ".", color=colour, alpha=0.2, markersize=3, rasterized=True)
        axes.plot(xs[::every], ys[::every], marker="." if len(xs) == 1 else "", **style)
    elif curves:
        x, values = aligned(curves)
        reaching, one_length = np.isfinite(values), len({run.last.get("x", id(run)) for run in runs}) == 1
        for rows in np.split(np.arange(len(x)), np.flatnonzero(np.diff(reaching, axis=0).any(1)) + 1):
            some, drawn = reaching[rows[0]], np.arange(max(rows[0] - 1, 0), rows[-1] + 1)
            is_edge = reaching[0 if one_length else rows[-1] :].all(1).any()
            if not some.all() and (is_edge or np.ptp(x[drawn]) < 0.03 * np.ptp(x)):
                continue  # seeds of one length still end their first and last episodes a little apart
            drawn = drawn if reaching[drawn[0]][some].all() else rows
            centre, low, high = np.array([centre_interval(row[some], drawing.centre) for row in values[drawn]]).T
            low, high = np.clip([low, high], *seen)
            axes.plot(x[drawn], centre, marker="." * (len(drawn) == 1), alpha=1 if some.all() else 0.4, **style)
            band, edge = (axes.fill_between, 0) if len(drawn) > 1 else (axes.vlines, 4)
            with _growing_to(axes, x[drawn], np.array([low, high]) if some.sum() > 2 else values[drawn]):
                band(x[drawn], low, high, color=colour, alpha=0.16, linewidth=edge)
            uneven |= not some.all()
    return uneven


def _evaluations(axes: Axes, runs: list[Run], policy: str, centre: str, seen: Range) -> Estimates | None:
    """Their x, their scores and their intervals' ends. The panel grows to hold them.

    A lone run's interval is over its episodes, and a group's over its runs.
    """
    column, points = POLICIES[policy], []
    by_step: dict[float, list[tuple[float, float, float]]] = {}
    for found in (run.evaluations for run in runs if column in run.last):
        spreads = found.get(column.replace("mean", "stdev"), found[column] * np.nan)
        for step, x, mean, spread in zip(found["steps"], found["x"], found[column], spreads):
            by_step.setdefault(step, []).append((x, mean, spread))
    for xs, means, spreads in (np.array(some).T for some in by_step.values()):
        own = means[0], *t_interval(means[0], spreads[0], runs[0].eval_episodes)
        estimate = centre_interval(means, centre) if runs[1:] else own
        is_too_wide = len(means) == 2 or (not runs[1:] and runs[0].eval_episodes < 5)
        points.append((xs.mean(), *estimate, *((means.min(), means.max()) if is_too_wide else estimate[1:])))
    if not points:
        return None
    x, *scores = np.array(points).T
    middle, low, high, *extremes = np.where(np.isfinite(scores), np.clip(scores, *seen), np.nan)
    _grow(axes, x, np.array([middle, *extremes]))
    return x, middle, low, high


@contextlib.contextmanager
def _growing_to(axes: Axes, x: np.ndarray, scores: np.ndarray) -> Iterator[None]:
    """The panel grows to hold just these scores. An interval over very few is left out, or it would flatten lines."""
    limits = axes.dataLim.frozen()
    yield
    axes.dataLim.set(limits)
    _grow(axes, x, scores)


def _grow(axes: Axes, x: np.ndarray, scores: np.ndarray) -> None:
    axes.update_datalim([(at, score) for at in (min(x), max(x)) for score in scores[np.isfinite(scores)]])
    axes.autoscale()


def _filled(marker: dict[str, Any], policy: str) -> dict[str, Any]:
    return marker | ({"mfc": "white", "ms": 1.3 * marker["ms"]} if policy == "greedy" else {"ms": 0.7 * marker["ms"]})


def _entries(panels: list[dict[str, list[Run]]], styles: dict, markers: dict, drawing: Drawing) -> dict[str, Artist]:
    entries: dict[str, Artist] = {}
    evaluated = [run for panel in panels for runs in panel.values() for run in runs if run.last and drawing.evaluations]
    for label, style in styles.items():
        if counts := sorted({len(panel[label]) for panel in panels if label in panel}):
            runs = f" ({counts[0]}{f'–{counts[-1]}' * (len(counts) > 1)} runs)" * (counts != [1])
            marker = markers[label] if any(run.label == label for run in evaluated) else {}
            entries[label + runs] = Line2D([], [], **style, **marker)
    for policy, column in POLICIES.items():
        if any(column in run.last for run in evaluated):
            marker = _filled(next(iter(markers.values())), policy)
            entries[f"{policy} evaluation"] = Line2D([], [], linestyle="", color="0.3", **marker)
    return entries


def _caption(groups: Groups, drawing: Drawing, uneven: bool) -> Iterator[str]:
    arms = [runs for panel in groups.values() for runs in panel.values()]
    smooth = [run for runs in arms for run in runs if window_of(run, drawing.window) > 1]
    if smooth:
        unit = "episodes" if all(run.episodes for run in smooth) else "points"
        rest = "; none for logs of means" * (len(smooth) < sum(map(len, arms)))
        yield f"Smoothing: moving mean of {window_of(smooth[0], drawing.window)} {unit}{rest}."
    else:
        yield "No smoothing."
    if any(len(runs) > 1 for runs in arms):
        centre = "mean" if drawing.centre == "mean" else "interquartile mean"
        yield f"Lines are the {centre} of runs, with 95% t intervals over runs."
    if drawing.evaluations and any(len(runs) == 1 and runs[0].last for runs in arms):
        yield "A single run's evaluations have 95% t intervals over episodes."
    if any(len(runs) > 1 or (drawing.evaluations and runs[0].last) for runs in arms):
        yield WITHIN_SEEN
    yield "Faint lines: only some runs reach this far." * uneven + series_read(groups)


def _rows(groups: Groups, drawing: Drawing) -> Iterator[tuple]:
    yield "label", "run", drawing.x.split(",")[0], drawing.y.split(",")[0], "environment", "point"
    for env, run in ((env, run) for env, panel in groups.items() for runs in panel.values() for run in runs):
        xs = run.x.astype(np.int64) if (run.x == np.round(run.x)).all() else run.x
        point = "episode" if run.episodes else "mean"
        yield from ((run.label, run.name, x, y, env, point) for x, y in zip(xs.tolist(), run.y.tolist()))
