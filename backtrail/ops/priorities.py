"""Replay priorities."""

import numpy as np


def mixed_priority(error: np.ndarray, valid: np.ndarray, eta: float) -> np.ndarray:
    """R2D2's `eta·max|error| + (1 − eta)·mean|error|` over the `valid` steps of each window. [T, B] to [B]."""
    size = np.where(valid, np.abs(error), 0)
    if len(size) == 1:
        return size[0]
    return eta * size.max(0) + (1 - eta) * size.sum(0) / np.maximum(valid.sum(0), 1)


def importance_weights(priority: np.ndarray, beta: float, by_mean: bool = False) -> np.ndarray:
    """`(N·P(i))^−beta` with `P ∝ priority`, scaled so that the largest weight, or `by_mean` their mean, is 1."""
    weights = (priority.min() / priority) ** beta
    return (weights / weights.mean() if by_mean else weights).astype(np.float32)
