"""Applying `augment=` to the pixels that the learner's passes read."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from backtrail.base.observations import Leaf
from backtrail.nn.device import upload
from backtrail.nn.network import Network, Obs
from backtrail.nn.torsos import Pixels

Augment = Callable[[Tensor, Tensor], Tensor]
USUAL_DRAWS = 4


class Augmentation:
    """One update's augmentations. Each window's random numbers serve all of its rows, in both networks."""

    def __init__(
        self,
        parts: Sequence[tuple[Augment, np.random.Generator]],
        leaves: Sequence[Leaf],
        count: int,
        device: torch.device,
    ) -> None:
        self.leaves = leaves
        self.parts = [
            (part, upload(rng.random((count, getattr(part, "draws", USUAL_DRAWS)), np.float32), device))
            for part, rng in parts
        ]

    @contextlib.contextmanager
    def applied(self, network: Network, obs: Obs, windows: Tensor | slice = slice(None)) -> Iterator[Obs]:
        """Yields the observations to pass to `network`. Their rows must run through `windows` again and again."""
        inputs = [module for module in network.modules() if isinstance(module, Pixels)] if self.parts else []
        if self.parts and not inputs:  # the user's own network subtracts no background
            obs = tuple(self._as_given(x, leaf, windows) for x, leaf in zip(obs, self.leaves))
        hooks = [module.register_forward_hook(lambda _, __, x: self._augmented(x, windows)) for module in inputs]
        try:
            yield obs
        finally:
            for hook in hooks:
                hook.remove()

    def _augmented(self, pixels: Tensor, windows: Tensor | slice) -> Tensor:
        for part, uniform in self.parts:
            pixels = part(pixels, uniform[windows].repeat(len(pixels) // len(uniform[windows]), 1))
        return pixels

    def _as_given(self, x: Tensor, leaf: Leaf, windows: Tensor | slice) -> Tensor:
        if leaf.kind != "image":
            return x
        pixels = x.float().reshape(-1, *[1] * (len(leaf.shape) == 2), *leaf.shape)
        if pixels.shape[-1] < min(pixels.shape[-3:-1]):  # channels last
            return self._augmented(pixels.movedim(-1, -3), windows).movedim(-3, -1).reshape(x.shape)
        return self._augmented(pixels, windows).reshape(x.shape)


NO_AUGMENTATION = Augmentation([], [], 0, torch.device("cpu"))
