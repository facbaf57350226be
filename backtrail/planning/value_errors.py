"""How far the values that were acted on lay from the returns that followed."""

import math

import numpy as np

from backtrail.base.state import Stateful

RECENT = 512  # steps of each environment


class ValueErrors(Stateful):
    """A ring of the latest steps. A return that is cut short ends on the network's value of its last action."""

    state_fields = ("values", "rewards", "terminal", "ended", "idle", "steps")

    def __init__(self) -> None:
        self._allocate(0)

    def predict(self, network_values: np.ndarray, planned_values: np.ndarray, action: np.ndarray) -> None:
        if len(action) != self.rewards.shape[1]:
            self._allocate(len(action))
        row, taken = self.values[self.steps % RECENT], (np.arange(len(action)), action)
        row[0], row[1] = network_values[taken], planned_values[taken]

    def observe(self, reward: np.ndarray, terminal: np.ndarray, ended: np.ndarray, idle: np.ndarray | None) -> None:
        row = self.steps % RECENT
        self.rewards[row], self.terminal[row], self.ended[row] = reward, terminal, ended
        self.idle[row] = False if idle is None else idle
        self.steps += 1

    def cut(self) -> None:
        """The episodes under way end here."""
        self.ended[(self.steps - 1) % RECENT] = True

    def means(self, gamma: float) -> list[tuple[str, float]]:
        """The mean absolute errors."""
        rows = np.arange(max(self.steps - RECENT + 1, 0), self.steps) % RECENT
        values, terminal, idle = self.values[rows], self.terminal[rows], self.idle[rows]
        is_cut = self.ended[rows] | idle
        is_cut[:-1] |= idle[1:]
        is_cut[-1:] = True
        is_cut &= ~terminal
        returns = np.where(is_cut, values[:, 0], self.rewards[rows])
        discount = np.where(is_cut | terminal, np.float32(0), np.float32(gamma))
        for span in (1 << i for i in range(RECENT.bit_length() - 1)):  # each pass doubles the steps summed
            returns[:-span] += discount[:-span] * returns[span:]
            discount[:-span] = discount[:-span] * discount[span:]
        counted = ~(is_cut | idle)
        errors = [abs(values[:, i] - returns)[counted].mean() if counted.any() else math.nan for i in (0, 1)]
        return [("network_value_error", float(errors[0])), ("planned_value_error", float(errors[1]))]

    def _allocate(self, lanes: int) -> None:
        self.values = np.zeros((RECENT, 2, lanes), np.float32)  # the network's and the planner's
        self.rewards = np.zeros((RECENT, lanes), np.float32)
        self.terminal, self.ended, self.idle = (np.zeros((RECENT, lanes), bool) for _ in range(3))
        self.steps = 0
