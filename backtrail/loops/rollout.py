"""The on-policy steps of the next update, and when there are enough of them."""

import math
from typing import Any, ClassVar

import numpy as np

from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful
from backtrail.learners.episodes import Episodes
from backtrail.replay.batch import USER_COLUMN

_STEP_COLUMNS = Episodes._fields[6:]


class Rollout(Stateful):
    """Every step since the last update. It is complete once all the ranks together have taken so many `steps`.

    An update cuts the episodes that are under way, and what follows is an episode of the next rollout. One that is
    shorter than `context` takes its steps so far along, so that a gradient can still reach its start.
    """

    state_fields: ClassVar[tuple[str, ...]] = ("columns", "size", "states", "recording", "episode", "begun")

    def __init__(self, lanes: int, ranks: int, steps: int, context: int = 0) -> None:
        self.steps, self.context = math.ceil(steps / ranks), context
        self.episode = np.zeros(lanes, np.int64)  # the number of each lane's recorded episode
        self.recording = np.zeros(lanes, bool)
        self.columns: dict[str, np.ndarray] = {}
        self.states: dict[int, np.ndarray] = {}  # the start state of each episode that counts
        self.size = self.begun = 0

    @property
    def is_complete(self) -> bool:
        return self.size - int(np.count_nonzero(self.columns.get("is_context", 0))) >= self.steps

    @property
    def is_at_limit(self) -> np.ndarray | bool:
        """Where the step under way is the last before a truncation."""
        return False

    def begin(self, state: np.ndarray, active: np.ndarray) -> None:
        """Start an episode in the `active` lanes that are recording none."""
        for lane in (active & ~self.recording).nonzero()[0]:
            self.recording[lane], self.episode[lane], self.states[self.begun] = True, self.begun, state[lane].copy()
            self.begun += 1

    def add(self, obs: Arrays, step: dict[str, np.ndarray], ended: np.ndarray) -> None:
        """One step of every lane. `step` has the columns of `Episodes` that follow `columns`."""
        end = self.size + int(np.count_nonzero(self.recording))
        lanes = slice(None) if end - self.size == len(ended) else self.recording
        for name, values in {**step, **{f"obs{i}": x for i, x in enumerate(obs)}, "episode": self.episode}.items():
            column = self.columns.get(name)
            if column is None or len(column) < end:
                grown = np.zeros((max(2 * self.size, self.steps) + len(values), *values.shape[1:]), values.dtype)
                grown[: self.size] = 0 if column is None else column[: self.size]
                column = self.columns[name] = grown
            if values.dtype.kind == "f" and column.dtype.kind != "f":  # a user's column may begin with whole numbers
                column = self.columns[name] = column.astype(np.float32)
            column[self.size : end] = values[lanes]
        self.size = end
        self.recording &= ~ended

    def cut(self, lanes: np.ndarray, bootstrap: np.ndarray) -> None:
        """End the recorded episodes of `lanes` at the last step. `bootstrap` is the value of what would follow."""
        first = self.size - min(self.size, len(self.recording))
        row_of = {number: row for row, number in enumerate(self.columns["episode"][first : self.size], first)}
        self.columns["bootstrap"][[row_of[number] for number in self.episode[lanes]]] = bootstrap
        self.recording[lanes] = False

    def restart(self, lanes: np.ndarray) -> None:
        """The environments where `lanes` is true were reset, perhaps in mid-episode."""

    def take(self, t: int, going_on: np.ndarray) -> Episodes:
        """The finished batch, for the update at step `t`, which has cut the lanes `going_on`. The next then starts."""
        columns: dict[str, Any] = {name: column[: self.size] for name, column in self.columns.items()}
        kept = np.flatnonzero(np.isin(columns["episode"], list(self.states)))
        order = kept[np.argsort(columns["episode"][kept], kind="stable")]
        _, lengths = np.unique(columns["episode"][order], return_counts=True)
        obs = tuple(column for name, column in columns.items() if name.startswith("obs"))
        state = np.stack([self.states[number] for number in sorted(self.states)])
        states, self.columns, self.states, self.size, self.begun = self.states, {}, {}, 0, 0
        if self.context:
            self._carry(columns, states, going_on)
        own = {name.removeprefix(USER_COLUMN): x for name, x in columns.items() if name.startswith(USER_COLUMN)}
        steps = {name: columns[name] for name in _STEP_COLUMNS if name in columns}
        return Episodes(t, order, lengths, state, obs, own, **steps)

    def _carry(self, columns: dict[str, np.ndarray], states: dict[int, np.ndarray], going_on: np.ndarray) -> None:
        self.recording = going_on & (
            np.bincount(columns["episode"], minlength=self.episode.max() + 1)[self.episode] < self.context
        )
        numbers = np.sort(self.episode[self.recording])
        rows = np.isin(columns["episode"], numbers)
        self.columns = {name: column[rows] for name, column in columns.items()}
        self.columns["episode"], self.episode = (
            numbers.searchsorted(self.columns["episode"]),
            numbers.searchsorted(self.episode),
        )
        self.columns["is_context"][:] = True
        self.states = {new: states[int(old)] for new, old in enumerate(numbers)}
        self.size, self.begun = int(rows.sum()), len(numbers)


class EpisodeRollout(Rollout):
    """It is complete once each environment has ended its share of so many `episodes`.

    An episode is treated as truncated after each `longest` steps. With `whole`, only each environment's first episodes
    under the current weights count. That is settled before they begin, so short ones are not favoured, but an
    environment that has its share, or is in an episode from before the last update, plays on unrecorded.
    """

    state_fields = (*Rollout.state_fields, "finished", "age")

    def __init__(self, lanes: int, ranks: int, episodes: int, longest: int, whole: bool) -> None:
        super().__init__(lanes, ranks, 0)
        self.quota, self.longest, self.whole = math.ceil(episodes / (lanes * ranks)), longest, whole
        self.age, self.finished = np.zeros(lanes, np.int64), np.zeros(lanes, np.int64)

    @property
    def is_complete(self) -> bool:
        return bool((self.finished >= self.quota).all())

    @property
    def is_at_limit(self) -> np.ndarray:
        return self.age + 1 >= self.longest

    def begin(self, state: np.ndarray, active: np.ndarray) -> None:
        super().begin(state, active & (self.age == 0) & (self.finished < self.quota) if self.whole else active)

    def add(self, obs: Arrays, step: dict[str, np.ndarray], ended: np.ndarray) -> None:
        self.finished += self.recording & ended
        self.age = np.where(ended, 0, self.age + 1)
        super().add(obs, step, ended)

    def cut(self, lanes: np.ndarray, bootstrap: np.ndarray) -> None:
        super().cut(lanes, bootstrap)
        if self.whole:
            for number in self.episode[lanes]:
                del self.states[int(number)]
        else:
            self.finished[lanes] += 1
        self.age[lanes] = 0

    def restart(self, lanes: np.ndarray) -> None:
        self.age[lanes] = 0

    def take(self, t: int, going_on: np.ndarray) -> Episodes:
        self.finished[:] = 0
        return super().take(t, going_on)
