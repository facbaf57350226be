"""The settings of the built-in planners, and the defaults that follow from choosing a planner."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from backtrail.base.errors import UsageError
from backtrail.schedules import Linear, Schedule
from backtrail.settings.fields import Settings, setting
from backtrail.settings.resolution import Resolved, Table, Task, name_of

SETTINGS_OF_PLANNER = {
    "GraphPlanner": ("backups", "doubt", "min_repeats", "links", "radius", "explore", "trials", "imitate", "bonus"),
    "TrajectoryPlanner": ("interval", "trajectories", "length", "neighbours", "buffer_size", "values", "key_size"),
}
TRIALS = Linear(0.25, 0.1, steps=60_000)


@dataclass(frozen=True, kw_only=True)
class Planning(Settings):
    """The built-in planners' settings. From `interval` to `key_size`, they are `TrajectoryPlanner`'s."""

    backups: int = setting(500, "Graph: edges backed up a step. A large linked graph gets fewer.", low=0, high=100_000)
    doubt: float = setting(0.2, "Graph: lower the value of an untried action by this share of its size.", low=0, high=1)
    min_repeats: float = setting(0.4, "Graph: plan only while this share of steps reach known states.", low=0, high=1)
    links: int = setting(
        12, "Graph: near steps that are averaged for each action. 0 joins equal states only.", low=0, high=256
    )
    radius: float = setting(0.45, "Graph: how far away a step still counts half.", above=0)
    explore: float | Schedule = setting(
        Linear(0.9, 0.1, steps=60_000),
        "Graph: the share of the steps outside trials that seek novelty, times planning_repeats.",
        low=0,
        high=1,
    )
    trials: float | Schedule = setting(
        TRIALS, "Graph: the share of steps that test plan against network. 0 always trusts the plan.", low=0, high=1
    )
    imitate: float = setting(1.0, "Graph: the weight of the loss by which the network imitates the plan.", low=0)
    bonus: float = setting(
        0.02, "Graph, recurrent: what a view that is new in the episode is worth while exploring, in rewards.", low=0
    )
    interval: int = setting(20, "An environment's own steps between plans.", low=1)
    trajectories: int = setting(10, "Remembered trajectories that each plan follows (M).", low=1)
    length: int = setting(50, "The most steps that a trajectory is followed for.", low=1)
    neighbours: int = setting(5, "Value-buffer rows that are averaged when acting (k).", low=1)
    buffer_size: int = setting(2000, "Rows in each environment's value buffer.", low=1, high=10_000_000)
    values: Literal["stored", "fresh"] = setting("stored", "Q along trajectories: from stored embeddings, or frames.")
    key_size: int | None = setting(64, "Search on this many random projections. None: whole embeddings.", low=1)
    saved_rows: int | None = setting(None, "Save only this many of the newest rows in memory.pt.", low=1)


def with_planner_named(defaults: Mapping[str, Any], given: Mapping[str, Any], preset: str) -> Mapping[str, Any]:
    """The `given` arguments, with the preset's planner in place of "auto". A `memory_weight` alone asks for it too."""
    asked = {**defaults, **given}
    if asked.get("planner", "auto" if asked.get("memory_weight") else None) != "auto":
        return given
    return {**given, "planner": "TrajectoryPlanner" if preset == "paper" else "GraphPlanner"}


def planner_defaults(found: Resolved, preset: str, task: Task, given: Mapping[str, Any]) -> Iterator[Table]:
    """On Atari the graph planner saves no steps, so it is off unless the `given` arguments name it or set it up."""
    planner = name_of(found.choices.get("planner"))
    is_asked_for = given.get("planner", "auto") != "auto" or any(name.startswith("planning") for name in given)
    is_off = planner == "GraphPlanner" and task.is_atari and not is_asked_for
    if planner != "none" and not is_off:
        yield Table("with a planner", {"memory_weight": 0.4 if planner == "TrajectoryPlanner" else 1.0})
    if planner == "TrajectoryPlanner" and preset == "paper":
        yield Table("paper eva", {"planning.values": "fresh", "planning.key_size": None})


def require_planners_own(found: Resolved) -> None:
    """A planner is refused the settings of another."""
    settings, planner = found.settings, name_of(found.choices.get("planner"))
    if not settings.memory_weight:
        return
    if planner == "none":
        raise UsageError("memory_weight is a planner's share of the values, but planner='none'. Leave one out.")
    if planner not in SETTINGS_OF_PLANNER:  # the user's own may wrap or subclass either
        return
    for other, names in SETTINGS_OF_PLANNER.items():
        changed = [name for name in names if getattr(settings.planning, name) != getattr(Planning(), name)]
        if changed and other != planner:
            raise UsageError(
                f"planning.{changed[0]} means nothing to {planner}. Leave it out, or pass planner={other!r}."
            )
