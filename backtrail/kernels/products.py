"""Matrix products over chosen rows, read and written in place. They skip the zeros of one side, which a ReLU leaves."""

from typing import Any, NamedTuple

import numpy as np

from backtrail.kernels.jit import jit
from backtrail.kernels.taps import WIDTH, WORD
from backtrail.kernels.vectors import Span, add_multiple, load, lowest_bit, nonzero_bits, number, store

WIDEST = 4  # in WIDTHs. A CPU with sixteen registers of eight floats has room for no more.


class Sparse(NamedTuple):
    """A table, the row of it that each pair has, and a bit for each value that is not 0: [words, rows]."""

    table: np.ndarray
    rows: np.ndarray
    bits: np.ndarray


def as_sparse(table: np.ndarray, rows: np.ndarray) -> Sparse:
    """Up to a WORD of floats past the table's end are looked at."""
    bits = np.empty((-(-table.shape[1] // WORD), len(table)), np.int64)
    _find_nonzero(table, bits)
    return Sparse(table, rows, bits)


@jit
def _find_nonzero(table: np.ndarray, bits: np.ndarray) -> None:
    for word in range(len(bits)):
        for row in range(len(table)):
            bits[word, row] = nonzero_bits(table, row * table.shape[1] + word * WORD)


def through_taps(
    sparse: Sparse,
    dense: tuple[np.ndarray, np.ndarray],
    bounds: np.ndarray,
    matrix: np.ndarray,
    masks: np.ndarray,
    to_matrix: bool,
) -> None:
    """For each tap's pairs of rows: dense row += sparse row @ matrix[tap], or `to_matrix` their outer product.

    `dense` is a table and each pair's row of it. `masks` [taps, words] has a bit for each column that a tap reads.
    """
    widths = matrix.shape[2] // WIDTH
    span = (0,) * min(widths & -widths, WIDEST)
    _through_taps(*sparse, *dense, bounds, matrix, masks, to_matrix, span)


@jit
def _through_taps(
    sparse: np.ndarray,
    sparse_rows: np.ndarray,
    nonzero: np.ndarray,
    dense: np.ndarray,
    dense_rows: np.ndarray,
    bounds: np.ndarray,
    matrix: np.ndarray,
    masks: np.ndarray,
    to_matrix: bool,
    span: Span,
) -> None:
    """Narrow rows go two or four at a time, which keeps all of the CPU's multipliers busy.

    A column is then skipped only if it is 0 in all of them. At a tap's end, its last pair stands in for missing ones.
    """
    taps, columns, width = matrix.shape
    words, pieces, together = masks.shape[1], width // (WIDTH * len(span)), WIDEST // len(span)
    for job in range((len(bounds) - 1) * taps * words * pieces):
        group, tap = job // (taps * words * pieces), job // (words * pieces) % taps
        word, j = job // pieces % words, job % pieces * WIDTH * len(span)
        mask, first, flags = masks[tap, word], (tap * columns + WORD * word) * width + j, nonzero[word]
        last: Any = np.int64(bounds[group + 1, tap]) - 1
        for pair in range(np.int64(bounds[group, tap]), last + 1, together):
            p0, p1 = np.uint64(pair), np.uint64(min(pair + 1 % together, last))
            p2, p3 = np.uint64(min(pair + 2 % together, last)), np.uint64(min(pair + 3 % together, last))
            s0, s1, s2, s3 = sparse_rows[p0], sparse_rows[p1], sparse_rows[p2], sparse_rows[p3]
            bits = (flags[s0] | flags[s1] | flags[s2] | flags[s3]) & mask
            t0, t1 = dense_rows[p0] * width + j, dense_rows[p1] * width + j
            t2, t3 = dense_rows[p2] * width + j, dense_rows[p3] * width + j
            row0, row1 = load(dense, t0, span), load(dense, t1, span)
            row2, row3 = load(dense, t2, span), load(dense, t3, span)
            if to_matrix:
                row1, row2 = add_multiple(row1, -1 * (p1 == p0), row1), add_multiple(row2, -1 * (p2 == p1), row2)
                row3 = add_multiple(row3, -1 * (p3 == p2), row3)
                while bits:
                    column, bits = lowest_bit(bits), bits & (bits - 1)
                    at, c = first + column * width, WORD * word + column
                    total = add_multiple(load(matrix, at, span), number(sparse, s0 * columns + c), row0)
                    if together > 1:
                        total = add_multiple(total, number(sparse, s1 * columns + c), row1)
                    if together > 2:
                        total = add_multiple(total, number(sparse, s2 * columns + c), row2)
                        total = add_multiple(total, number(sparse, s3 * columns + c), row3)
                    store(matrix, at, total)
                continue
            while bits:
                column, bits = lowest_bit(bits), bits & (bits - 1)
                weights, c = load(matrix, first + column * width, span), WORD * word + column
                row0 = add_multiple(row0, number(sparse, s0 * columns + c), weights)
                row1 = add_multiple(row1, number(sparse, s1 * columns + c), weights)
                row2 = add_multiple(row2, number(sparse, s2 * columns + c), weights)
                row3 = add_multiple(row3, number(sparse, s3 * columns + c), weights)
            store(dense, t0, row0)
            if together > 1:
                store(dense, t1, row1)
            if together > 2:
                store(dense, t2, row2)
                store(dense, t3, row3)
