"""A figure and a table of one agent's evaluations: along a sweep, or along its snapshots."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
from matplotlib.figure import Figure

from backtrail.base.outputs import require_free
from backtrail.report.style import COLOURS, Sheet, require_format, save
from backtrail.report.summary import WITHIN_SEEN
from backtrail.report.text import for_spreadsheets, write_csv

Output = str | os.PathLike | None


class Scored(Protocol):
    """An `Evaluation`."""

    @property
    def returns(self) -> list[float]: ...
    @property
    def cut(self) -> int: ...
    @property
    def mean(self) -> float: ...
    @property
    def interval(self) -> tuple[float, float]: ...


def require_outputs(out: Output, csv: Output) -> None:
    require_format(out)
    require_free(Path(path) for path in (out, csv) if path is not None)


def write_sweep(results: Mapping[float, Scored], over: str, title: str, out: Output, csv: Output) -> None:
    if out is not None:
        figure = _draw(dict(enumerate(results.values())), "mean", over, title, "The values are spaced evenly.")
        ends = {0: "greedy", 1 if over == "epsilon" else math.inf: "random"}
        ticks = [f"{value:g}\n{ends.get(value, '')}".replace("inf", "∞") for value in results]
        figure.axes[0].set_xticks(range(len(results)), ticks)
        save(figure, out)
    if csv is not None:
        rows = ([value, *_numbers(result)] for value, result in results.items())
        write_csv(Path(csv), [[over, "mean", "low", "high", "episodes", "cut"], *rows])


def write_snapshots(
    results: Mapping[int, Scored], label: str, run: str, env: str, policy: str, out: Output, csv: Output
) -> None:
    """The table is one that `plot` reads, so several runs' tables make one curve with a band."""
    if out is not None:
        save(_draw(results, f"mean of the {policy} policy", "steps", label, ""), out)
    if csv is not None:
        label, run, env = map(for_spreadsheets, (label, run, env))
        header = ["label", "run", "steps", "mean", "low", "high", "episodes", "cut", "environment"]
        write_csv(Path(csv), [header, *([label, run, at, *_numbers(result), env] for at, result in results.items())])


def _numbers(result: Scored) -> list[object]:
    ends = [x if np.isfinite(x) else "" for x in result.interval]
    return [result.mean, *ends, len(result.returns), result.cut]


def _draw(results: Mapping[int, Scored], name: str, x: str, title: str, note: str) -> Figure:
    figure = Sheet()
    axes, means = figure.axes[0], [result.mean for result in results.values()]
    entries = {name: axes.plot(list(results), means, "o-", color=COLOURS[0], markersize=4)[0]}
    low, high = np.array([result.interval for result in results.values()]).T
    seen = np.concatenate([result.returns for result in results.values()])
    ends = np.clip([low, high], seen.min(), seen.max())
    axes.fill_between(list(results), ends[0], ends[1], np.isfinite(low), color=COLOURS[0], alpha=0.16, linewidth=0)
    if cut := [(at, result.mean) for at, result in results.items() if result.cut]:
        (entries["some episodes cut at the step cap"],) = axes.plot(*zip(*cut), "x", color=COLOURS[1], markersize=9)
    figure.finish(axes, title, x, "return")
    figure.add_legend(axes, entries)
    episodes = len(next(iter(results.values())).returns)
    figure.add_caption(
        f"Each point is {episodes} episodes from the same seeds, with a 95% t interval. {WITHIN_SEEN} {note}"
    )
    return figure
