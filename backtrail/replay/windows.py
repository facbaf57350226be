"""Which rows start a window that is ready to be learned from, and the recurrent state that goes with it."""

import numpy as np

from backtrail.base.errors import UsageError
from backtrail.base.state import Stateful
from backtrail.replay.store import Store


class Windows(Stateful):
    """Windows of `length` trained steps, which start every `period` steps of an episode.

    Each step needs the `reach` steps from it on for its targets, and a window up to `burn_in` steps before it.
    A transition is a window of length 1. With a `tape_length`, batches are tapes: a window then ends with its episode
    or with the newest step, and is no longer than half of what a lane holds.
    """

    state_fields = ("recent", "states")

    def __init__(
        self,
        store: Store,
        reach: int,
        length: int = 1,
        period: int = 1,
        burn_in: int = 0,
        state_size: int = 0,
        tape_length: int = 0,
    ) -> None:
        if tape_length:
            length = period = min(length, max(store.rows // 2 - 1, 1))
        self.tape_length = tape_length
        self.store, self.reach, self.length, self.period, self.burn_in = store, reach, length, period, burn_in
        self.state_size = state_size
        self.span = 1 if tape_length else length + reach - 1  # the steps that a window waits for
        self.margin = burn_in + max(store.history, 1 if state_size else 0)  # 1: the previous action and reward
        # Only the states that burn-ins start from are kept. Their windows lie at least `period` rows apart
        # in a lane, so `row // period` gives each a place of its own.
        self.recent = np.zeros((burn_in + 1, store.lanes, state_size), np.float32)
        self.states = np.zeros((store.rows // period + 2 if state_size else 0, store.lanes, state_size), np.float32)

    @property
    def rows_needed(self) -> int:
        """The rows that a lane must hold to be sure of one whole window."""
        return self.margin + self.span + self.period

    def require_room(self, capacity: int) -> None:
        if self.store.rows < self.rows_needed:
            raise UsageError(
                f"replay_capacity={capacity:,} leaves each of {self.store.lanes} environments too few steps for "
                f"one window. Raise it to at least {self.rows_needed * self.store.lanes:,}."
            )

    def frontier(self) -> np.ndarray:
        """For each lane, the last id whose window has all the steps that it will ever have."""
        store = self.store
        in_open_episode = np.maximum(store.newest - self.span * store.lanes, store.episode_start - store.lanes)
        return np.where(store.awaiting_action, in_open_episode, store.newest)

    def floor(self) -> np.ndarray:
        return self.store.oldest_id(self.margin)

    def is_start(self, slots: np.ndarray) -> np.ndarray:
        acted = self.store.has_action[slots]
        return acted if self.period == 1 else acted & (self.store.age[slots] % self.period == 0)

    def between(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """All ids from each lane's `low` up to its `high`, inclusive."""
        ids = low + np.arange(0, max(int((high - low).max()) + 1, 0), self.store.lanes)[:, None]
        return ids[ids <= high]

    def record_state(self, state: np.ndarray) -> None:
        """Note the state [lanes, S] with which the actor meets each lane's newest row."""
        store = self.store
        row, age = store.newest // store.lanes, store.age[store.newest_slots]
        self.recent[row % len(self.recent), store.lane_ids] = state
        lanes = np.flatnonzero((age % self.period == 0) & (age > self.burn_in))
        self.store_state(store.newest[lanes], self.recent[(row[lanes] - self.burn_in) % len(self.recent), lanes])

    def store_state(self, starts: np.ndarray, state: np.ndarray) -> None:
        """Keep the state from which the burn-in of each of these windows starts."""
        self.states[starts // self.store.lanes // self.period % len(self.states), starts % self.store.lanes] = state

    def warm_up(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each window, the length of its burn-in and the stored state before that."""
        store = self.store
        age = store.age[starts % store.size]
        state = self.states[starts // store.lanes // self.period % len(self.states), starts % store.lanes]
        state[age <= self.burn_in] = 0  # the burn-in reaches back to the episode's start
        return np.minimum(age, self.burn_in), state
