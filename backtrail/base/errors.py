"""The errors that Backtrail raises on purpose. The command line prints each as one line."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class BacktrailError(Exception):
    """A problem whose message names its cause and its fix."""


class UsageError(BacktrailError, ValueError):
    """A setting, argument, space or observation that cannot be used."""


class ProtocolError(UsageError, RuntimeError):
    """Calls to an agent or environment in an order that makes no sense."""


class NonFiniteError(UsageError, FloatingPointError):
    """A NaN or infinite observation, reward, priority or loss."""


class RunExistsError(UsageError, FileExistsError):
    """An output folder that already holds a run."""


class NotFoundError(UsageError, FileNotFoundError):
    """A path that does not hold the run, agent or log that was asked for."""


class StorageError(BacktrailError, OSError):
    """A file that could not be written, or that is damaged."""


class MissingExtraError(BacktrailError, ImportError):
    """An optional dependency that is not installed."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choices. Empty if none is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lowercase, n=3, cutoff=0.55)
    return f" Did you mean {' or '.join(by_lowercase[name] for name in near)}?" if near else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f'Install the {extra} extra: pip install ".[{extra}]" in your Backtrail checkout.'
        ) from error
