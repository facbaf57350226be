"""A saved agent: PFRL's files, with agent.json and EVA's memory.pt beside them."""

import dataclasses
import os
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from backtrail.base import spaces
from backtrail.base.errors import NotFoundError, StorageError, UsageError
from backtrail.base.files import FORMAT, atomic_file, read_json, surviving_folder, write_json
from backtrail.explorers.text import describe
from backtrail.nn.custom import Torso

if TYPE_CHECKING:
    from backtrail.agents.base import Agent


def description_of(agent: "Agent") -> dict[str, Any]:
    """All that is needed to make this agent again, apart from its weights and the user's own parts."""
    model = agent._model_given
    description = {
        "agent": agent.name,
        "preset": agent.preset,
        "model": model if isinstance(model, str) else "own torso" if isinstance(model, Torso) else "own network",
        "given": sorted(agent._arguments),
        "settings": dataclasses.asdict(agent.settings),
        "observation_space": spaces.to_json(agent.observation_space),
        "action_space": spaces.to_json(agent.action_space),
    }
    if hasattr(agent, "explorer"):
        description["explorer"] = describe(agent.explorer) or "own"
    return description


def save(agent: "Agent", dirname: str | os.PathLike) -> None:
    folder, memory = Path(dirname), agent._saved_memory()
    contents = {name: part.state_dict() for name, part in agent._saved_parts().items()}
    contents["optimizer"] = agent.optimizer.state_dict()
    if memory is not None:
        contents["memory"] = memory
    for name, content in contents.items():
        with atomic_file(folder / f"{name}.pt") as file:
            torch.save(content, file)
    counters = {"t": int(agent.t), "updates": agent._stepper.count}
    write_json(folder / "agent.json", {"format": FORMAT, **description_of(agent), **counters, "files": list(contents)})


def load_into(agent: "Agent", dirname: str | os.PathLike) -> None:
    folder, parts = surviving_folder(Path(dirname).absolute()), agent._saved_parts()
    if not (folder / "model.pt").exists():
        raise NotFoundError(f"{folder} holds no model.pt. Give a folder that agent.save wrote, such as a run's final/.")
    described = read_json(folder / "agent.json") if (folder / "agent.json").exists() else {}
    names = described.get("files") or [name for name in (*parts, "optimizer") if (folder / f"{name}.pt").exists()]
    contents = {name: read_tensors(folder / f"{name}.pt") for name in (*parts, "optimizer", "memory") if name in names}
    found = parts.keys() & contents.keys()
    for name in found:  # check all before changing any
        _require_fit(parts[name].state_dict(), contents[name], folder / f"{name}.pt")
    for name in found:
        parts[name].load_state_dict(contents[name])
    if "optimizer" in contents:
        agent._stepper.load_optimizer(contents["optimizer"], keep_settings=True)
    agent.t, agent._stepper.count = described.get("t", agent.t), described.get("updates", agent._stepper.count)
    agent._loaded(found, contents.get("memory"))


def read_tensors(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise StorageError(f"{path} is damaged, or holds more than tensors, so it was not opened.") from error
    except Exception as error:
        raise StorageError(f"{path} is missing or damaged ({type(error).__name__}). Restore it from a copy.") from error


def _require_fit(ours: dict[str, Any], saved: Any, path: Path) -> None:
    for key in sorted({*ours, *saved}):
        here, there = (tuple(getattr(side[key], "shape", ())) if key in side else "absent" for side in (ours, saved))
        if here != there:
            raise UsageError(
                f"{path} does not fit this agent's network: {key} is {there} there and {here} here. "
                "Make the agent with the same model and settings, or use bt.load."
            )
