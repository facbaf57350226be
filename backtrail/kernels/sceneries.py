"""Sorting a batch's frames by their scenery, such as the levels of a game, and finding the background of each."""

import numpy as np

from backtrail.kernels.jit import jit

RUNS, RUN = 32, 32  # frames are compared on so many runs of so many values
CANDIDATES = 32  # frames that are tried as the example of a scenery
GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, where a fixed stride could keep to a few environments


def sceneries_of(frames: np.ndarray, kind: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The backgrounds [K, values] of flat `frames` [B, values], the `kind` of each, and which one each frame has.

    Only frames of one kind share a background. Any choice gives the same convolution, and a poor one costs time.
    """
    scenery = np.zeros(len(frames), np.int64)
    count = _sort(frames, np.empty((len(frames), RUNS * RUN), frames.dtype), scenery)
    kinds = np.zeros(count, np.int64)
    if kind.any():
        pairs, scenery = np.unique(kind * count + scenery, return_inverse=True)
        kinds = pairs // count
    backgrounds, ballots = (np.empty((rows, frames.shape[1]), frames.dtype) for rows in (len(kinds), 3))
    for k, background in enumerate(backgrounds):
        _vote(frames, np.flatnonzero(scenery == k), ballots, background)
    return backgrounds, kinds, scenery


@jit
def _sort(frames: np.ndarray, samples: np.ndarray, scenery: np.ndarray) -> int:
    """A scenery is added for as long as it spares more differences than its own background has values."""
    count, size = samples.shape
    for image in range(count):
        for run in range(RUNS):
            source, target = frames[image, run * (frames.shape[1] - RUN) // (RUNS - 1) :], samples[image, run * RUN :]
            for i in range(RUN):
                target[i] = source[i]
    candidates = min(count, CANDIDATES)
    distance, nearest = np.empty((candidates, count), np.int64), np.full(count, size + 1)
    for candidate in range(candidates):
        example = samples[int(candidate * GOLDEN % 1 * count)]
        for image in range(count):
            other, differences = samples[image], np.int16(0)
            for i in range(size):
                differences = np.int16(differences + np.int16(example[i] != other[i]))
            distance[candidate, image] = differences
    for found in range(candidates):
        best, most = 0, 0
        for candidate in range(candidates):
            spared = 0
            for image in range(count):
                spared += max(nearest[image] - distance[candidate, image], 0)
            if spared > most:
                best, most = candidate, spared
        if found and most <= size:
            return found
        for image in range(count):
            if distance[best, image] < nearest[image]:
                nearest[image], scenery[image] = distance[best, image], found
    return candidates


@jit
def _vote(frames: np.ndarray, members: np.ndarray, ballots: np.ndarray, background: np.ndarray) -> None:
    """Each value by two rounds of votes among three."""
    last = len(members) - 1
    for turn in range(4):
        if turn < 3:
            a, b = frames[members[turn * last // 8]], frames[members[(turn + 3) * last // 8]]
            c, winners = frames[members[(turn + 6) * last // 8]], ballots[turn]
        else:
            a, b, c, winners = ballots[0], ballots[1], ballots[2], background
        for i in range(len(winners)):
            first, second, third = a[i], b[i], c[i]
            winners[i] = first if first == second else third
