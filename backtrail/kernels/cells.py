"""The loops of `sparse_convolution` that find, link and activate the cells which differ from the background.

A table's first rows hold the cells of the K backgrounds, in order of position. Each further row holds how one cell of
one image differs from its background's. `images` says whose each row is, and `positions` which row it differs from.
The backgrounds count as the first K images, and `scenery` says which of them each image has.
"""

import numpy as np

from backtrail.kernels.jit import jit
from backtrail.kernels.taps import WIDTH
from backtrail.kernels.vectors import add_multiple, gated, load, store

GROUP = 8  # images whose rows are multiplied together, few enough for them to stay in the cache
ONE = (0,)  # the span of a vector of WIDTH floats


@jit
def find_changes(
    frames: np.ndarray,
    backgrounds: np.ndarray,
    scenery: np.ndarray,
    corners: np.ndarray,
    line: int,
    depth: int,
    block: int,
    marks: np.ndarray,
    images: np.ndarray,
    positions: np.ndarray,
) -> int:
    """List the cells of block × block pixels that need a row, and return their count.

    A frame is one or more planes, which have `depth` values to a pixel and `line` values to a line. `marks` is room
    for three planes, each with `block` more lines.
    """
    pixels, lines, squares = marks[0], marks[1], marks[2]
    area = len(pixels) - block * line
    count = np.uint64(len(backgrounds) * len(corners))
    for row in range(count):
        images[row], positions[row] = row // len(corners), row
    for image in range(len(backgrounds), len(scenery)):
        frame, background = frames[image - len(backgrounds)], backgrounds[scenery[image]]
        for i in range(area):
            pixels[i] = 0
        for first in range(0, len(background), area):
            plane, usual = frame[first:], background[first:]
            for i in range(area):
                pixels[i] |= plane[i] != usual[i]
        _any_of(pixels, block, line, lines, area)
        _any_of(lines, block, depth, squares, area)
        if depth > 1:
            _any_of(squares, depth, np.int64(1), lines, area)  # type: ignore[arg-type]  # a literal would compile anew
        found = lines if depth > 1 else squares
        for position in range(len(corners)):  # each overwrites the last, unless that counted
            images[count], positions[count] = image, scenery[image] * len(corners) + position
            count += found[corners[position]]
    return int(count)


@jit
def _any_of(marks: np.ndarray, count: int, step: int, out: np.ndarray, length: int) -> None:
    """out[i] = marks[i] | marks[i + step] | ..., over `count` of them."""
    for i in range(length):
        out[i] = marks[i]
    for k in range(1, count):
        shifted = marks[k * step :]
        for i in range(length):
            out[i] |= shifted[i]


@jit
def read_changes(
    frames: np.ndarray,
    backgrounds: np.ndarray,
    scenery: np.ndarray,
    centres: np.ndarray,
    gain: np.float32,
    corners: np.ndarray,
    offsets: np.ndarray,
    images: np.ndarray,
    positions: np.ndarray,
    table: np.ndarray,
) -> None:
    """The table of `(frames - centre) * gain`, with a centre for each background.

    Where a cell overhangs the frame it gets values that no tap reads.
    """
    last = np.uint64(frames.shape[1] - 1)
    usual = np.empty((len(backgrounds) * len(corners), len(offsets)), np.float32)
    for row in range(len(usual)):
        background, corner = backgrounds[images[row]], corners[row % len(corners)]
        for j in range(len(offsets)):
            at = min(corner + offsets[j], last)
            usual[row, j] = background[at]
            table[row, j] = (usual[row, j] - centres[images[row], at]) * gain
    for row in range(len(usual), len(table)):
        n, image, position = np.uint64(row), np.uint64(images[row] - len(backgrounds)), positions[row]
        corner = corners[position - scenery[images[row]] * len(corners)]
        for j in range(len(offsets)):
            table[n, j] = frames[image, min(corner + offsets[j], last)]
        for j in range(len(offsets)):
            table[n, j] = (table[n, j] - usual[position, j]) * gain


