"""What a planner is."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from backtrail.base.observations import Arrays
from backtrail.explorers.base import Decision
from backtrail.learners.part import Part
from backtrail.learners.results import UpdateResult
from backtrail.nn.network import AnyArray
from backtrail.replay.replay import Outcome, Replay
from backtrail.replay.store import Spec


class Situation(NamedTuple):
    """Where an actor's B environments are. `obs` has an array [B, ...] for each array of an observation, as stored.

    `q` [B, A] and `embedding` are the network's. `last_action` is −1 at an episode's start, where `last_reward` is 0.
    `mask` marks the legal actions, or is None. `training` is false in evaluation. `plans` is from `new_plans`.
    """

    obs: Arrays
    q: np.ndarray
    embedding: AnyArray
    last_action: np.ndarray
    last_reward: np.ndarray
    mask: np.ndarray | None
    training: bool
    plans: Any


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
    that knows anything yet, those are None and there are no trajectories. The `reason` for the action is "reward" if
    it had the highest value, "explore" if the planner chose it to reach something untried, or else "random".
    """

    action: int
    network_values: np.ndarray
    planned_values: np.ndarray | None
    values: np.ndarray
    trajectories: list[Trajectory]
    reason: str


class Planner(Part):
    """Adjusts the values that a Q-agent acts on. Subclass it and write `values`. All else is optional.

    Like any part, it is given each stored `Step` if it has an `on_step(step)`.
    """

    reads_open_rows = False  # whether evaluation and saving need the rows that await an action to be valued

    def values(self, situation: Situation) -> np.ndarray | None:
        """The planned values [B, A] in this `situation`, in reward units, or None to leave the network's."""
        raise NotImplementedError

    def share(self, situation: Situation) -> float | np.ndarray:
        """How much of `memory_weight` its values have earned in this `situation`: from 0 to 1, or one each, [B, 1]."""
        return 1.0

    def lead(self, decision: Decision, plans: Any) -> Decision:
        """The `decision` to act on in training, once the explorer has chosen. `plans` are from `new_plans`."""
        return decision

    def trajectories(self, plans: Any, lane: int) -> list[Trajectory]:
        """For `agent.explain`: the remembered steps behind the last values of the environment `lane` of `plans`."""
        return []

    def statistics(self, plans: Any) -> list[tuple[str, float]]:
        """Names and values to log. `plans` are the training actor's."""
        return []

    def new_plans(self, lanes: int) -> Any:
        """What to keep for one actor alone, in its `lanes` environments. Each evaluation has an actor of its own."""

    def attach(self, replay: Replay) -> None:
        """Called when `replay` has a new, empty store."""

    def on_update(self, result: UpdateResult) -> None:
        """Called with the `result` of each update."""

    # The built-in planners keep their memory in replay's own rows, through these.

    def saved_memory(self) -> dict[str, Any] | None:
        return None  # what memory.pt holds. A planner of the user's own is saved as their other parts are.

    def load_memory(self, saved: dict[str, Any] | None) -> None:
        pass  # plan on this until training has steps of its own

    def store_columns(self) -> dict[str, Spec]:
        return {}

    def go_on(self, plans: Any, other: Any, has_acted: bool) -> None:
        pass  # let new `plans` look on from where an actor's are. If that `has_acted`, its step is not yet observed.

    def has_frames(self) -> bool:
        return True  # whether the ids that it remembers are those of today's replay

    def on_rows(self, slots: np.ndarray, q: np.ndarray, embedding: AnyArray) -> None:
        pass  # the network has valued these rows, outside acting

    def on_outcome(self, outcome: Outcome) -> None:
        pass  # a step of every environment has been stored

    def on_terminated(self, slots: np.ndarray) -> None:
        pass  # these rows are the last of episodes that terminated

    def on_first_scale(self, reward_scale: float) -> None:
        pass  # the network's values so far were in units of 1, for want of any reward, and now are in these


def of_this_method(saved: dict[str, Any] | None, fits: bool) -> dict[str, Any] | None:
    if saved and not fits:
        warnings.warn("The saved memory is another planner's, so planning starts afresh.", stacklevel=2)
    return saved if fits else None
