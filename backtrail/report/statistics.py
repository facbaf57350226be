"""Summaries of scores."""

import math
from collections.abc import Callable, Sequence

import numpy as np

RESAMPLES = 2000


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    return t_interval(float(np.mean(values)), float(np.std(values, ddof=min(len(values) - 1, 1))), len(values))


def t_interval(mean: float, stdev: float, count: int) -> tuple[float, float]:
    """Student's 95% interval for a mean. One value says nothing about the spread, so its interval is unbounded."""
    half = _t_quantile(0.95, count - 1) * stdev / math.sqrt(count) if count > 1 else math.inf
    return mean - half, mean + half


def _t_quantile(confidence: float, dof: int) -> float:
    """The t with P(|T| < t) = confidence. With t = sqrt(dof)·tan θ, θ has a density proportional to cos^(dof−1)."""
    theta = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(dof)), 20_001)
    density = np.cos(theta) ** (dof - 1)
    area = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(dof) * math.tan(np.interp(confidence * area[-1], area, theta))


def moving_mean(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of each value and up to `window − 1` before it."""
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without the lowest and the highest quarter (each rounded down)."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def bootstrap_interval(
    statistic: Callable[..., np.ndarray], samples: Sequence[np.ndarray], resamples: int = RESAMPLES
) -> np.ndarray:
    """The 95% percentile interval [2, ...]. Each sample is resampled by itself along its last axis, as the runs of
    each game are in Agarwal et al. 2021. `statistic` takes the samples, and reduces their last axes.
    """
    rng = np.random.default_rng(0)
    at_once = max(4_000_000 // sum(sample.size for sample in samples), 1)  # which bounds the memory
    results = []
    for count in np.diff([*range(0, resamples, at_once), resamples]):
        drawn = [sample[..., rng.integers(sample.shape[-1], size=(count, sample.shape[-1]))] for sample in samples]
        results.append(statistic(*drawn))
    return np.percentile(np.concatenate(results, -1), [2.5, 97.5], axis=-1)
