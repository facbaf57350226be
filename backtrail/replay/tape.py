"""A batch whose windows lie end to end along time, so that none is padded to the longest (Morad et al. 2024)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from backtrail import kernels
from backtrail.nn.cores import Restarts
from backtrail.replay.batch import Batch
from backtrail.replay.windows import Windows

Drawn = tuple[np.ndarray, np.ndarray | None]  # the ids of windows, and their weights


def rounded_up(rows: int, least: int) -> int:
    """To `least` times 1, 1.5, 2, 3, 4, 6 and so on. Each length needs a trace of its own, so there are few."""
    length = least << max(math.ceil(math.log2(rows / least)), 0)
    return length * 3 // 4 if length > least and rows <= length * 3 // 4 else length


def rows_of(windows: Windows, starts: np.ndarray) -> np.ndarray:
    """Each window's steps, and a row for the observation that they lead to."""
    store = windows.store
    return 1 + kernels.steps.lengths(
        np.ascontiguousarray(starts, np.int64), store.has_action, store.lanes, windows.length
    )


def fill(windows: Windows, draw: Callable[[int], Drawn], count: int) -> tuple[Drawn, int]:
    """`count` windows, enough further ones to fill the tape that those need, and its length."""
    drawn, rows = [draw(count)], 0
    length = rounded_up(int(rows_of(windows, drawn[0][0]).sum()), windows.tape_length)
    while (rows := rows + int(rows_of(windows, drawn[-1][0]).sum())) < length:
        drawn.append(draw(math.ceil((length - rows) / rows * sum(len(starts) for starts, _ in drawn))))
    starts, weights = zip(*drawn)
    return (np.concatenate(starts), None if weights[0] is None else np.concatenate(weights)), length


class Tape(Batch):
    """One column of `length` rows. After each window comes a row that is not `valid`, with its last observation.

    The window that reaches the tape's end is cut there, and any after it are dropped. Without a `length`, all fit.
    """

    def __init__(self, *arguments: Any, length: int | None = None) -> None:
        self._wanted = length
        super().__init__(*arguments)

    def _lay_out(self) -> None:
        store, rows = self.store, rows_of(self.windows, self.starts)
        self.length, firsts = self._wanted or int(rows.sum()), rows.cumsum() - rows
        count = np.count_nonzero(firsts < self.length - 1)
        self.starts, self.firsts = self.starts[:count], firsts[:count]
        ends = np.minimum(self.firsts + rows[:count], self.length)
        total = self.length + self.windows.reach
        slots, valid, window = kernels.steps.lay_out(self.starts % store.size, ends, store.lanes, store.size, total)
        self.steps = store.steps_at(slots[:, None], valid[:-1, None])
        self.weights = None if self.weights is None else self.weights[window[: self.length], None]

    def first_state(self) -> Restarts:
        return self.read(Tape._restarts)  # type: ignore[arg-type]

    def _restarts(self) -> Any:
        first, state = np.zeros((self.rows, 1), bool), np.zeros((self.rows, 1, self.windows.state_size), np.float32)
        first[self.firsts, 0], state[self.firsts, 0] = True, self.windows.warm_up(self.starts)[1]
        return Restarts(first, state)  # type: ignore[arg-type]

    def window_priorities(self, error: np.ndarray, eta: float) -> np.ndarray:
        valid = self.steps.valid[: self.length, 0]
        sizes = np.abs(error[:, 0]) * valid
        mean = np.add.reduceat(sizes, self.firsts) / np.add.reduceat(valid, self.firsts, dtype=int)
        return eta * np.maximum.reduceat(sizes, self.firsts) + (1 - eta) * mean
