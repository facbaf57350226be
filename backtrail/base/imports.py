"""Importing what the user names as `module:Name`. A name that was read from a saved file must never come here."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from backtrail.base.errors import UsageError, did_you_mean


def import_named(module_name: str, whole: str) -> ModuleType:
    """A module that the user has named, by its dotted name or as a .py file. It may be in the current folder."""
    folder = os.getcwd()  # as `python -m` would have it
    if module_name.endswith(".py") and Path(module_name).is_file():
        folder, module_name = str(Path(module_name).absolute().parent), Path(module_name).stem
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        return importlib.import_module(module_name)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot import {module_name!r} for {whole!r}: {error}. Install it, or run from the folder that holds it."
        ) from error


def callable_in(module: ModuleType, name: str) -> Callable[..., Any]:
    found = getattr(module, name, None)
    if not callable(found):
        hint = did_you_mean(name, [*vars(module), *getattr(module, "__all__", ())])
        where = getattr(module, "__file__", None) or "built in"
        raise UsageError(f"The module {module.__name__} ({where}) has no class or function {name!r}.{hint}")
    return found
