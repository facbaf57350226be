"""Matrix products over chosen rows, read and written in place. They skip the zeros of one side, which a ReLU leaves."""

from typing import NamedTuple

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
    taps, columns, width = matrix.shape
    words, pieces = masks.shape[1], width // (WIDTH * len(span))
    for job in range((len(bounds) - 1) * taps * words * pieces):
        group, tap = job // (taps * words * pieces), job // (words * pieces) % taps
        word, j = job // pieces % words, job % pieces * WIDTH * len(span)
        mask, first = masks[tap, word], (tap * columns + WORD * word) * width + j
        for pair in range(bounds[group, tap], bounds[group + 1, tap]):
            bits = nonzero[np.uint64(word), sparse_rows[pair]] & mask
            source, target = sparse_rows[pair] * columns + WORD * word, dense_rows[pair] * width + j
            row = load(dense, target, span)
            if to_matrix:
                while bits:
                    column, bits = lowest_bit(bits), bits & (bits - 1)
                    at = first + column * width
                    store(matrix, at, add_multiple(load(matrix, at, span), number(sparse, source + column), row))
            else:
                while bits:
                    column, bits = lowest_bit(bits), bits & (bits - 1)
                    row = add_multiple(row, number(sparse, source + column), load(matrix, first + column * width, span))
                store(dense, target, row)
