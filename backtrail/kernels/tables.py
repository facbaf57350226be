"""A stack of convolutions on tables of cells, forwards and backwards. `sparse_convolution` has the idea."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from backtrail.kernels import cells
from backtrail.kernels.jit import jit
from backtrail.kernels.products import Sparse, as_sparse, through_taps
from backtrail.kernels.sceneries import sceneries_of
from backtrail.kernels.taps import WORD, Layer, Taps, stack_of


class Pairs(NamedTuple):
    """The rows that one convolution links. `cells.link` describes the arrays."""

    rows: np.ndarray
    images: np.ndarray
    positions: np.ndarray
    in_rows: np.ndarray
    out_rows: np.ndarray
    bounds: np.ndarray


class Pass:
    """One thread's part of a batch, on its way through the layers. Making it finds what differs from the backgrounds.

    Frames [B, C, H, W] are contiguous or channels-last, and `which` says which centre each has.
    Filters are contiguous [out channels, k × k × C].
    """

    def __init__(self, frames: np.ndarray, which: np.ndarray, layers: tuple[Layer, ...], most_work: float) -> None:
        """It `pays` if it needs no more than `most_work` times the multiplications of plain convolutions."""
        count, channels, height, width = frames.shape
        channels_last = not frames.flags.c_contiguous
        self.frames = (frames.transpose(0, 2, 3, 1) if channels_last else frames).reshape(count, -1)
        self.stack, depth = stack_of(channels, height, width, layers, channels_last), channels if channels_last else 1
        self.which, (self.backgrounds, self.centres, scenery) = which, sceneries_of(self.frames, which)
        self.scenery = np.concatenate([np.arange(len(self.backgrounds)), scenery])
        corners, block = self.stack.corners, layers[0].stride
        owners = np.empty((2, len(self.scenery) * len(corners)), np.uint32)
        marks = np.zeros((3, (height + block) * width * depth), np.uint8)
        found = cells.find_changes(
            self.frames, self.backgrounds, self.scenery, corners, width * depth, depth, block, marks, *owners
        )
        self.images, self.positions = owners[0, :found], owners[1, :found]
        self.pairs: list[Pairs] = []
        self.tape: list[tuple[Sparse, np.ndarray]] = []  # each layer's input, and its output before the ReLU
        self.pays = self._link_all(most_work)

    def _link_all(self, most: float) -> bool:
        count, images, positions = len(self.frames), self.images, self.positions
        if len(images) > most * count * len(self.stack.corners):  # the share only grows from layer to layer
            return False
        work = 0
        for taps in self.stack.convolutions:
            self.pairs.append(pairs := _link(images, positions, self.scenery, taps))
            images, positions = pairs.images, pairs.positions
            work += int((pairs.bounds[-1] - pairs.bounds[0]).dot(taps.work))
        return work <= most * count * self.stack.plain_work

    def forward(
        self, filters: Sequence[np.ndarray], biases: Sequence[np.ndarray], centre: np.ndarray, gain: float
    ) -> np.ndarray:
        """[B, H, W, C], from `(frames - centre[which]) * gain`. Each centre is flat."""
        stack, scale, count = self.stack, np.float32(gain), len(self.backgrounds)
        table = _table(len(self.images), len(stack.offsets))
        cells.read_changes(
            self.frames,
            self.backgrounds,
            self.scenery,
            centre[self.centres],
            scale,
            stack.corners,
            stack.offsets,
            self.images,
            self.positions,
            table,
        )
        for taps, pairs, weights, bias in zip(stack.convolutions, self.pairs, filters, biases):
            shared, channels = count * pairs.rows.shape[1], len(bias)
            sums, matrix = _zeros(len(pairs.images), channels), _table(len(taps.work), taps.cell_size, channels)
            sums[:shared] = bias
            matrix.reshape(-1, channels)[taps.places] = weights.T
            inputs = as_sparse(table, pairs.in_rows)
            through_taps(inputs, (sums, pairs.out_rows), pairs.bounds, matrix, taps.in_masks, False)
            self.tape.append((inputs, sums))
            table = sums
            if taps.layer.rectified:
                table = _table(len(sums), channels)
                cells.rectify(sums, pairs.positions, shared, table)
        out = np.empty((len(self.frames), shared // count, channels), np.float32)
        cells.spread(table, pairs.rows[count:], self.scenery[count:], out)
        return out.reshape(-1, taps.out_height, taps.out_width, channels)

    def backward(self, filters: Sequence[np.ndarray], out_grad: np.ndarray) -> list[np.ndarray]:
        """The gradient of each layer's filters and bias in turn, given that of the output [B, H, W, C]."""
        grad, first = _zeros(*self.tape[-1][1].shape), len(self.backgrounds)
        out_grad = out_grad.reshape(len(out_grad), -1, grad.shape[1])
        cells.spread_backward(out_grad, self.pairs[-1].rows[first:], self.scenery[first:], grad)
        found: list[np.ndarray] = []
        for depth in reversed(range(len(filters))):
            taps, pairs, (inputs, sums) = self.stack.convolutions[depth], self.pairs[depth], self.tape[depth]
            shared, channels = first * pairs.rows.shape[1], taps.layer.channels
            if taps.layer.rectified:
                cells.rectify_backward(sums, pairs.positions, shared, grad)
            count = len(taps.work)
            if depth:  # the gradient is the sparser, and a tap reads all of a cell
                matrix, below = _zeros(count, channels, taps.cell_size), _zeros(*inputs.table.shape)
                outs = as_sparse(grad, pairs.out_rows)
                through_taps(outs, inputs[:2], pairs.bounds, matrix, taps.out_masks, True)
                filters_grad = matrix.swapaxes(0, 1).copy().reshape(channels, -1)
                matrix[:] = filters[depth].reshape(channels, count, -1).swapaxes(0, 1)
                through_taps(outs, (below, pairs.in_rows), pairs.bounds, matrix, taps.out_masks, False)
            else:
                matrix, below = _zeros(count, taps.cell_size, channels), grad
                through_taps(inputs, (grad, pairs.out_rows), pairs.bounds, matrix, taps.in_masks, True)
                filters_grad = np.ascontiguousarray(matrix.reshape(-1, channels)[taps.places].T)
            found, grad = [filters_grad, np.add.reduce(grad[:shared]), *found], below
        return found


def _link(images: np.ndarray, positions: np.ndarray, scenery: np.ndarray, taps: Taps) -> Pairs:
    rows = np.zeros((len(scenery), taps.out_height * taps.out_width), np.uint32)
    owners = np.empty((2, rows.size + 1), np.uint32)
    linked = np.empty((2, len(taps.work) * min(len(images), rows.size)), np.uint32)
    bounds = np.empty((1 - (-len(scenery) // cells.GROUP), len(taps.work)), np.uint64)
    found = cells.link(images, positions, scenery, taps.links, rows, owners, linked, bounds)
    return Pairs(rows, owners[0, :found], owners[1, :found], linked[0], linked[1], bounds)


@jit
def _aligned(size: int) -> np.ndarray:
    """numba aligns an array to a vector register, where NumPy does not."""
    return np.empty(size, np.float32)


def _table(*shape: int) -> np.ndarray:
    """Empty, with room after it for `as_sparse` to look at."""
    return _aligned(math.prod(shape) + WORD)[:-WORD].reshape(shape)


def _zeros(*shape: int) -> np.ndarray:
    table = _table(*shape)
    table.view(np.uint8).fill(0)
    return table
