"""Starting an agent from another's weights, with all that they need to mean what they meant there."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from backtrail.agents import saving
from backtrail.agents.description import require_same_outputs
from backtrail.agents.migrations import split_units, upgraded_units
from backtrail.base.errors import NotFoundError, UsageError
from backtrail.base.files import surviving_folder
from backtrail.loops.base import Loop
from backtrail.nn.network import Network
from backtrail.settings.identity import upgraded


class Source(NamedTuple):
    """The agent to start from: its `description`, and what it saves, by the name of the file."""

    description: Mapping[str, Any]
    files: Mapping[str, Any]


def read(run: str | os.PathLike) -> Source:
    """A run folder's final/, or a saved agent."""
    is_run = Path(run, "config.json").exists()
    if is_run and not surviving_folder(Path(run, "final").absolute()).exists():
        raise NotFoundError(f"{run} has not finished. Give its best/ folder, or the agent that bt.load opens from it.")
    saved = saving.read(Path(run, "final") if is_run else run, ["model", "units", "policy_extras", "memory"])
    return Source(saved.description, saved.files)


def take_weights(loop: Loop, ours: Mapping[str, Any], source: Source, only: str | None, freeze: bool) -> None:
    """`ours` describes the agent that takes them. Nothing changes unless all that is to be taken fits."""
    network, theirs = loop.network, source.description
    model = network.model
    if loop.clock.t:
        raise UsageError("This agent has trained already, and init_from is for a new one. Make one, or use load.")
    if only and not hasattr(model, "torso"):
        raise UsageError("This agent's network has no torso. Leave only out, or pass model=bt.nn.Torso(module).")
    has_other_actions = bool(theirs) and theirs["action_space"] != ours["action_space"]
    is_whole = not (only or (has_other_actions and hasattr(model, "torso")))
    if theirs and is_whole:
        require_same_outputs(theirs, ours)

    wanted, given, units = model.state_dict(), source.files["model"], source.files.get("units", {})
    if model is network:
        (_, wanted), (units, given) = split_units(wanted), split_units(given)
    if not is_whole:
        wanted, given = ({key: x for key, x in side.items() if key.startswith("torso.")} for side in (wanted, given))
    if not wanted:
        raise UsageError("Only the torso can be taken, and this agent's has no weights. Start from one like this one.")
    saving.require_fit(wanted, given, "The agent to start from")
    units = _fitting_units(units, network, is_whole)
    if freeze and all(name in wanted for name, _ in model.named_parameters()):
        raise UsageError("freeze=True would leave nothing to train. Add only='torso'.")

    model.load_state_dict(given, strict=False)
    network.units.load_state_dict(units)
    network.units.inherit(frozen=freeze)
    saving.freeze(model, wanted if freeze else ())
    if is_whole:
        _take_the_rest(loop, ours, source)
    loop.learner.sync_target()


def _fitting_units(theirs: Mapping[str, Any], network: Network, is_whole: bool) -> dict[str, Any]:
    """A torso needs the statistics of its inputs. A whole network needs the reward scale too."""
    ours, theirs = network.units.state_dict(), upgraded_units(theirs, network.units)
    for key in theirs.keys() - ours.keys():
        if key.endswith(".gain") and (key.startswith("inputs.") or (theirs[key] != 1).any()):
            raise UsageError("These weights were trained on normalised inputs. Pass normalize_observations=True.")
        if key == "rewards" and is_whole and network.reads_previous and theirs[key][0] != 1:
            raise UsageError("These weights read normalised rewards. Pass normalize_returns=True.")
    found = {key: x if key.startswith("reward") and not is_whole else theirs[key] for key, x in ours.items()}
    saving.require_fit(ours, found, "The agent to start from")
    return found


def _take_the_rest(loop: Loop, ours: Mapping[str, Any], source: Source) -> None:
    """A policy's spread and its critic, and a planner's memory, where this agent has the like."""
    if extras := loop.saved_modules().get("policy_extras"):
        wanted, given = extras.state_dict(), source.files.get("policy_extras", {})
        is_alike = {key: x.shape for key, x in wanted.items()} == {key: x.shape for key, x in given.items()}
        has_baseline = [side.get("agent") == "reinforce" for side in (ours, source.description)]
        if not is_alike or has_baseline[0] != has_baseline[1]:  # which is in other units than a critic
            given = {key: x for key, x in given.items() if key == "log_std"}
        extras.load_state_dict(given, strict=False)
    loop.network.units.loaded_gap_share = source.description.get("settings", {}).get("advantage_learning", 0.0)
    if "memory" in source.files and _planner_of(source.description) == _planner_of(ours):
        loop.load_extras({"memory": source.files["memory"]})


def _planner_of(description: Mapping[str, Any]) -> str:
    return upgraded(description)["parts"].get("planner", "none")
