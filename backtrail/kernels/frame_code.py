"""A lossless code for a frame: the bytes in which it differs from a key frame, as (gap, value) pairs."""

import numpy as np

from backtrail.kernels.jit import jit

LONGEST_GAP = 255
BLOCK = 32  # bytes that are compared at once


@jit
def encode(frame: np.ndarray, key: np.ndarray, code: np.ndarray, limit: int) -> int:
    """Write the pairs to `code` and return how many bytes they take, or -1 if that is more than `limit`."""
    length = previous = 0
    for first in range(0, len(frame), BLOCK):
        ours, theirs = frame[first : first + BLOCK], key[first : first + BLOCK]
        differs = 0
        for i in range(len(ours)):
            differs |= ours[i] ^ theirs[i]
        if not differs:
            continue
        for i in range(len(ours)):
            if ours[i] != theirs[i]:
                while previous < first + i or length == 0:  # a long gap is crossed by restating bytes on the way
                    if length + 2 > limit:
                        return -1
                    gap = min(first + i - previous, LONGEST_GAP)
                    previous += gap
                    code[length], code[length + 1] = gap, frame[previous]
                    length += 2
    return length


@jit
def decode(pages: np.ndarray, places: np.ndarray, frames: np.ndarray) -> None:
    """Fill `frames` [N, bytes]. A row of `places` holds a page, and where in it the key and the code's ends are."""
    for n in range(len(places)):
        page, frame = pages[places[n, 0]], frames[n]
        key, code = page[places[n, 1] :], page[places[n, 2] : places[n, 3]]
        for i in range(len(frame)):
            frame[i] = key[i]
        position = np.uint64(0)
        for i in range(len(code) // 2):
            position += code[2 * i]
            frame[position] = code[2 * i + 1]
