"""What a planner is."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from backtrail.base.errors import UsageError
from backtrail.base.observations import Arrays
from backtrail.explorers.base import Decision
from backtrail.learners.part import Part
from backtrail.nn.network import AnyArray


class Situation(NamedTuple):
    """Where an actor's B environments are. `obs` has an array [B, ...] for each array of an observation, as stored.

    `q` [B, A] and `embedding` are the network's. A recurrent agent has its `last_action` and `last_reward`, which are
    −1 and 0 at an episode's start. `mask` marks the legal actions, or is None. `training` is false in evaluation, and
    where it is true these are replay's newest rows. `plans` is from `new_plans`.
    """

    obs: Arrays
    q: np.ndarray
    embedding: AnyArray
    last_action: np.ndarray
    last_reward: np.ndarray
    mask: np.ndarray | None
    training: bool
    plans: Any


class ValuedRows(NamedTuple):
    """Rows of replay by their `slots`, with the network's `q` [N, A] and `embedding` there."""

    slots: np.ndarray
    q: np.ndarray
    embedding: AnyArray


class Trajectory(NamedTuple):
    """Remembered steps that a value was backed up along. Each field has a row for each step.

    `ids` are the steps' ids in replay, and `values` the backed-up values of their `actions`. A step stands for
    `counts` equal ones, whose mean reward is in `rewards`. `observations` are those that the actions were taken at,
    or None if neither replay nor the checkpoint of a loaded run has them all.
    """

    ids: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    values: np.ndarray
    counts: np.ndarray
    observations: Any = None


class Explanation(NamedTuple):
    """One environment's last decision: its `action`, and the `network_values`, `planned_values` and `values` [A].

    `values` were acted on. `trajectories` are the remembered steps behind `planned_values`. Where no plan was used,
    those are None and there are no trajectories. The `reason` for the action is "reward" if it had the highest
    value, "explore" if the planner chose it to reach something untried, or else "random".
    """

    action: int
    network_values: np.ndarray
    planned_values: np.ndarray | None
    values: np.ndarray
    trajectories: list[Trajectory]
    reason: str


class Planner(Part):
    """Adjusts the values that a Q-agent acts on. Subclass it and write `values`. All else is optional.

    It may also listen: `on_step(step)` gets each stored `Step`, `on_update(result)` each `UpdateResult`, and
    `attach(replay)` each new, empty replay. Its `loss`, if it sets one, is added as an auxiliary loss, such as
    `Imitation`. A built-in planner's `memory` is what a saved agent keeps in memory.pt.
    """

    loss: Any = None
    memory: Any = None

    def values(self, situation: Situation) -> np.ndarray | None:
        """The planned values [B, A] in this `situation`, in reward units, or None to leave the network's."""
        raise NotImplementedError

    def lead(self, decision: Decision, plans: Any) -> Decision:
        """The `decision` to act on in training, once the explorer has chosen. `plans` are from `new_plans`."""
        return decision

    def on_rows(self, rows: ValuedRows) -> None:
        """Hear of `rows` of replay outside acting: an episode's last, an added episode's, or the newest so far."""

    def new_plans(self, lanes: int) -> Any:
        """What to keep for one actor alone, in its `lanes` environments. Each evaluation has an actor of its own."""

    def trajectories(self, plans: Any, lane: int) -> list[Trajectory]:
        """For `agent.explain`: the remembered steps behind the last values of the environment `lane` of `plans`."""
        return []

    def statistics(self, plans: Any) -> list[tuple[str, float]]:
        """Names and values to log. `plans` are the training actor's."""
        return []


def checked(planner: Planner, planned: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    if planned is None or (isinstance(planned, np.ndarray) and planned.shape == shape and not np.isnan(planned).any()):
        return planned
    name = type(planner).__name__
    raise UsageError(f"{name}.values must return None, or a NumPy array of shape {shape} with no NaN in it.")


def of_this_planner(saved: dict[str, Any] | None, fits: bool) -> dict[str, Any] | None:
    if saved and not fits:
        warnings.warn("The saved memory is another planner's, so planning starts afresh.", stacklevel=2)
    return saved if fits else None
