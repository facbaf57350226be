"""Opening a saved agent."""

import copy
import functools
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from backtrail.agents.base import Agent
from backtrail.agents.description import require_same_outputs
from backtrail.agents.saving import freeze, frozen, has_new_schedules
from backtrail.base import spaces
from backtrail.base.errors import NotFoundError, StorageError, UsageError
from backtrail.base.files import read_json, surviving_folder
from backtrail.base.group import Group
from backtrail.nn.custom import Torso
from backtrail.replay.replay import Replay
from backtrail.settings.fields import leaves, merged
from backtrail.settings.resolution import name_of
from backtrail.storage.checkpoints import Checkpoints, step_of
from backtrail.storage.config import AGENTS, MACHINE_SETTINGS, arguments_of, read_description

# An agent that differs from its checkpoint's only in these can take over its replay.
_KEEP_REPLAY = {
    *("lr", "gamma", "optimization", "update_interval", "target_update_interval", "soft_update_tau", "minibatch_size"),
    *("loss", "double", "advantage_learning", "cvar", "beta", "replay_start_size", "n_step", *MACHINE_SETTINGS),
}


def load(path: str | os.PathLike, best: bool = False, **overrides: Any) -> Any:
    """The agent of the run folder `path` (`final/`, or `best/` with `best`), or of a folder that `agent.save` wrote.

    A run that has not finished, or is being extended, gives the agent of its last checkpoint. The `overrides` supply
    the user's own model and parts again, and replace settings: `device="cpu"`, `memory_weight=0`. Acting needs only
    the model and the head.
    """
    root = Path(path).absolute()
    config = read_json(root / "config.json", ("agent",)) if (root / "config.json").exists() else None
    if config is not None and config["agent"].startswith("pfrl-"):
        raise UsageError(f"{path} was trained by a PFRL agent. Make that agent, and call its load('{path}/final').")
    folder = surviving_folder(root / ("best" if best else "final") if config or best else root)
    described = read_description(folder / "agent.json") if (folder / "agent.json").exists() else None
    checkpoints = Checkpoints(root / "checkpoint", Group())
    state = _newer_state(checkpoints, described) if config and not best else None
    if state is not None:
        with checkpoints.restoring(state):
            return _from_checkpoint(read_description(root / "config.json"), state["agent"], overrides, path)
    if described is None:
        raise NotFoundError(_why_not(root, folder, best))
    agent = _make(described, overrides, path)
    agent.load(folder)
    freeze(agent.model, described.get("frozen", ()))
    if config and getattr(agent.loop, "planner", None):
        agent.earlier_replay = functools.partial(_replay_of, root, overrides, agent.t)  # type: ignore[attr-defined]
    return agent


def _replay_of(root: Path, overrides: dict[str, Any], t: int) -> Replay | None:
    """That of the run's last checkpoint, if this goes on from step `t`. Nothing else of the checkpoint is kept."""
    checkpoints = Checkpoints(root / "checkpoint", Group())
    if checkpoints.newest_step() < t or (state := checkpoints.load()) is None:
        return None
    own = {name: copy.deepcopy(x) for name, x in overrides.items() if name in ("model", "head")}
    without_planner = own | {"planner": "none", "device": "cpu"}
    with checkpoints.restoring(state):
        stored: Any = _make(read_description(root / "config.json"), without_planner, root)
        stored.load_state_dict(state["agent"])
    return stored.replay if stored.replay.lanes else None


def _newer_state(checkpoints: Checkpoints, final: dict[str, Any] | None) -> Any:
    """The last checkpoint's, unless final/ is as new."""
    if final is None:
        return checkpoints.load()
    t = final.get("t", 0)
    if checkpoints.newest_step() <= t:
        return None
    try:
        state = checkpoints.load()
    except StorageError as error:
        warnings.warn(f"{error} The older agent in final/ was loaded instead.", stacklevel=3)
        return None
    return state if state and step_of(state) > t else None


def _from_checkpoint(
    config: dict[str, Any], state: dict[str, Any], overrides: dict[str, Any], path: str | os.PathLike
) -> Agent:
    agent, saved = _make(config, overrides, path), dict(leaves(arguments_of(config)))
    now = dict(leaves(agent.settings.as_json()))
    changed = {name.partition(".")[0] for name in saved.keys() & now.keys() if saved[name] != now[name]}
    if changed <= _KEEP_REPLAY:
        own_groups = [dict(group) for group in agent.optimizer.param_groups]
        require_same_outputs(config, agent.description())
        agent.load_state_dict(state)
        if has_new_schedules(config["settings"], agent.settings.as_json()):
            agent.loop.clock.run_length = None
        if changed & {"lr", "optimization"}:
            for group, own in zip(agent.optimizer.param_groups, own_groups):
                group.update(own)
        return agent
    # Otherwise it gets what it would from a finished run: all but replay.
    stored = _make(config, {name: x for name, x in overrides.items() if name not in changed | {"sampler"}}, path)
    stored.load_state_dict(state)
    with tempfile.TemporaryDirectory() as folder:
        stored.save(folder)
        freeze(agent.model, frozen(stored.model))
        del stored
        agent.load(folder)
    return agent


def _why_not(root: Path, folder: Path, best: bool) -> str:
    if (folder / "model.pt").exists():
        return f"{folder} has weights but no agent.json. Make an agent with the same model, and call agent.load on it."
    if best and (root / "config.json").exists():
        return f"{root} has no best/, because it has made no evaluation. Leave best out."
    return f"{root} holds no saved agent. Give a run folder, or a folder that agent.save wrote."


def _for_planner(description: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The saved arguments. If the overrides choose another planner, what was the saved one's is left out."""
    saved = arguments_of(description)
    if "planning" not in saved:
        return saved
    was, now = name_of(saved["planner"]), name_of(overrides.get("planner") or saved["planner"])
    if was == now == "none" and overrides.get("memory_weight"):
        saved["planner"] = now = "auto"
    if was not in (now, "MissingPart"):
        saved["planning"] = {"saved_rows": saved["planning"]["saved_rows"]}
    if was != now and ("none" in (was, now) or "memory_weight" not in description["given"]):
        del saved["memory_weight"]
    return saved


def _make(description: dict[str, Any], overrides: dict[str, Any], path: str | os.PathLike) -> Agent:
    arguments = merged(_for_planner(description, overrides), {k: v for k, v in overrides.items() if v is not None})
    if description["model"].startswith("own") and "model" not in arguments:
        raise UsageError(
            f"{path} was trained with your own model. Give a new one of its kind: bt.load(path, model=...)."
        )
    if description["model"] == "own torso" and isinstance(arguments["model"], nn.Module):
        arguments["model"] = Torso(arguments["model"])
    both = (spaces.from_json(description[name]) for name in ("observation_space", "action_space"))
    return AGENTS[description["agent"]](*both, **arguments)
