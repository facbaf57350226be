"""The loops of `sparse_convolution` that find, link and activate the cells which differ from the background.

A table's first rows hold the background's cells, in order of position. Each further row holds how one cell of one
image differs from it. `images` and `positions` say whose each row is, and the background counts as image 0.
"""

import numpy as np

from backtrail.kernels.jit import jit
from backtrail.kernels.taps import WIDTH
from backtrail.kernels.vectors import add_multiple, gated, load, store

GROUP = 8  # images whose rows are multiplied together, few enough for them to stay in the cache
ONE = (0,)  # the span of a vector of WIDTH floats


@jit
def vote(frames: np.ndarray, ballots: np.ndarray) -> None:
    """Fill `ballots[3]` with a background: each value by two rounds of votes among three. A poor one costs time."""
    for turn in range(4):
        if turn < 3:
            last = len(frames) - 1
            a, b, c = frames[turn * last // 8], frames[(turn + 3) * last // 8], frames[(turn + 6) * last // 8]
        else:
            a, b, c = ballots[0], ballots[1], ballots[2]
        winners = ballots[turn]
        for i in range(len(winners)):
            first, second, third = a[i], b[i], c[i]
            winners[i] = first if first == second else third


@jit
def find_changes(
    frames: np.ndarray,
    background: np.ndarray,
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
    for position in range(len(corners)):
        images[position], positions[position] = 0, position
    count = np.uint64(len(corners))
    for image in range(len(frames)):
        for i in range(area):
            pixels[i] = 0
        for first in range(0, len(background), area):
            plane, usual = frames[image, first:], background[first:]
            for i in range(area):
                pixels[i] |= plane[i] != usual[i]
        _any_of(pixels, block, line, lines, area)
        _any_of(lines, block, depth, squares, area)
        if depth > 1:
            _any_of(squares, depth, np.int64(1), lines, area)  # type: ignore[arg-type]  # a literal would compile anew
        found = lines if depth > 1 else squares
        for position in range(len(corners)):
            images[count], positions[count] = image + 1, position  # the next one overwrites it, unless it counts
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
    background: np.ndarray,
    centre: np.ndarray,
    gain: np.float32,
    corners: np.ndarray,
    offsets: np.ndarray,
    images: np.ndarray,
    positions: np.ndarray,
    table: np.ndarray,
) -> None:
    """The table of `(frames - centre) * gain`. Where a cell overhangs the frame it gets values that no tap reads."""
    last = np.uint64(len(background) - 1)
    usual = np.empty((len(corners), len(offsets)), np.float32)
    for position in range(len(corners)):
        for j in range(len(offsets)):
            at = min(corners[position] + offsets[j], last)
            usual[position, j] = background[at]
            table[position, j] = (usual[position, j] - centre[at]) * gain
    for row in range(len(corners), len(table)):
        n, image, position = np.uint64(row), np.uint64(images[row] - 1), positions[row]
        for j in range(len(offsets)):
            table[n, j] = frames[image, min(corners[position] + offsets[j], last)]
        for j in range(len(offsets)):
            table[n, j] = (table[n, j] - usual[position, j]) * gain


@jit
def link(
    images: np.ndarray,
    positions: np.ndarray,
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
    for position in range(rows.shape[1]):
        rows[0, position], owners[0, position], owners[1, position] = position, 0, position
    for tap in range(bounds.shape[1]):
        bounds[0, tap] = tap * (linked.shape[1] // bounds.shape[1])
    row, count = np.uint64(0), np.uint64(rows.shape[1])
    for group in range(1, len(bounds)):
        ends = bounds[group]
        for tap in range(len(ends)):
            ends[tap] = bounds[group - 1, tap]
        while row < len(images) and images[row] <= (group - 1) * GROUP:
            image, source = images[row], positions[row]
            for j in range(links.shape[1]):
                if links[source, j, 0] < 0:
                    break
                along, reached = np.uint64(links[source, j, 0]), np.uint64(links[source, j, 1])
                known = np.uint64(rows[image, reached])
                new = np.uint64((known == 0) & (image > 0))  # as a number, since a branch on it would be mispredicted
                rows[image, reached] = target = known + new * count
                owners[0, count], owners[1, count] = image, reached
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
def spread(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` [B, positions, C] with every cell's whole value."""
    images, shared, width = out.shape
    for cell in range(images * shared):
        position = cell % shared
        row = rows[cell // shared + 1, position]
        for j in range(0, width, WIDTH):
            usual, own = load(table, position * width + j, ONE), load(table, row * width + j, ONE)
            store(out, cell * width + j, add_multiple(usual, row > 0, own))


@jit
def spread_backward(grad: np.ndarray, rows: np.ndarray, table: np.ndarray) -> None:
    """Add the gradient of `spread`'s result to the background's rows of `table`, and set the other rows to it."""
    images, shared, width = grad.shape
    for cell in range(images * shared):
        position = cell % shared
        row = rows[cell // shared + 1, position]
        for j in range(0, width, WIDTH):
            given, usual = load(grad, cell * width + j, ONE), position * width + j
            store(table, usual, add_multiple(load(table, usual, ONE), 1, given))
            if row:
                store(table, row * width + j, given)
