"""Learning curves."""

import csv as csv_module
import io
import os
from collections.abc import Iterable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from backtrail.base.errors import UsageError
from backtrail.base.files import atomic_file
from backtrail.report.runs import Run, read_runs
from backtrail.report.statistics import moving_mean

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = {"greedy": "o", "stochastic": "^"}
FORMATS = ("png", "svg", "pdf")
PathLike = str | os.PathLike


def plot(
    paths: PathLike | Iterable[PathLike], out: PathLike | None = None, *, csv: PathLike | None = None, window: int = 20
) -> Figure:
    """The learning curves of run folders, or trees of them: a panel for each environment, a colour for each agent.

    Lines are the mean of the last `window` training episodes, and markers are evaluations. `out` saves the
    figure, and `csv` the points that were read, unsmoothed. No display is needed.
    """
    if out is not None and Path(out).suffix[1:].lower() not in FORMATS:
        raise UsageError(f"Cannot save a figure as {out}. End the name in .png, .svg or .pdf.")
    if not isinstance(window, int) or window < 1:
        raise UsageError(f"window must be a whole number of at least 1, not {window!r}.")
    runs = read_runs([paths] if isinstance(paths, str | os.PathLike) else paths)
    envs, labels = (list(dict.fromkeys(getattr(run, key) for run in runs)) for key in ("env", "label"))
    columns = min(len(envs), 3)
    rows = -(-len(envs) // columns)
    figure = Figure(figsize=(1.5 + 5.5 * columns, 4.2 * rows), dpi=130, layout="constrained")
    colours = {label: COLOURS[i % len(COLOURS)] for i, label in enumerate(labels)}
    for index, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, index + 1)
        _draw(axes, [run for run in runs if run.env == env], colours, window)
        axes.set_title(env, parse_math=False)
    if out is not None:
        with atomic_file(Path(out)) as file:
            figure.savefig(file, format=Path(out).suffix[1:].lower())
    if csv is not None:
        _write_points(runs, Path(csv))
    return figure


def _draw(axes: Axes, runs: list[Run], colours: dict[str, str], window: int) -> None:
    for run in runs:
        (steps, returns), colour = run.episodes, colours[run.label]
        if len(runs) == 1:
            axes.plot(steps, returns, ".", color=colour, alpha=0.25, markersize=3, rasterized=True)
        axes.plot(steps, moving_mean(returns, window), color=colour, linewidth=1.6, alpha=1 if len(runs) == 1 else 0.8)
        for policy, points in run.evaluations.items():
            face = "white" if policy == "greedy" else colour
            axes.plot(
                *points, MARKERS[policy], color=colour, markerfacecolor=face, markersize=8 if policy == "greedy" else 5
            )
    labels = [run.label for run in runs]
    handles = [
        Line2D([], [], color=colours[label], label=label + (f" ({n} runs)" if (n := labels.count(label)) > 1 else ""))
        for label in dict.fromkeys(labels)
    ]
    for policy, marker in MARKERS.items():
        if any(len(run.evaluations[policy][0]) for run in runs):
            face = "white" if policy == "greedy" else "0.3"
            handles.append(Line2D([], [], ls="", marker=marker, color="0.3", mfc=face, label=f"{policy} evaluation"))
    axes.legend(handles=handles, frameon=False, fontsize=9)
    axes.set(xlabel="environment steps", ylabel=f"return (mean of {window} training episodes)")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _write_points(runs: list[Run], path: Path) -> None:
    text = io.StringIO()
    writer = csv_module.writer(text, lineterminator="\n")
    writer.writerow(["label", "run", "steps", "return"])
    for run in runs:
        writer.writerows(
            (run.label, run.name, int(steps), value) for steps, value in zip(*(a.tolist() for a in run.points))
        )
    with atomic_file(path) as file:
        file.write(text.getvalue().encode())
