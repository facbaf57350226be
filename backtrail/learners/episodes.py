"""An on-policy update's data: as it was collected, and as a loss gets it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from backtrail.base.errors import UsageError, did_you_mean
from backtrail.base.observations import Arrays
from backtrail.nn.cores import Previous, State
from backtrail.nn.network import Obs
from backtrail.replay.batch import weighted_sum
from backtrail.replay.tape import rounded_up

LEAST_TAPE = 64


class Episodes(NamedTuple):
    """Flat columns with a row for each step. `order` lists the episodes' rows end to end, and `lengths` parts them.

    An episode that an update cuts in two is an episode in each of the two batches.
    """

    t: int  # the step of the update
    order: np.ndarray
    lengths: np.ndarray
    state: np.ndarray  # [episodes, S]: the recurrent state at each one's start
    obs: Arrays
    columns: dict[str, np.ndarray]  # the user's own
    action: np.ndarray
    legal: np.ndarray
    previous_action: np.ndarray
    previous_reward: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    baseline: np.ndarray  # the learned value when the step was taken, in reward units
    bootstrap: np.ndarray  # the same for the observation after a truncated episode's last step; otherwise 0
    output: Any = None  # A2C and PPO: what the network gave when the step was taken
    is_context: Any = None  # A2C and PPO: whether an earlier update has learned from the step
    state_before: Any = None  # A2C and PPO: the recurrent state that it was given

    @property
    def is_new(self) -> np.ndarray:
        """For each row, whether it is to be learned from."""
        return np.ones(len(self.reward), bool) if self.is_context is None else ~self.is_context

    @property
    def starts(self) -> np.ndarray:
        """Where in `order` each episode begins."""
        return self.lengths.cumsum() - self.lengths

    @property
    def age(self) -> np.ndarray:
        """For each step in `order`, how many came before it in its episode."""
        return np.arange(len(self.order)) - self.starts.repeat(self.lengths)

    @property
    def left(self) -> np.ndarray:
        """For each step in `order`, how many its episode has left, itself included."""
        return self.lengths.repeat(self.lengths) - self.age

    @property
    def by_age(self) -> np.ndarray:
        """Places in `order`: all first steps, then all second ones, and so on."""
        return self.age.argsort(kind="stable")

    @property
    def rows(self) -> np.ndarray:
        """`rows[t, i]` is step t of episode i, where `valid[t, i]`. Both are padded to the longest episode."""
        return self.windows(self.starts, self.lengths)[0]

    @property
    def valid(self) -> np.ndarray:
        return self.windows(self.starts, self.lengths)[1]

    def windows(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows [T, windows] for these `lengths` from the places `starts` in `order`, and where they are valid."""
        time = np.arange(lengths.max())[:, None]
        valid = time < lengths
        return self.order[(starts + time) * valid] * valid, valid

    def tape(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same windows end to end: rows [T, 1], where they are to be learned from, and where a window begins."""
        firsts, time = lengths.cumsum() - lengths, np.arange(rounded_up(total := int(lengths.sum()), LEAST_TAPE))
        rows = self.order[np.resize(time[:total] + (starts - firsts).repeat(lengths), len(time))]
        first = np.zeros(len(time), bool)
        first[firsts] = True
        return rows[:, None], (self.is_new[rows] & (time < total))[:, None], first[:, None]

    def observations(self, rows: np.ndarray) -> Arrays:
        return tuple(x.take(rows, 0) for x in self.obs)


class Estimates(NamedTuple):
    """What is worked out once for a rollout. The arrays have a number for each of its rows."""

    advantage: np.ndarray
    value_target: np.ndarray  # in the critic's standard units
    old_log_prob: np.ndarray | None = None
    statistics: Mapping[str, float] = {}


@dataclasses.dataclass
class Minibatch:
    """The `rows` [T, B] of a rollout's `episodes` that one backward pass learns from, where they are `valid`."""

    t: int
    episodes: Episodes
    estimates: Estimates
    rows: np.ndarray
    valid: np.ndarray
    first: np.ndarray | None = None  # where windows begin, if they lie end to end

    def __post_init__(self) -> None:
        self.length, self.size = self.shapes = self.rows.shape


class PolicyBatch(NamedTuple):
    """What an on-policy agent's auxiliary loss gets as its `batch`: `length` (T) steps of B episodes, as tensors.

    `action`, `reward`, `terminal`, `valid`, `advantage` and `value_target` are [T, B]. A feed-forward agent's steps
    are side by side, with T = 1. `share` is the number of these steps for each episode of REINFORCE's update.
    A2C and PPO also have each action's `old_log_prob`, under the policy that took it.
    """

    length: int
    obs: Obs
    state: State | None
    previous: Previous
    action: Tensor
    legal: Tensor
    reward: Tensor
    terminal: Tensor
    valid: Tensor
    advantage: Tensor
    value_target: Tensor
    columns: dict[str, Tensor]
    share: float
    old_log_prob: Any = None
    log_ratio: Any = None  # PPO, where training adds noise: how far the policy has moved, measured without it

    def mean(self, losses: Tensor) -> Tensor:
        """The mean of `losses` [T, B] over the valid steps."""
        return weighted_sum(losses, self.valid / self.valid.sum())

    def column(self, name: str) -> Tensor:
        """[T, B, ...]: your own column of this `name`."""
        if name not in self.columns:
            raise UsageError(f"There is no column {name!r}.{did_you_mean(name, self.columns)} Store it with columns=.")
        return self.columns[name]


class PolicyValues(NamedTuple):
    """What it gets as its `values`: the `output` and `embedding`, and each step's `log_prob` and `entropy`."""

    output: Tensor
    embedding: Tensor
    log_prob: Tensor
    entropy: Tensor

    @property
    def online(self) -> "PolicyValues":
        """Itself, so that a loss on `values.online.embedding` serves every agent."""
        return self
