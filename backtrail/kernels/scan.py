"""The loops of `ops.scan`. Its arrays [T, B, C, N] are contiguous float32 here."""

from typing import Any

import numpy as np

from backtrail.kernels.jit import vectorised
from backtrail.kernels.vectors import pointer

F = np.float32


@vectorised
def forward(at: Any, sizes: Any) -> None:
    """`at` has the addresses of h, a, b, start and first [T, B]. `sizes` has T, B, C and N."""
    size, n = sizes[2] * sizes[3], sizes[3]
    for row in range(sizes[0] * sizes[1]):
        offset = 4 * row * size
        h, a, b = pointer(at[0] + offset, F), pointer(at[1] + offset, F), pointer(at[2] + offset, F)
        is_first = row < sizes[1] or pointer(at[4], F)[row] != 0
        last = pointer(at[3] + offset if is_first else at[0] + offset - 4 * sizes[1] * size, F)
        if sizes[2] == 1:
            for i in range(n):
                h[i] = a[i] * last[i] + b[i]
        else:
            for i in range(n):
                h[i] = a[i] * last[i] - a[n + i] * last[n + i] + b[i]
            for i in range(n):
                h[n + i] = a[i] * last[n + i] + a[n + i] * last[i] + b[n + i]


@vectorised
def backward(at: Any, sizes: Any) -> None:
    """`at` has the addresses of a's gradient, b's, h's, and then of h, a, start and first."""
    size, n, rows, first = sizes[2] * sizes[3], sizes[3], sizes[0] * sizes[1], pointer(at[6], F)
    stride = 4 * sizes[1] * size
    for row in range(rows - 1, -1, -1):
        offset = 4 * row * size
        to_a, to_b, to_h = pointer(at[0] + offset, F), pointer(at[1] + offset, F), pointer(at[2] + offset, F)
        a, later = pointer(at[4] + offset + stride, F), pointer(at[1] + offset + stride, F)  # of the next step
        if row + sizes[1] >= rows or first[row + sizes[1]] != 0:
            for i in range(size):
                to_b[i] = to_h[i]
        elif sizes[2] == 1:
            for i in range(n):
                to_b[i] = to_h[i] + a[i] * later[i]
        else:
            for i in range(n):
                to_b[i] = to_h[i] + a[i] * later[i] + a[n + i] * later[n + i]
            for i in range(n):
                to_b[n + i] = to_h[n + i] + a[i] * later[n + i] - a[n + i] * later[i]
        last = pointer(at[5] + offset if row < sizes[1] or first[row] != 0 else at[3] + offset - stride, F)
        if sizes[2] == 1:
            for i in range(n):
                to_a[i] = to_b[i] * last[i]
        else:
            for i in range(n):
                to_a[i] = to_b[i] * last[i] + to_b[n + i] * last[n + i]
            for i in range(n):
                to_a[n + i] = to_b[n + i] * last[i] - to_b[i] * last[n + i]
