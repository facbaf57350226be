"""The settings and parts of earlier formats, in today's form. The dataclasses state only today's defaults."""

from typing import Any

from backtrail.base.actions import MOST_COMBINATIONS, ActionLayout
from backtrail.base.spaces import from_json
from backtrail.base.text import OWN
from backtrail.settings.common import JOINT_ACTIONS, LISTS_OF_PARTS, AgentSettings
from backtrail.settings.fields import leaves, merged, nested
from backtrail.settings.planning import SETTINGS_OF_PLANNER, Planning
from backtrail.settings.resolution import name_of

# For each setting that an earlier format lacks, the value that does what its releases did.
_BEFORE_FORMAT_2 = {
    "read_as": "shape",
    "optimization.weight_decay": 0.0,
    "noisy": False,
    "noisy_sigma": 0.5,
    "cvar": 1.0,
    "advantage_learning": 0.0,
}
_BEFORE_FORMAT_3 = {
    "normalize_observations": False,
    "fine_resize": False,
    "normalize_returns": False,
    "small_outputs": True,
    "unbounded_from": 1e6,
    "whole_episodes": True,
    "planning.links": 0,
    "planning.explore": 0.0,
    "planning.trials": 0.0,
    "optimization.cuda_graphs": False,
}
_BEFORE_FORMAT_4 = {
    "keep_float64": False,
    "planning.imitate": 0.0,
    "planning.bonus": 0.0,
    "tape_length": None,
    "end_to_end": False,
}
_OLD_PARTS = {"head": "Scalar()", "target": "NStep()"}


def _combinations(space: dict[str, Any]) -> int:
    return ActionLayout(from_json(space)).combinations if space.get("type") in ("MultiDiscrete", "MultiBinary") else 0


def upgraded_description(saved: dict[str, Any], kind: type[AgentSettings]) -> dict[str, Any]:
    """A config.json or agent.json with nothing left for today's presets to decide."""
    defaults = kind().as_json()
    names = dict(leaves(defaults))
    before = _BEFORE_FORMAT_2 | _BEFORE_FORMAT_3 | _BEFORE_FORMAT_4
    if _combinations(saved.get("action_space") or {}) > JOINT_ACTIONS:  # they were always one choice
        before["joint_actions"] = MOST_COMBINATIONS
    old = nested({name: x for name, x in before.items() if name in names})
    parts = {name: [] if name in LISTS_OF_PARTS else _OLD_PARTS.get(name, "none") for name in kind.part_kinds}
    own = {name: OWN if name in saved.get("given", ()) else "none" for name in ("optimizer", "lr_scheduler")}
    settings = merged(merged(defaults, old), saved["settings"])
    settings.pop("reset_parts", None)  # resets now always reach the layers of parts
    if not settings["recurrent"] and settings["core"] == "lstm":  # the default of that time, which had no effect
        settings["core"] = defaults["core"]
    parts = parts | own | saved.get("parts", {})
    if "planning" in settings:
        parts["planner"] = _planner_of(settings, parts["planner"])
        settings["planning"] = _planning_of(settings["planning"], name_of(parts["planner"]))
    return {**saved, "settings": settings, "parts": parts}


def _planner_of(settings: dict[str, Any], part: Any) -> Any:
    """Up to format 3, `planning.method` named a built-in planner. Format 1 had only the published one."""
    if part != "none" or not settings["memory_weight"]:
        return part
    return "GraphPlanner()" if settings["planning"].get("method") == "graph" else "TrajectoryPlanner()"


def _planning_of(saved: dict[str, Any], planner: str) -> dict[str, Any]:
    """A planner that did not run has today's defaults, since those of that time are no part of the agent."""
    kept = {name: x for name, x in saved.items() if name not in ("method", "teach", "min_tries")}
    if planner.startswith(OWN):
        return kept
    unused = [name for other, names in SETTINGS_OF_PLANNER.items() if other != planner for name in names]
    return kept | {name: x for name, x in Planning().as_json().items() if name in unused}
