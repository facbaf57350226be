"""Lining up the curves of several runs, so that they are compared only where they were measured."""

import numpy as np

from backtrail.report.runs import POLICIES, Run
from backtrail.report.statistics import moving_mean

EPISODE_WINDOW, STRETCHES = 20, 120
Points = tuple[np.ndarray, np.ndarray]


def window_of(run: Run, window: int | None) -> int:
    return window or (EPISODE_WINDOW if run.episodes else 1)


def smoothed(run: Run, window: int | None) -> Points:
    return run.x, moving_mean(run.y, window_of(run, window))


def range_seen(runs: list[Run]) -> tuple[float, float]:
    """The lowest and the highest score of these runs, in training or in evaluation. No band goes beyond them."""
    columns = (*POLICIES.values(), "min", "max")
    evaluated = [run.evaluations[name] for run in runs for name in columns if name in run.evaluations]
    scores = np.concatenate([run.y for run in runs] + evaluated)
    scores = scores[np.isfinite(scores)]
    return scores.min(initial=np.inf), scores.max(initial=-np.inf)


def aligned(curves: list[Points]) -> Points:
    """Some values of x, and each run's nearest point to them: [x, runs], with NaN where it does not reach.

    They are where the run with the sparsest points has one. Nothing is interpolated, since runs that swap ranks
    between two evaluations would seem to agree halfway.
    """
    edges = np.histogram_bin_edges(np.concatenate([xs for xs, _ in curves]), STRETCHES)
    curves = [_thinned(*curve, edges) for curve in curves]
    slacks = [0.1 * (np.ptp(xs) / (len(xs) - 1) if len(xs) > 1 else abs(xs[0]) / 10) for xs, _ in curves]
    slack, x = max(slacks), np.zeros(0)  # evaluations that wait for an episode's end fall a little apart
    for index in np.argsort(slacks)[::-1]:
        xs = curves[index][0]
        x = np.union1d(x, xs[(xs < x[0] - slack) | (xs > x[-1] + slack)] if len(x) else xs)
    reached = [(xs[0] - slack <= x) & (x <= xs[-1] + slack) for xs, _ in curves]
    return x, np.stack([np.where(on, ys[_nearest(xs, x)], np.nan) for on, (xs, ys) in zip(reached, curves)], -1)


def _thinned(xs: np.ndarray, ys: np.ndarray, edges: np.ndarray) -> Points:
    """The last point up to each edge. Parallel environments end their episodes in bursts."""
    order = np.argsort(xs, kind="stable")
    kept = order[np.setdiff1d(np.searchsorted(xs[order], edges[1:], "right"), 0) - 1]
    return xs[kept], ys[kept]


def _nearest(xs: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.searchsorted((xs[1:] + xs[:-1]) / 2, wanted, "right")
