"""Frames in colour: a stack of grey ones, which shows the motion, and the newest one's two planes of chroma."""

from typing import Any

import gymnasium
import numpy as np

from backtrail.base.errors import UsageError
from backtrail.base.spaces import ColourStack


def luma_and_chroma(rgb: np.ndarray) -> np.ndarray:
    """Bytes [..., 3, H, W] as grey, and as how far blue and red are above it. Whole numbers round alike on any CPU."""
    planes = rgb.astype(np.uint16, order="C")
    red, green, blue = np.moveaxis(planes, -3, 0)
    luma = (77 * red + 150 * green + 29 * blue + 128) >> 8
    chroma = [(128 + (3 * (x - luma).view(np.int16) >> 2)).clip(0, 255) for x in (blue, red)]
    return np.stack([luma, *chroma], -3, dtype=np.uint8, casting="unsafe")


def in_colour_stacks(env: gymnasium.Env) -> gymnasium.Env:
    """`env` gives stacks [frames, 3, H, W] of luma and chroma."""
    space: Any = env.observation_space
    if space.dtype != np.uint8 or len(space.shape) != 4 or space.shape[1] != 3:
        raise UsageError("With colour, a wrapper must keep a frame as three planes of bytes. Leave colour out.")
    stack = ColourStack(space.shape[0], *space.shape[2:])
    return gymnasium.wrappers.TransformObservation(env, lambda x: np.concatenate([x[:, 0], x[-1, 1:]]), stack)
