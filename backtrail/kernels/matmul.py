"""A matrix product for numba's loops. On small layers, calling a BLAS from Python takes longer than the arithmetic."""

from typing import Any

import numpy as np
import torch

from backtrail.kernels.jit import vectorised
from backtrail.kernels.taps import WIDTH
from backtrail.kernels.vectors import add_multiple, load, store

# A tile of the product is ROWS × PANEL numbers, which fill twelve vector registers.
SPAN = (0, 0) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (0,)
ROWS, PANEL = 6, WIDTH * len(SPAN)
DEPTH = 256  # rows of a panel, few enough for it to stay in the first cache
_TILE, _RESULT = DEPTH * PANEL, (DEPTH + ROWS) * PANEL  # places in the scratch memory, after the panel
SCRATCH = _RESULT + ROWS * PANEL


@vectorised
def matmul(out: Any, a: Any, b: Any, bias: Any, scratch: Any, sizes: Any) -> None:
    """out [m, n] = a [m, k] @ b [k, n] + bias, for pointers. `sizes` has m, n, k, and then each one's two strides."""
    m, n, k = sizes[0], sizes[1], sizes[2]
    for column in range(0, n, PANEL):
        width = min(PANEL, n - column)
        for first in range(0, k, DEPTH):
            depth = min(DEPTH, k - first)
            _pack(scratch, 0, b, first * sizes[7] + column * sizes[8], depth, width, sizes[7], sizes[8])
            start, down, across = (out, sizes[3], sizes[4]) if first else (bias, sizes[9], sizes[10])
            for row in range(0, m, ROWS):
                height = min(ROWS, m - row)
                if down or not row:
                    _pack(scratch, _TILE, start, row * down + column * across, height, width, down, across)
                at = row * sizes[5] + first * sizes[6]
                sums = _tile(a, at, sizes[5], sizes[6], height, depth, scratch)
                at = row * sizes[3] + column * sizes[4]
                if width == PANEL and sizes[4] == 1:
                    _put(out, at, sizes[3], height, sums)
                    continue
                _put(scratch, _RESULT, PANEL, ROWS, sums)
                for j in range(width):
                    for i in range(height):
                        out[at + i * sizes[3] + j * sizes[4]] = scratch[_RESULT + i * PANEL + j]


@vectorised
def _pack(scratch: Any, to: int, x: Any, at: int, height: int, width: int, down: int, across: int) -> None:
    """Copy a block of `x` into rows of PANEL floats."""
    if width == PANEL and across == 1:
        for i in range(height):
            store(scratch, to + i * PANEL, load(x, at + i * down, SPAN))
    elif width == PANEL:
        for i in range(height):
            for j in range(PANEL):
                scratch[to + i * PANEL + j] = x[at + i * down + j * across]
    else:
        for i in range(height * PANEL):
            scratch[to + i] = np.float32(0)
        for j in range(width):
            for i in range(height):
                scratch[to + i * PANEL + j] = x[at + i * down + j * across]


@vectorised
def _tile(a: Any, at: int, down: int, across: int, height: int, depth: int, scratch: Any) -> Any:
    """Rows past `height` repeat the last, so that nothing outside `a` is read."""
    last = height - 1
    to1, to2, to3 = min(1, last) * down, min(2, last) * down, min(3, last) * down
    to4, to5 = min(4, last) * down, last * down
    sum0, sum1 = load(scratch, _TILE, SPAN), load(scratch, _TILE + PANEL, SPAN)
    sum2, sum3 = load(scratch, _TILE + 2 * PANEL, SPAN), load(scratch, _TILE + 3 * PANEL, SPAN)
    sum4, sum5 = load(scratch, _TILE + 4 * PANEL, SPAN), load(scratch, _TILE + 5 * PANEL, SPAN)
    for i in range(depth):
        row, here = load(scratch, i * PANEL, SPAN), at + i * across
        sum0, sum1 = add_multiple(sum0, a[here], row), add_multiple(sum1, a[here + to1], row)
        sum2, sum3 = add_multiple(sum2, a[here + to2], row), add_multiple(sum3, a[here + to3], row)
        sum4, sum5 = add_multiple(sum4, a[here + to4], row), add_multiple(sum5, a[here + to5], row)
    return sum0, sum1, sum2, sum3, sum4, sum5


@vectorised
def _put(out: Any, at: int, down: int, height: int, sums: Any) -> None:
    for i in range(ROWS):
        if i < height:
            store(out, at + i * down, sums[i])
