"""Applying `augment=` to the observations that the learner reads."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from backtrail.base.errors import UsageError
from backtrail.base.observations import Leaf
from backtrail.kernels.hooks import as_indices, is_plain_data
from backtrail.nn.device import upload
from backtrail.nn.network import Obs
from backtrail.nn.pixels import Pixels
from backtrail.tracing.recording import read

Augment = Callable[[Tensor, Tensor], Tensor]
USUAL_DRAWS = 4


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """An agent's augmentations, with their `streams`. `inputs` are the built-in network's, by place in an observation.

    Once it is `drawn` for a batch, each window's random numbers serve all of its rows, in both networks.
    """

    parts: Sequence[Augment] = ()
    streams: Sequence[np.random.Generator] = ()
    leaves: Sequence[Leaf] = ()
    inputs: Mapping[int, Pixels] = dataclasses.field(default_factory=dict)
    fast_paths: bool = False
    uniform: Sequence[Tensor] = ()

    def drawn(self, windows: int, device: torch.device) -> "Augmentation":
        if not self.parts:
            return self

        def draw(_: None) -> list[np.ndarray]:
            return [_draws(part, rng, windows) for part, rng in zip(self.parts, self.streams)]

        return dataclasses.replace(self, uniform=read(None, draw, functools.partial(upload, device=device)))

    @torch.no_grad()
    def __call__(self, obs: Obs, windows: Tensor | slice = slice(None)) -> Obs:
        """The rows of `obs` must run through `windows` again and again."""
        if not self.parts:
            return obs
        return tuple(self._of_leaf(x, place, windows) for place, x in enumerate(obs))

    def _of_leaf(self, x: Tensor, place: int, windows: Tensor | slice) -> Tensor:
        leaf = self.leaves[place]
        if leaf.kind != "image":
            return x
        images = x.reshape(-1, *[1] * (len(leaf.shape) == 2), *leaf.shape)
        if (pixels := self.inputs.get(place)) is not None:  # what moves is augmented, and the background stays
            scenery = pixels.scenery_of(images)
            if self._only_shifts(images, pixels):
                return self._shifted(images, pixels, scenery, windows).reshape(x.shape)
            return pixels.frames_of(self._applied(pixels(images), windows), scenery).reshape(x.shape)
        if images.shape[-1] < min(images.shape[-3:-1]):  # channels last
            return self._applied(images.float().movedim(-1, -3), windows).movedim(-3, -1).reshape(x.shape)
        return self._applied(images.float(), windows).reshape(x.shape)

    def _only_shifts(self, images: Tensor, pixels: Pixels) -> bool:
        """Whether whole numbers can hold the result. A background that ranks have averaged has fractions."""
        part, *others = self.parts
        is_shift = not others and hasattr(type(part).__call__, "only_shifts") and pixels.centred
        are_bytes = images.dtype == torch.uint8 and is_plain_data(images)
        return self.fast_paths and is_shift and are_bytes and not pixels.backgrounds.frac().any()

    def _shifted(self, images: Tensor, pixels: Pixels, scenery: Tensor | None, windows: Tensor | slice) -> Tensor:
        from backtrail.kernels.shift import shift_foreground

        offsets = self.parts[0].offsets(self.uniform[0][windows])  # type: ignore[attr-defined]
        offsets, out = offsets.repeat(len(images) // len(offsets), 1), torch.empty(images.shape, dtype=torch.int16)
        arrays = pixels.without_blanks(images), pixels.backgrounds.short(), offsets, out
        shift_foreground(as_indices(scenery, len(images)), *(x.contiguous().numpy() for x in arrays))
        return out

    def _applied(self, pixels: Tensor, windows: Tensor | slice) -> Tensor:
        shape = pixels.shape
        for part, uniform in zip(self.parts, self.uniform, strict=True):
            pixels = part(pixels, uniform[windows].repeat(len(pixels) // len(uniform[windows]), 1))
            if getattr(pixels, "shape", None) != shape:
                raise UsageError(
                    f"The augmentation {part!r} must return a tensor of its input's shape, {tuple(shape)}."
                )
        return pixels


def _draws(part: Augment, rng: np.random.Generator, windows: int) -> np.ndarray:
    rows = 1 if getattr(part, "shares_draws", False) else windows
    return rng.random((rows, getattr(part, "draws", USUAL_DRAWS)), np.float32).repeat(windows // rows, 0)


NO_AUGMENTATION = Augmentation()
