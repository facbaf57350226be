"""The loops that draw a minibatch from replay. In NumPy, their many short calls would take longer than an update."""

import numpy as np

from backtrail.kernels.jit import jit


@jit
def keep_starts(
    draws: np.ndarray, floor: np.ndarray, frontier: np.ndarray, has_action: np.ndarray, age: np.ndarray, period: int
) -> np.ndarray:
    """Of the ids that `draws` from 0 to 1 pick between a lane's `floor` and `frontier`, those that start a window."""
    lanes, reach, found, count = len(floor), 0, np.empty(len(draws), np.int64), 0
    for lane in range(lanes):
        reach = max(reach, frontier[lane] - floor[lane] + lanes)
    for draw in draws:
        offset = int(draw * reach)
        lane = offset % lanes
        found[count] = row = floor[lane] + offset - lane
        count += row <= frontier[lane] and has_action[row % len(age)] and age[row % len(age)] % period == 0
    return found[:count]


@jit
def follow(starts: np.ndarray, has_action: np.ndarray, lanes: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The slots [length + 1, B] that follow the rows `starts` until one has no action, and which steps are valid."""
    slots, valid = np.empty((length + 1, len(starts)), np.int64), np.empty((length, len(starts)), np.bool_)
    for column in range(len(starts)):
        slots[0, column] = slot = starts[column] % len(has_action)
        for t in range(length):
            valid[t, column] = has_action[slot]
            slot += lanes * has_action[slot]
            slots[t + 1, column] = slot = slot if slot < len(has_action) else slot - len(has_action)
    return slots, valid


@jit
def sum_rewards(
    reward: np.ndarray, terminal: np.ndarray, valid: np.ndarray, gamma: float, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`ops.n_step_returns` says what it gives."""
    shape = len(reward) - n + 1, reward.shape[1]
    returns, discount, steps = np.empty(shape, reward.dtype), np.empty(shape, np.float32), np.empty(shape, np.int64)
    for t in range(shape[0]):
        for column in range(shape[1]):
            total, factor, k, is_over = 0.0, 1.0, 0, False
            while k < n and valid[t + k, column] and not is_over:
                total, is_over = total + factor * reward[t + k, column], terminal[t + k, column]
                factor, k = 0.0 if is_over else factor * gamma, k + 1
            returns[t, column], discount[t, column], steps[t, column] = total, factor, k
    return returns, discount, steps


@jit
def lengths(starts: np.ndarray, has_action: np.ndarray, lanes: int, most: int) -> np.ndarray:
    """How many steps follow each of the rows `starts`, up to `most`."""
    found = np.zeros(len(starts), np.int64)
    for index in range(len(starts)):
        slot = starts[index] % len(has_action)
        while found[index] < most and has_action[slot]:
            found[index] += 1
            slot = slot + lanes if slot + lanes < len(has_action) else slot + lanes - len(has_action)
    return found


@jit
def lay_out(
    starts: np.ndarray, ends: np.ndarray, lanes: int, size: int, total: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `total` rows: each one's slot, whether it is a step, and its window. Those begin at the slots `starts`.

    Each takes the rows up to its place in `ends`, and the last row is repeated.
    """
    slots, valid, windows = np.empty(total, np.int64), np.empty(total, np.bool_), np.empty(total, np.int64)
    window, slot = 0, starts[0]
    for row in range(total):
        if row == ends[window] and window + 1 < len(ends):
            window += 1
            slot = starts[window]
        slots[row], valid[row], windows[row] = slot, row + 1 < ends[window], window
        slot = (slot + lanes * valid[row]) % size
    return slots, valid, windows
