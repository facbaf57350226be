"""What a planner is."""

from typing import Any, NamedTuple

import numpy as np

from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful
from backtrail.learners.base import UpdateResult
from backtrail.learners.target import Teacher
from backtrail.nn.network import AnyArray
from backtrail.replay.replay import Replay
from backtrail.replay.store import Spec


class Situation(NamedTuple):
    """Where an actor's B environments are, and what the network makes of that. The last action is −1 at a start."""

    obs: Arrays
    q: np.ndarray
    embedding: AnyArray
    last_action: np.ndarray
    last_reward: np.ndarray


class Trajectory(NamedTuple):
    """Remembered steps that a value was backed up along. Each field has a row for each step.

    `ids` are the steps' ids in replay, and `values` the backed-up values of their `actions`. A step stands for
    `counts` equal ones, whose mean reward is in `rewards`. `observations` are those that the actions were taken at,
    or None if replay no longer has them all, as after `bt.load`.
    """

    ids: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    values: np.ndarray
    counts: np.ndarray
    observations: Any = None


class Explanation(NamedTuple):
    """One environment's last decision: its `action`, and the `network_values`, `planned_values` and `values` [A].

    `values` were acted on. `trajectories` are the remembered steps behind `planned_values`. With no planner, or none
    that knows anything yet, those are None and there are no trajectories.
    """

    action: int
    network_values: np.ndarray
    planned_values: np.ndarray | None
    values: np.ndarray
    trajectories: list[Trajectory]


class Planner(Stateful):
    """Owns its memory, and hears of steps and updates. What one actor has planned is in that actor's `plans`."""

    reads_open_rows = False  # whether evaluation and saving need the rows that await an action to be valued

    def columns(self) -> dict[str, Spec]:
        """What replay must keep for each row."""
        raise NotImplementedError

    def attach(self, replay: Replay) -> None:
        """Replay has a new, empty store."""
        raise NotImplementedError

    def new_plans(self, lanes: int) -> Any:
        raise NotImplementedError

    def go_on(self, plans: Any, other: Any, has_acted: bool) -> None:
        """Let new `plans` look on from where an actor's are. If that `has_acted`, its step is not yet observed."""

    def values(self, plans: Any, situation: Situation, training: bool) -> np.ndarray | None:
        """The planned values [B, A] for one step, or None. In `training`, the situation is replay's newest rows."""
        raise NotImplementedError

    def trajectories(self, plans: Any, lane: int) -> list[Trajectory]:
        """Those behind the last `values` of one environment."""
        raise NotImplementedError

    def has_frames(self) -> bool:
        """Whether the ids that it remembers are those of today's replay."""
        raise NotImplementedError

    def on_rows(self, slots: np.ndarray, q: np.ndarray, embedding: AnyArray) -> None:
        """The network has valued these rows of replay, outside acting."""
        raise NotImplementedError

    def on_terminated(self, slots: np.ndarray) -> None:
        """These rows of replay are the last of episodes that terminated."""

    def on_update(self, result: UpdateResult) -> None:
        """Called after each update."""

    def teacher(self) -> Teacher | None:
        """What gives the learner its planned targets, if anything does."""
        return None

    def statistics(self, plans: Any) -> list[tuple[str, float]]:
        raise NotImplementedError

    def saved_memory(self) -> dict[str, Any] | None:
        """What memory.pt holds."""
        raise NotImplementedError

    def load_memory(self, saved: dict[str, Any] | None) -> None:
        """Plan on this until training has steps of its own."""
        raise NotImplementedError
