"""A convolution as taps: each links an input cell to the output cell at one offset, by one block of the weights."""

import functools
from typing import NamedTuple

import numpy as np

WIDTH = 16  # output channels that are computed at once


class Layer(NamedTuple):
    channels: int  # of its output
    kernel: int
    stride: int
    rectified: bool


class Matrix(NamedTuple):
    """How the weights are laid out for a product: one row for each value of an input cell that a tap reads."""

    starts: np.ndarray  # where each row begins
    columns: np.ndarray  # which of the input cell's values it multiplies
    bounds: np.ndarray  # [taps + 1]: the rows of each tap


class Taps(NamedTuple):
    """The geometry of one convolution. A cell is a position's channels, or for pixels a square of stride × stride."""

    layer: Layer
    cell_size: int
    out_height: int
    out_width: int
    links: np.ndarray  # [input positions, most links, 2]: a tap and the output position that it leads to, or -1s
    order: np.ndarray  # which of a filter's k × k × C weights each row of `forward` holds
    forward: Matrix
    backward: Matrix  # each tap transposed, which leads from the output's gradient to the input's
    work: np.ndarray  # [taps]: the multiplications for one pair of cells


class Stack(NamedTuple):
    """The geometry of several convolutions, from frames of one shape."""

    corners: np.ndarray  # where in a flat frame each cell begins
    offsets: np.ndarray  # how far from there each of its values is
    convolutions: list[Taps]
    plain_work: int  # the multiplications for one frame


@functools.cache
def stack_of(channels: int, height: int, width: int, layers: tuple[Layer, ...], channels_last: bool) -> Stack:
    block = layers[0].stride
    corners = (np.arange(0, height, block)[:, None] * width + np.arange(0, width, block)).ravel()
    channel, y, x = np.indices((channels, block, block)).reshape(3, -1)
    offsets = (channel * height + y) * width + x
    if channels_last:
        corners, offsets = corners * channels, (y * width + x) * channels + channel
    convolutions = []
    for layer in layers:
        convolutions.append(taps := _taps_of(channels, height, width, layer, block))
        channels, height, width, block = layer.channels, taps.out_height, taps.out_width, 1
    work = sum(int(taps.work.sum()) * taps.out_height * taps.out_width for taps in convolutions)
    return Stack(corners.astype(np.uint64), offsets.astype(np.uint64), convolutions, work)


def _taps_of(channels: int, height: int, width: int, layer: Layer, block: int) -> Taps:
    """`block` is the side of an input cell, and divides the stride."""
    out_channels, kernel, stride, _ = layer
    out_height, out_width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
    span, step, across, down = -(-kernel // block), stride // block, -(-width // block), -(-height // block)

    links, used = np.full((down * across, (-(-span // step)) ** 2, 2), -1), np.zeros(down * across, int)
    out_y, out_x = np.indices((out_height, out_width)).reshape(2, -1)
    for tap in range(span * span):
        source = (out_y * step + tap // span) * across + out_x * step + tap % span
        links[source, used[source], 0], links[source, used[source], 1] = tap, np.arange(len(source))
        used[source] += 1

    y, x, channel = np.indices((kernel, kernel, channels)).reshape(3, -1)
    tap_of = y // block * span + x // block
    order, rows = np.argsort(tap_of, kind="stable"), np.arange(span * span * out_channels)
    bounds = np.searchsorted(tap_of[order], np.arange(span * span + 1))
    columns = (channel * block + y % block) * block + x % block
    forward = Matrix(np.arange(len(order)) * out_channels, columns[order], bounds)
    backward = Matrix(rows * channels, rows % out_channels, np.arange(span * span + 1) * out_channels)
    work = np.diff(bounds) * out_channels
    return Taps(
        layer, channels * block**2, out_height, out_width, links, order.astype(np.uint64), forward, backward, work
    )
