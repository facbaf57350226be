"""Drawing the markers of evaluations so that close ones stand side by side."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy

from backtrail.report.style import Sheet

_PANEL_SHARE = 0.55  # of its cell of the figure, at least. The layout is not known until the figure is drawn.


class Markers(NamedTuple):
    """One arm's evaluations by one policy. They stand `aside` points to the right, so that bars do not coincide."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray
    aside: float
    look: dict[str, Any]


def draw_apart(figure: Sheet, axes: Axes, series: list[Markers]) -> None:
    """The panel's limits must be final. A marker that would hide another moves to the nearest free place beside it."""
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    size = 72 * _PANEL_SHARE * figure.get_size_inches() / (figure.columns, figure.rows)
    taken = np.zeros((0, 3))  # x, y and radius, in points
    for one in series:
        shares = axes.transLimits.transform(np.stack([one.x, one.y], 1))
        radius = 0.55 * one.look["ms"] + 0.5  # a square's corners and the edge reach beyond the marker's size
        places = shares * size + (one.aside, 0)
        reach = min(2 * radius * len(series), size[0] / len(places) / 2)  # dense evaluations have no room to give
        moves = np.array([_nearest_free(place, radius, taken, reach) for place in places])
        taken = np.concatenate([taken, np.stack([places[:, 0] + moves, places[:, 1], np.full(len(moves), radius)], 1)])
        is_inside = (np.abs(shares - 0.5) <= 0.5 + 1e-9).all(1)
        for move in np.unique(moves[is_inside]):
            some = is_inside & (moves == move)
            moved: dict[str, Any] = dict(
                transform=offset_copy(axes.transData, figure, one.aside + move, units="points")
            )
            axes.plot(one.x[some], one.y[some], linestyle="", zorder=3, clip_on=False, **moved, **one.look)
            axes.vlines(one.x[some], one.low[some], one.high[some], one.look["color"], lw=0.7, alpha=0.6, **moved)


def _nearest_free(place: np.ndarray, radius: float, taken: np.ndarray, reach: float) -> float:
    """How many points to move sideways. 0 if there is no room within `reach`."""
    moves = np.array(sorted(np.arange(-int(reach), int(reach) + 1), key=abs))
    distances = np.hypot(place[0] + moves[:, None] - taken[:, 0], place[1] - taken[:, 1])
    return float(moves[(distances >= radius + taken[:, 2]).all(1).argmax()])
