"""Summaries of scores."""

import math
from collections.abc import Sequence

import numpy as np


def mean_interval(values: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """Student's t interval for the mean. One value says nothing about the spread, so its interval is unbounded."""
    if len(values) < 2:
        return -math.inf, math.inf
    mean, error = float(np.mean(values)), float(np.std(values, ddof=1)) / math.sqrt(len(values))
    half = _t_quantile(confidence, len(values) - 1) * error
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
