"""A saved agent: PFRL's files, with agent.json and EVA's memory.pt beside them."""

import os
import pickle
import zipfile
import zlib
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from backtrail.agents.description import require_same_outputs
from backtrail.agents.migrations import with_units
from backtrail.base.errors import NotFoundError, StorageError, UsageError
from backtrail.base.files import FORMAT, atomic_file, read_json, surviving_folder, write_json
from backtrail.loops.base import Loop
from backtrail.settings.fields import leaves

_DECAY = "optimization.lr_decay_steps"


class SavedAgent(NamedTuple):
    folder: Path
    description: dict[str, Any]  # empty for a folder that PFRL wrote
    files: dict[str, Any]  # by name, without .pt


def files_of(loop: Loop) -> dict[str, Any]:
    """What a saved agent holds, by the name of the file."""
    extras = loop.saved_extras()
    files = {name: module.state_dict() for name, module in loop.saved_modules().items()}
    return files | {"optimizer": loop.gradient_step.optimizer.state_dict(), **extras}


def save(loop: Loop, dirname: str | os.PathLike, description: Mapping[str, Any]) -> None:
    files = files_of(loop)
    for name, content in files.items():
        with atomic_file(Path(dirname, f"{name}.pt")) as file:
            torch.save(content, file)
    counters = {"t": int(loop.clock.steps), "updates": loop.gradient_step.count, "clock": loop.clock.state_dict()}
    more = {"frozen": frozen(loop.network.model), "files": list(files)}
    write_json(Path(dirname, "agent.json"), {"format": FORMAT, **description, **counters, **more})


def load(loop: Loop, dirname: str | os.PathLike, ours: Mapping[str, Any], lacks_optimizer: bool) -> dict[str, Any]:
    """Returns the saved description. `ours` is that of the agent that takes the weights."""
    modules, clock = loop.saved_modules(), loop.clock
    folder, described, files = read(dirname, [*modules, "units", "optimizer", "memory", "parts", "lr_factor"])
    weights = with_units({name: files[name] for name in (*modules, "units") if name in files}, loop)
    for name in weights:  # check all before changing any
        require_fit(modules[name].state_dict() if name in modules else {}, weights[name], folder / f"{name}.pt")
    if described:
        require_same_outputs(described, ours)
    for name in weights:
        modules[name].load_state_dict(weights[name])
    if "optimizer" in files and not lacks_optimizer:
        loop.gradient_step.load_optimizer(files["optimizer"], keep_settings=True)
    clock.load_state_dict({**clock.state_dict(), "steps": described.get("t", clock.steps)} | described.get("clock", {}))
    if described and has_new_schedules(described["settings"], ours["settings"]):
        clock.run_length = None
    loop.gradient_step.count = described.get("updates", loop.gradient_step.count)
    loop.network.units.loaded_gap_share = described.get("settings", {}).get("advantage_learning", 0.0)
    loop.load_extras(files)
    return described


def observation_shape(described: Mapping[str, Any]) -> list[int]:
    """That of a saved agent or run. Empty unless it is one array."""
    return (described.get("observation_space") or {}).get("shape", [])


def has_new_schedules(saved: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
    """Whether `ours` has one that spreads over the run, and that the `saved` settings lack."""
    before = dict(leaves(saved))
    spanning = [(name, x) for name, x in leaves(ours) if "steps=None" in str(x) or (name, x) == (_DECAY, None)]
    return any(before.get(name, 0) != x for name, x in spanning)


def frozen(model: nn.Module) -> list[str]:
    return [name for name, weight in model.named_parameters() if not weight.requires_grad]


def freeze(model: nn.Module, names: Container[str]) -> None:
    for name, weight in model.named_parameters():
        if name in names:
            weight.requires_grad_(False)


def read(dirname: str | os.PathLike, wanted: Iterable[str]) -> SavedAgent:
    """Those of the `wanted` files that were saved."""
    folder = surviving_folder(Path(dirname).absolute())
    if not (folder / "model.pt").exists():
        raise NotFoundError(f"{folder} holds no model.pt. Give a folder that agent.save wrote, such as a run's final/.")
    description = read_json(folder / "agent.json") if (folder / "agent.json").exists() else {}
    names = ["model", *(description.get("files") or [path.stem for path in folder.glob("*.pt")])]
    return SavedAgent(
        folder, description, {name: _read_checked(folder / f"{name}.pt") for name in wanted if name in names}
    )


def is_sound(folder: Path) -> bool:
    names = read_json(folder / "agent.json", ("files",))["files"]
    return all(zipfile.is_zipfile(path := folder / f"{name}.pt") and _matches_checksums(path) for name in names)


def _read_checked(path: Path) -> Mapping[str, Any]:
    if zipfile.is_zipfile(path) and not _matches_checksums(path):
        raise StorageError(f"{path} is damaged: its checksum does not match. Restore it from a copy.")
    content = read_tensors(path)
    if not isinstance(content, Mapping):
        raise StorageError(f"{path} holds a {type(content).__name__}, not a state dict. Restore it from a copy.")
    return content


def _matches_checksums(path: Path) -> bool:
    """torch.save writes a zip file with checksums, unless told not to, and torch.load does not look at them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return not any(entry.CRC for entry in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError):
        return False


def read_tensors(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise StorageError(f"{path} is damaged, or holds more than tensors, so it was not opened.") from error
    except Exception as error:
        raise StorageError(f"{path} is missing or damaged ({type(error).__name__}). Restore it from a copy.") from error


def require_fit(ours: dict[str, Any], saved: Any, path: object) -> None:
    for key in sorted({*ours, *saved}):
        here, there = (tuple(getattr(side[key], "shape", ())) if key in side else "absent" for side in (ours, saved))
        if here != there:
            raise UsageError(
                f"{path} does not fit this agent's network: {key} is {there} there and {here} here. "
                "Make the agent with the same model and settings, or use bt.load."
            )
