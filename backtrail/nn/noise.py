"""Layers that draw random numbers, and the switch that they share."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.nn.device import upload
from backtrail.tracing.reach import unwatched
from backtrail.tracing.recording import read

Draw = Callable[[Any], np.ndarray]  # from a stream


class Noise:
    """One network's source of randomness. It is off unless the actor or the learner lends it a stream."""

    def __init__(self) -> None:
        self.rng: np.random.Generator | None = None
        self.learning = False
        self.is_on = False

    @contextlib.contextmanager
    @unwatched
    def drawn_from(self, rng: np.random.Generator | None, learning: bool = False) -> Iterator[None]:
        before = self.rng, self.is_on, self.learning
        self.rng, self.is_on, self.learning = rng, rng is not None, learning
        try:
            yield
        finally:
            self.rng, self.is_on, self.learning = before

    def drawn(self, draw: Draw, device: torch.device) -> Tensor:
        return read(None, lambda _: draw(self.rng), functools.partial(upload, device=device))

    def fractions(self, like: Tensor, count: int) -> Tensor:
        """[..., count] quantile fractions τ for inputs [..., E], one in each equal part of [0, 1].

        They are uniform in their parts while learning, and otherwise the middles.
        """
        shape = (*like.shape[:-1], count)
        within = (
            self.drawn(lambda rng: rng.random(shape, np.float32), like.device) if self.is_on and self.learning else 0.5
        )
        return ((torch.arange(count, device=like.device) + within) / count).expand(shape)


class NoisyLinear(nn.Linear):
    """A linear layer with factorised Gaussian noise on its weights (Fortunato et al. 2018), drawn at each call."""

    def __init__(self, plain: nn.Linear, sigma: float, noise: Noise) -> None:
        """It takes over the weights of `plain` as its means."""
        super().__init__(plain.in_features, plain.out_features)
        self.weight, self.bias, self.noise = plain.weight, plain.bias, noise
        self.sigma = sigma / math.sqrt(self.in_features)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, self.sigma))
        self.bias_sigma = nn.Parameter(torch.full((self.out_features,), self.sigma))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, parameter in self.named_parameters():
            if name.endswith("sigma"):
                nn.init.constant_(parameter, self.sigma)

    def forward(self, x: Tensor) -> Tensor:
        mean = super().forward(x)
        if not self.noise.is_on:
            return mean
        noise_in, noise_out = self.noise.drawn(self._draw, x.device).split(self.weight.shape[::-1])
        # Two products with the batch cost less than forming the noisy matrix and its gradient.
        return mean + nn.functional.linear(x * noise_in, self.weight_sigma, self.bias_sigma) * noise_out

    def _draw(self, rng: np.random.Generator) -> np.ndarray:
        draws = rng.standard_normal(self.in_features + self.out_features, np.float32)
        return np.copysign(np.sqrt(np.abs(draws)), draws)
