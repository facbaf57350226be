"""A figure of what a recurrent agent's decisions depend on."""

import os

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from backtrail.report.style import COLOURS, Sheet, save


def draw_dependence(times: np.ndarray, dependence: np.ndarray, out: str | os.PathLike | None) -> Figure:
    """`dependence` [D, T] is that of the decisions at these `times` on each step."""
    relative, steps = dependence / dependence.max(1, keepdims=True).clip(min=1e-30), np.arange(dependence.shape[1])
    figure = Sheet(panels=2)
    every, last = figure.axes
    shown = np.ma.masked_where(steps > times[:, None], relative)
    mesh = every.pcolormesh(steps, times, shown, cmap="Blues", norm=PowerNorm(0.5, 0, 1), rasterized=True)
    every.set_xlim(-0.5 - 0.02 * len(steps), len(steps) - 0.5)  # so that the axis does not hide the first step
    figure.finish(every, "Every decision", "Step of the observation", "Step of the decision")
    every.grid(False)
    last.vlines(steps, 0, relative[-1], color=COLOURS[0], linewidth=2)
    last.set_ylim(0, 1.05)
    figure.finish(last, f"The last decision, at step {times[-1]}", "Step of the observation", "Dependence")
    figure.colorbar(mesh, ax=every)
    figure.add_caption("How much a decision changes with each earlier observation, as a share of its largest change.")
    if out is not None:
        save(figure, out)
    return figure