@jit
def link(
    images: np.ndarray,
    positions: np.ndarray,
    scenery: np.ndarray,
    links: np.ndarray,
    rows: np.ndarray,
    owners: np.ndarray,
    linked: np.ndarray,
    bounds: np.ndarray,
) -> int:
    """Give a row to each output cell that an input row reaches, and return their count.

    `rows` [images, positions], zeros at first, gets the row of each such cell, and `owners` each row's image and
    position. `linked` gets the input row and the output row of each pair that a tap links. The pairs
    of a group of images and a tap lie from `bounds[group, tap]` to `bounds[group + 1, tap]`.
    """
    row, count = np.uint64(0), np.uint64((scenery.max() + 1) * rows.shape[1])
    for own in range(count):
        rows.reshape(-1)[own], owners[0, own], owners[1, own] = own, own // rows.shape[1], own
    for tap in range(bounds.shape[1]):
        bounds[0, tap] = tap * (linked.shape[1] // bounds.shape[1])
    for group in range(1, len(bounds)):
        ends = bounds[group]
        for tap in range(len(ends)):
            ends[tap] = bounds[group - 1, tap]
        while row < len(images) and images[row] < group * GROUP:
            image = images[row]
            source, first = positions[row] - scenery[image] * len(links), np.uint64(scenery[image] * rows.shape[1])
            for j in range(links.shape[1]):
                if links[source, j, 0] < 0:
                    break
                along, reached = np.uint64(links[source, j, 0]), np.uint64(links[source, j, 1])
                known = np.uint64(rows[image, reached])
                new = np.uint64((known == 0) & (image > 0))  # as a number, since a branch on it would be mispredicted
                rows[image, reached] = target = known + new * count
                owners[0, count], owners[1, count] = image, first + reached
                count += new
                end = ends[along]
                linked[0, end], linked[1, end] = row, target
                ends[along] = end + np.uint64(1)
            row += np.uint64(1)
    return int(count)


@jit
def rectify(sums: np.ndarray, positions: np.ndarray, shared: int, table: np.ndarray) -> None:
    """The table after a ReLU. `sums`, the table before it, gets whole values in place of differences."""
    width = sums.shape[1]
    for own in range(0, shared * width, WIDTH):
        whole = load(sums, own, ONE)
        store(table, own, gated(whole, whole))
    for row in range(shared, len(sums)):
        for j in range(0, width, WIDTH):
            own, usual = row * width + j, positions[row] * width + j
            whole = add_multiple(load(sums, own, ONE), 1, load(sums, usual, ONE))
            store(sums, own, whole)
            store(table, own, add_multiple(gated(whole, whole), -1, load(table, usual, ONE)))


@jit
def rectify_backward(sums: np.ndarray, positions: np.ndarray, shared: int, grad: np.ndarray) -> None:
    """Turn the gradient of `rectify`'s result into that of its input, in place."""
    width = sums.shape[1]
    for own in range(0, shared * width, WIDTH):
        store(grad, own, gated(load(grad, own, ONE), load(sums, own, ONE)))
    for row in range(shared, len(sums)):
        for j in range(0, width, WIDTH):
            own, usual = row * width + j, positions[row] * width + j
            given = load(grad, own, ONE)
            passed = gated(given, load(sums, own, ONE))
            store(grad, own, passed)
            excess = add_multiple(passed, -1, gated(given, load(sums, usual, ONE)))
            store(grad, usual, add_multiple(load(grad, usual, ONE), 1, excess))


@jit
def spread(table: np.ndarray, rows: np.ndarray, scenery: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` [B, positions, C] with every cell's whole value. `rows` and `scenery` are those of the B frames."""
    images, area, width = out.shape
    for image in range(images):
        for position in range(area):
            row, cell, first = rows[image, position], image * area + position, scenery[image] * area + position
            for j in range(0, width, WIDTH):
                usual, own = load(table, first * width + j, ONE), load(table, row * width + j, ONE)
                store(out, cell * width + j, add_multiple(usual, row > 0, own))


@jit
def spread_backward(grad: np.ndarray, rows: np.ndarray, scenery: np.ndarray, table: np.ndarray) -> None:
    """Add the gradient of `spread`'s result to the backgrounds' rows of `table`, and set the other rows to it."""
    images, area, width = grad.shape
    for image in range(images):
        for position in range(area):
            row, cell, first = rows[image, position], image * area + position, scenery[image] * area + position
            for j in range(0, width, WIDTH):
                given, usual = load(grad, cell * width + j, ONE), first * width + j
                store(table, usual, add_multiple(load(table, usual, ONE), 1, given))
                if row:
                    store(table, row * width + j, given)
