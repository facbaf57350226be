"""A convolution as taps: each links an input cell to the output cell at one offset, by one block of the weights."""

import functools
from typing import NamedTuple

import numpy as np

WIDTH = 16  # output channels that are computed at once
WORD = 64  # bits in each number of a mask


class Layer(NamedTuple):
    channels: int  # of its output
    kernel: int
    stride: int
    rectified: bool


class Taps(NamedTuple):
    """The geometry of one convolution. A cell is a position's channels, or for pixels a square of stride × stride."""

    layer: Layer
    cell_size: int
    out_height: int
    out_width: int
    links: np.ndarray  # [input positions, most links, 2]: a tap and the output position that it leads to, or -1s
    places: np.ndarray  # for each of a filter's k × k × C weights, its tap × cell_size + the cell's value that it reads
    in_masks: np.ndarray  # [taps, words]: a bit for each of the input cell's values that the tap reads
    out_masks: np.ndarray  # the same for the output's channels, which is all of them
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
    tap_of, column = y // block * span + x // block, (channel * block + y % block) * block + x % block
    reads = np.zeros((span * span, channels * block**2), bool)
    reads[tap_of, column] = True
    return Taps(
        layer=layer,
        cell_size=reads.shape[1],
        out_height=out_height,
        out_width=out_width,
        links=links,
        places=tap_of * reads.shape[1] + column,
        in_masks=_as_bits(reads),
        out_masks=_as_bits(np.ones((len(reads), out_channels), bool)),
        work=reads.sum(1) * out_channels,
    )


def _as_bits(flags: np.ndarray) -> np.ndarray:
    whole_words = np.pad(flags, ((0, 0), (0, -flags.shape[1] % WORD)))
    return np.packbits(whole_words, 1, bitorder="little").view("<i8")
