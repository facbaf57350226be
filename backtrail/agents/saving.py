"""A saved agent: PFRL's files, with agent.json and EVA's memory.pt beside them."""

import os
import pickle
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from backtrail.base.errors import NotFoundError, StorageError, UsageError
from backtrail.base.files import FORMAT, atomic_file, read_json, surviving_folder, write_json


class SavedAgent(NamedTuple):
    folder: Path
    description: dict[str, Any]  # empty for a folder that PFRL wrote
    files: dict[str, Any]  # by name, without .pt


def write(dirname: str | os.PathLike, description: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    for name, content in files.items():
        with atomic_file(Path(dirname, f"{name}.pt")) as file:
            torch.save(content, file)
    write_json(Path(dirname, "agent.json"), {"format": FORMAT, **description, "files": list(files)})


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


def require_fit(ours: dict[str, Any], saved: Any, path: Path) -> None:
    for key in sorted({*ours, *saved}):
        here, there = (tuple(getattr(side[key], "shape", ())) if key in side else "absent" for side in (ours, saved))
        if here != there:
            raise UsageError(
                f"{path} does not fit this agent's network: {key} is {there} there and {here} here. "
                "Make the agent with the same model and settings, or use bt.load."
            )
