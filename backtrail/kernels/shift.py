"""Shifting what moves in a frame, without turning the frame into floats."""

import numpy as np

from backtrail.kernels.jit import jit


@jit
def shift_foreground(
    scenery: np.ndarray, frames: np.ndarray, backgrounds: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    """out[n, c, y, x] = background[c, y, x] + (frames - background)[n, c, y + down, x + right], repeating the edge.

    `scenery` says which background each frame has, and `offsets` [N, 2] are its down and right.
    All arrays are contiguous.
    """
    count, channels, height, width = frames.shape
    area = height * width
    planes, usual, moved = frames.reshape(-1, area), backgrounds.reshape(-1, area), out.reshape(-1, area)
    edges = np.empty((2, area), np.uint32)  # the pixels whose source is beyond the edge, and what stands in for it
    found = 0
    for n in range(count):
        down, right = offsets[n, 0], offsets[n, 1]
        if n == 0 or down != offsets[n - 1, 0] or right != offsets[n - 1, 1]:
            found = _find_edges(height, width, down, right, edges)
        step = down * width + right
        start, source, length = np.uint64(max(-step, 0)), np.uint64(max(step, 0)), max(area - abs(step), 0)
        for c in range(channels):
            plane, still, target = planes[n * channels + c], usual[scenery[n] * channels + c], moved[n * channels + c]
            for i in range(np.uint64(length)):  # one long run, which is right but for the edges
                target[start + i] = still[start + i] + plane[source + i] - still[source + i]
            for i in range(found):
                target[edges[0, i]] = still[edges[0, i]] + plane[edges[1, i]] - still[edges[1, i]]


@jit
def _find_edges(height: int, width: int, down: int, right: int, edges: np.ndarray) -> int:
    found = 0
    for y in range(height):
        for x in range(width):
            row, column = min(max(y + down, 0), height - 1), min(max(x + right, 0), width - 1)
            if row != y + down or column != x + right:
                edges[0, found], edges[1, found] = y * width + x, row * width + column
                found += 1
    return found
