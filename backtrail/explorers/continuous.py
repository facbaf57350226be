"""Explorers that add noise to continuous actions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.base.checks import require_number
from backtrail.explorers.base import Explorer


@dataclass
class AdditiveGaussian(Explorer):
    """Adds Gaussian noise with standard deviation `scale`, then clips to `low` and `high` if they are given."""

    scale: Any
    low: Any = None
    high: Any = None
    continuous = True

    def __post_init__(self) -> None:
        if np.ndim(self.scale) == 0:
            require_number(self, "scale")

    def select_actions(
        self, t: int, values: np.ndarray, rng: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        noisy = values + rng.normal(scale=self.scale, size=values.shape)
        return np.clip(noisy, self.low, self.high).astype(values.dtype)


@dataclass
class AdditiveOU(Explorer):
    """Adds Ornstein-Uhlenbeck noise, `x ← x + theta·(mu − x) + sigma·N(0, 1)`: one process for each episode.

    An episode starts at `mu` with `start_with_mu`, and otherwise from the stationary distribution.
    """

    mu: float = 0.0
    theta: float = 0.15
    sigma: float = 0.3
    start_with_mu: bool = False
    continuous = True
    state_fields = ("noise",)

    def __post_init__(self) -> None:
        require_number(self, "theta", 0, 1, above=True)
        require_number(self, "sigma")
        self.noise: np.ndarray = np.empty(0)  # NaN where an episode is about to start

    def select_actions(
        self, t: int, values: np.ndarray, rng: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        if self.noise.shape != values.shape:
            self.noise = np.full(values.shape, np.nan)
        shock = self.sigma * rng.standard_normal(values.shape)
        spread = 0 if self.start_with_mu else 1 / math.sqrt(self.theta * (2 - self.theta))
        following = self.noise + self.theta * (self.mu - self.noise) + shock
        self.noise = np.where(np.isnan(self.noise), self.mu + spread * shock, following)
        return (values + self.noise).astype(values.dtype)

    def reset(self, ended: np.ndarray) -> None:
        if len(self.noise) == len(ended):
            self.noise[ended] = np.nan
