"""The loops of `sparse_convolution` that find, link and activate the cells which differ from the background.

A table's first rows hold the background's cells, in order of position. Each further row holds how one cell of one
image differs from it. `images` and `positions` say whose each row is, and the background counts as image 0.
"""

import numpy as np

from backtrail.kernels.jit import jit

GROUP = 8  # images whose rows are multiplied together, few enough for them to stay in the cache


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
    in_size: int,
    out_size: int,
    rows: np.ndarray,
    owners: np.ndarray,
    starts: np.ndarray,
    bounds: np.ndarray,
) -> int:
    """Give a row to each output cell that an input row reaches, and return their count.

    `rows` [images, positions], zeros at first, gets the row of each such cell, and `owners` each row's image and
    position. `starts` gets where the input and the output of each linked pair begin in their flat tables. The pairs
    of a group of images and a tap lie from `bounds[group, tap]` to `bounds[group + 1, tap]`.
    """
    for position in range(rows.shape[1]):
        rows[0, position], owners[0, position], owners[1, position] = position, 0, position
    for tap in range(bounds.shape[1]):
        bounds[0, tap] = tap * (starts.shape[1] // bounds.shape[1])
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
                end = np.uint64(ends[along])
                starts[0, end], starts[1, end] = np.int64(row) * in_size, np.int64(target) * out_size
                ends[along] += 1
            row += np.uint64(1)
    return int(count)


@jit
def rectify(sums: np.ndarray, positions: np.ndarray, shared: int, table: np.ndarray) -> None:
    """The table after a ReLU. `sums`, the table before it, gets whole values in place of differences."""
    zero = np.float32(0)
    for row in range(shared):
        for j in range(sums.shape[1]):
            table[row, j] = zero if sums[row, j] < 0 else sums[row, j]
    for row in range(shared, len(sums)):  # in two plain loops, which LLVM turns into vector operations
        own, usual, out, usual_out = sums[row], sums[positions[row]], table[row], table[positions[row]]
        for j in range(len(own)):
            own[j] += usual[j]
        for j in range(len(own)):
            out[j] = (zero if own[j] < 0 else own[j]) - usual_out[j]


@jit
def rectify_backward(sums: np.ndarray, positions: np.ndarray, shared: int, grad: np.ndarray) -> None:
    """Turn the gradient of `rectify`'s result into that of its input, in place."""
    for row in range(shared):
        for j in range(sums.shape[1]):
            grad[row, j] *= np.float32(sums[row, j] > 0)
    for row in range(shared, len(sums)):
        n, position = np.uint64(row), positions[row]
        for j in range(sums.shape[1]):
            given = grad[n, j]
            passed = given if sums[n, j] > 0 else np.float32(0)
            grad[n, j] = passed
            grad[position, j] += passed - (given if sums[position, j] > 0 else np.float32(0))


@jit
def spread(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` [B, positions, C] with every cell's whole value."""
    for image in range(len(out)):
        for position in range(out.shape[1]):
            row = rows[image + 1, position]
            for j in range(out.shape[2]):
                out[image, position, j] = table[position, j] + (table[row, j] if row else np.float32(0))


@jit
def spread_backward(grad: np.ndarray, rows: np.ndarray, table: np.ndarray) -> None:
    """Add the gradient of `spread`'s result to `table`."""
    for image in range(len(grad)):
        for position in range(grad.shape[1]):
            for j in range(grad.shape[2]):
                table[position, j] += grad[image, position, j]
            row = rows[image + 1, position]
            if row:
                for j in range(grad.shape[2]):
                    table[row, j] = grad[image, position, j]
