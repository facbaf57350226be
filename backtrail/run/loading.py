"""Opening a saved agent."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from backtrail import agents
from backtrail.agents.base import Agent
from backtrail.base import spaces
from backtrail.base.errors import NotFoundError, UsageError
from backtrail.base.files import read_json, surviving_folder
from backtrail.base.group import Group
from backtrail.nn.custom import Torso
from backtrail.run.checkpoints import Checkpoints
from backtrail.run.config import arguments_of
from backtrail.settings.fields import merged

AGENTS: dict[str, Any] = {getattr(agents, name).name: getattr(agents, name) for name in agents.__all__}


def load(path: str | os.PathLike, best: bool = False, **overrides: Any) -> Any:
    """The agent of a run folder (`final/`, or `best/` with `best`), or of a folder that `agent.save` wrote.

    A run that has not finished gives the agent of its last checkpoint. `model=` and `explorer=` supply the
    user's own, and any other keyword replaces that setting: `device="cpu"`, `memory_weight=0`.
    """
    root = Path(path).absolute()
    config = read_json(root / "config.json") if (root / "config.json").exists() else None
    if config is not None and config["agent"].startswith("pfrl-"):
        raise UsageError(f"{path} was trained by a PFRL agent. Make that agent, and call its load('{path}/final').")
    folder = surviving_folder(root / ("best" if best else "final") if config or best else root)
    if (folder / "agent.json").exists():
        agent = _make(read_json(folder / "agent.json"), overrides, path)
        agent.load(folder)
        return agent
    state = Checkpoints(root / "checkpoint", Group()).load() if config and not best else None
    if config is None or state is None:
        raise NotFoundError(_why_not(root, folder, best))
    agent = _make(config, overrides, path)
    agent.load_state_dict(state["agent"])
    return agent


def _why_not(root: Path, folder: Path, best: bool) -> str:
    if (folder / "model.pt").exists():
        return f"{folder} has weights but no agent.json. Make an agent with the same model, and call agent.load on it."
    if best and (root / "config.json").exists():
        return f"{root} has no best/, because it has made no evaluation. Leave best out."
    return f"{root} holds no saved agent. Give a run folder, or a folder that agent.save wrote."


def _make(description: dict[str, Any], overrides: dict[str, Any], path: str | os.PathLike) -> Agent:
    if description["agent"] not in AGENTS:
        raise UsageError(f"{path} holds a {description['agent']!r} agent, which this release lacks. Upgrade Backtrail.")
    arguments = merged(arguments_of(description), {k: v for k, v in overrides.items() if v is not None})
    if description["model"].startswith("own") and "model" not in arguments:
        raise UsageError(
            f"{path} was trained with your own model. Give a new one of its kind: bt.load(path, model=...)."
        )
    if description["model"] == "own torso" and isinstance(arguments["model"], nn.Module):
        arguments["model"] = Torso(arguments["model"])
    both = (spaces.from_json(description[name]) for name in ("observation_space", "action_space"))
    return AGENTS[description["agent"]](*both, **arguments)
