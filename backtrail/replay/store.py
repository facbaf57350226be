"""One time-major ring of raw steps, with a lane for each environment."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from backtrail import kernels
from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful
from backtrail.replay.frames import ColourColumn, FrameColumn, may_be_stacked, require_memory
from backtrail.replay.pools import least_bytes

Spec = tuple[tuple[int, ...], Any]  # the shape and dtype of one row
_ALL = slice(None)


class Steps(NamedTuple):
    """What followed B rows, for T steps. Past its last valid step, a trajectory repeats its last row."""

    slots: np.ndarray  # [T + 1, B]
    valid: np.ndarray  # [T, B], and so are the rest
    action: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray

    def trimmed(self) -> "Steps":
        """Without the time steps at which no trajectory is valid."""
        length = max(int(self.valid.any(1).sum()), 1)
        return Steps(self.slots[: length + 1], *(array[:length] for array in self[1:]))


class Store(Stateful):
    """A row is an observation and, once `has_action` is set, the action taken there and what it paid.

    An episode's last observation has a row of its own, and so has each lane's newest. Neither has an action,
    which is all that it takes to stop a trajectory at an episode's end and at the write position.

    A row's id is `lane + lanes × (rows that the lane has written before)`. Ids only grow, the next step of an
    episode is `id + lanes`, and the row lies in slot `id % size` until the ring comes round.
    """

    state_fields: ClassVar[dict[str, str]] = {
        **{name: name for name in ("newest", "episode_start", "steps", "age", "obs", "columns")},
        **{name: name for name in ("action", "reward", "raw_reward", "terminal", "terminated")},
        "open": "awaiting_action",
        "acted": "has_action",
    }

    def __init__(
        self,
        capacity: int,
        lanes: int,
        obs_specs: Sequence[Spec],
        columns: Mapping[str, Spec] | None = None,
        *,
        action: Spec = ((), np.int32),
        frame_stack: int | str = "auto",
        chroma: Sequence[int] = (),
        device: torch.device | None = None,
    ) -> None:
        """`columns` are further values that the caller keeps for each row. `device` holds the observations.

        `chroma` says how many of each observation's last planes are no part of its stack.
        """
        self.lanes, self.rows = lanes, math.ceil(capacity / lanes)
        self.size = size = self.rows * lanes
        columns = columns or {}
        pieces = [_pieces(spec, planes, frame_stack) for spec, planes in zip_longest(obs_specs, chroma, fillvalue=0)]
        frames = [(shape[once:], kind) for leaf in pieces for shape, kind, once in leaf]
        least = [least_bytes(*frame, device) for frame in frames]
        other_bytes = 19 + _bytes(action) + sum(map(_bytes, columns.values()))
        on_host = other_bytes if device is None else 0
        require_memory(size * (sum(least) + on_host), capacity, device, size * (sum(map(_bytes, frames)) + on_host))

        def column(shape: tuple[int, ...], kind: Any, once: bool) -> FrameColumn:
            others = other_bytes + sum(least) - least_bytes(shape[once:], kind, device)
            return FrameColumn(shape, kind, size, lanes, once, device, reserved=size * others)

        made = [[column(*piece) for piece in leaf] for leaf in pieces]
        self.obs: list[Any] = [leaf[0] if len(leaf) == 1 else ColourColumn(*leaf) for leaf in made]
        self.columns = {name: np.zeros((size, *shape), dtype) for name, (shape, dtype) in columns.items()}
        self.action: np.ndarray = np.zeros((size, *action[0]), action[1])
        self.reward: np.ndarray = np.zeros(size, np.float32)  # as it is learned from
        self.raw_reward: np.ndarray = np.zeros(size, np.float32)  # as the environment paid it
        self.terminated = np.zeros(size, bool)
        self.clip_previous_reward = False
        self.terminal = np.zeros(size, bool)  # no bootstrap after this step; a lost life may set it mid-episode
        self.has_action = np.zeros(size, bool)
        self.age = np.zeros(size, np.int32)  # steps since the episode began
        self.history = max((column.history for column in self.obs), default=0)
        self.lane_ids = np.arange(lanes)
        self.newest = self.lane_ids - lanes
        self.episode_start = self.lane_ids.copy()
        self.awaiting_action = np.zeros(lanes, bool)  # whether the lane's newest row awaits an action
        self.steps = 0  # transitions ever stored

    def __len__(self) -> int:
        """The number of transitions held."""
        return int(np.count_nonzero(self.has_action))

    @property
    def newest_slots(self) -> np.ndarray:
        return self.newest % self.size

    @property
    def extent(self) -> int:
        """Slots from here on have never been written."""
        return min(int(self.newest.max()) // self.lanes + 1, self.rows) * self.lanes

    @property
    def wrapped(self) -> bool:
        return bool(self.newest.max() >= self.size)

    def add_column(self, name: str, spec: Spec) -> None:
        """Keep one more value for each row."""
        require_memory(self.size * _bytes(spec), self.size, None, self.size * _bytes(spec))
        self.columns[name] = np.zeros((self.size, *spec[0]), spec[1])

    def oldest_id(self, margin: int = 0) -> np.ndarray:
        """For each lane, the first id that is still held along with the `margin` rows before it."""
        oldest = self.newest - (self.size - self.lanes)
        return np.where(oldest > self.lane_ids, oldest + margin * self.lanes, self.lane_ids)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """Whether the observations of these rows can be read."""
        lanes = ids % self.lanes
        return (ids >= self.oldest_id(self.history)[lanes]) & (ids <= self.newest[lanes])

    def ids_of(self, slots: np.ndarray) -> np.ndarray:
        newest = self.newest[slots % self.lanes]
        return newest - (newest - slots) % self.size

    def changed(self, obs: Arrays) -> np.ndarray:
        """The lanes in mid-episode where `obs` is not the observation that the last step led to."""
        differs = np.zeros(self.lanes, bool)
        for column, values in zip(self.obs, obs):
            differs |= column.differs_from_last(values)
        return differs & self.awaiting_action

    def begin_step(self, obs: Arrays) -> np.ndarray:
        """Make `obs` each lane's newest row, and say in which lanes it begins an episode.

        In mid-episode it takes the place of what the last step led to, so an action is kept with what it answered.
        """
        if np.count_nonzero(changed := self.changed(obs)):
            lanes = np.flatnonzero(changed)
            for column, values in zip(self.obs, obs):
                column.rewrite(lanes, self.newest_slots[lanes], values[lanes])
        begins = ~self.awaiting_action
        if np.count_nonzero(begins):
            lanes = np.flatnonzero(begins)
            self._append(lanes, tuple(values[lanes] for values in obs), None)
            self.episode_start[lanes] = self.newest[lanes]
            self.awaiting_action[lanes] = True
        return begins

    def add(
        self,
        action: np.ndarray,
        reward: np.ndarray,
        terminal: np.ndarray,
        ended: np.ndarray,
        next_obs: Arrays,
        idle: np.ndarray | None = None,
        *,
        raw_reward: np.ndarray | None = None,
        terminated: np.ndarray | None = None,
    ) -> None:
        """Record one step from each lane's newest row. `idle` lanes made none, and start afresh.

        `raw_reward` and `terminated` are the environment's own, where they differ from what is learned from.
        """
        lanes: Any = _ALL
        if idle is not None:
            lanes, ended = np.flatnonzero(~idle), ended | idle
            next_obs = tuple(values[lanes] for values in next_obs)
        slots = self.newest[lanes] % self.size
        if len(slots):
            self.action[slots] = action[lanes]
            self.reward[slots] = reward[lanes]
            self.raw_reward[slots] = (reward if raw_reward is None else raw_reward)[lanes]
            self.terminal[slots] = terminal[lanes]
            self.terminated[slots] = (terminal if terminated is None else terminated)[lanes]
            self.has_action[slots] = True
            self._append(lanes, next_obs, self.age[slots] + 1)
        self.awaiting_action = ~ended
        self.steps += len(slots)

    def add_episode(
        self, lane: int, obs: Arrays, steps: Mapping[str, np.ndarray], gaps: np.ndarray | None = None
    ) -> np.ndarray:
        """Write T + 1 observations and the T `steps` between them, by attribute, into one lane. Returns their ids.

        An episode that was under way in that lane counts as truncated. `gaps` marks steps that only lead from one
        episode's end to another's start.
        """
        count = len(steps["action"])
        ids = self.newest[lane] + self.lanes * np.arange(1, count + 2)
        slots, lanes, index = ids % self.size, np.full(count + 1, lane), np.arange(count + 1)
        is_last = np.append(np.zeros(count, bool) if gaps is None else gaps, True)
        age = index - np.maximum.accumulate(index * np.roll(is_last, 1))
        for column, values in zip(self.obs, obs):
            at_once = count + 1 if values.ndim <= 2 else 1  # a frame may be stored by how it follows the last
            for rows in (slice(first, first + at_once) for first in range(0, count + 1, at_once)):
                column.write(lanes[rows], slots[rows], values[rows], first=age[rows.start] == 0)
        for name, values in steps.items():
            getattr(self, name)[slots[:-1]] = values
        self.age[slots] = age
        self.has_action[slots] = ~is_last
        self.episode_start[lane], self.newest[lane], self.awaiting_action[lane] = ids[-1 - age[-1]], ids[-1], False
        self.steps += int(np.count_nonzero(~is_last))
        return ids

    def read_trajectory(self, starts: np.ndarray, length: int) -> Steps:
        """The next `length` steps from each of the rows `starts`, as far as its episode is stored."""
        slots, valid = kernels.steps.follow(np.ascontiguousarray(starts, np.int64), self.has_action, self.lanes, length)
        return self.steps_at(slots, valid)

    def steps_at(self, slots: np.ndarray, valid: np.ndarray) -> Steps:
        taken = slots[:-1]
        return Steps(slots, valid, self.action.take(taken, 0), self.reward.take(taken, 0), self.terminal.take(taken))

    def read(self, slots: np.ndarray) -> tuple[Any, ...]:
        return tuple([column.read(slots) for column in self.obs])

    def previous(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The action and reward that led to each row: −1 and 0 at an episode's start."""
        before, started = (slots - self.lanes) % self.size, self.age[slots] > 0
        reward = self.raw_reward[before] * started
        return np.where(started, self.action[before], -1), np.sign(reward) if self.clip_previous_reward else reward

    def _append(self, lanes: Any, obs: Arrays, age: np.ndarray | None) -> None:
        self.newest[lanes] += self.lanes
        slots = self.newest[lanes] % self.size
        self.has_action[slots] = False
        self.age[slots] = 0 if age is None else age
        for column, values in zip(self.obs, obs):
            column.write(lanes, slots, values, first=age is None)


def _pieces(spec: Any, chroma: Any, frame_stack: int | str) -> list[tuple[tuple[int, ...], Any, bool]]:
    """The shape and dtype of each column that an array is kept in, and whether that may be a stack of frames."""
    shape, kind = spec
    if not chroma:
        return [(shape, kind, may_be_stacked(shape, frame_stack))]
    return [*_pieces(((shape[0] - chroma, *shape[1:]), kind), 0, frame_stack), ((chroma, *shape[1:]), kind, False)]


def _bytes(spec: Spec) -> int:
    return math.prod(spec[0]) * np.dtype(spec[1]).itemsize
