"""Frames of whole numbers to a convolution's input, in one pass over memory where PyTorch takes five."""

import numpy as np
import torch
from torch import Tensor

from backtrail.kernels.hooks import as_indices
from backtrail.kernels.jit import jit


def interleaved(
    frames: Tensor, centre: Tensor, gain: float, dtype: torch.dtype, scenery: Tensor | None = None
) -> Tensor:
    """`(frames - centre[scenery]) * gain`, channels-last, in fp32 or bf16. `centre` is fp32, and None is its first."""
    count, channels, height, width = frames.shape
    out = torch.empty((count, height, width, channels), dtype=dtype)
    bits = out.view(torch.uint16 if dtype == torch.bfloat16 else torch.uint32).flatten(1).numpy()
    planes = frames.contiguous().flatten(2).numpy()
    centres = centre.contiguous().flatten(2).numpy()
    _interleave(planes, centres, as_indices(scenery, count), np.float32(gain), (0,) * channels, bits)
    return out.permute(0, 3, 1, 2)


@jit
def _interleave(
    planes: np.ndarray, centres: np.ndarray, scenery: np.ndarray, gain: np.float32, lanes: tuple, bits: np.ndarray
) -> None:
    """`lanes` is as long as there are channels. A tuple's length is known when compiling, so the loop is vectorised."""
    channels, area = len(lanes), planes.shape[2]
    row = np.empty((channels, area), bits.dtype)
    for n in range(len(planes)):
        for c in range(channels):
            plane, usual, target = planes[n, c], centres[scenery[n], c], row[c]
            for i in range(area):
                word = np.float32((np.float32(plane[i]) - usual[i]) * gain).view(np.uint32)
                if bits.itemsize == 2:  # bf16 is the upper half, rounded to the nearest and then to even
                    word = np.uint32(np.uint32(word + np.uint32(0x7FFF) + ((word >> 16) & 1)) >> 16)
                target[i] = word
        out = bits[n]
        for i in range(area):
            for c in range(channels):
                out[i * channels + c] = row[c, i]
