"""Finding the runs and logs under some paths, each once."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from backtrail.base.errors import NotFoundError, UsageError
from backtrail.base.files import TUNING
from backtrail.base.outputs import RUN_LOGS, is_run, run_that_owns
from backtrail.report.foreign import read_curves

Paths = str | os.PathLike | Iterable[str | os.PathLike]
_OUR_TABLES = (b"Environment,Agent,", b"Agent,", b"epsilon,mean,", b"temperature,mean,")  # how their exports begin


def find_sources(paths: Paths) -> list[Path]:
    """Each is a folder that is one run, or a log file."""
    found: dict[str, Path] = {}
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise NotFoundError(f"{path} does not exist. Give a run folder, a log file, or a folder of them.")
        owner = run_that_owns(path)
        if owner and not (path.name in RUN_LOGS or path.suffix == ".csv" or is_run(path)):
            sources = [owner]  # such as its final/ or its config.json
        else:
            sources = [path] if path.is_file() else _search(path)
        for source in sources:
            found.setdefault(os.path.realpath(source), source)
    if not found:
        raise UsageError("There is nothing to plot. Give at least one run folder or log file.")
    return _joined(found)


def _joined(found: dict[str, Path]) -> list[Path]:
    """A run that is reached both whole and through a log, or through two of its logs, is read whole and once."""
    homes = {real: str(Path(real).parent) if _is_part(Path(real)) else real for real in found}
    counts, joined = Counter(homes.values()), {}
    for real, path in found.items():
        home = homes[real]
        is_whole = home != real and counts[home] > 1 and (home in found or is_run(Path(home)))
        joined[home if is_whole else real] = found.get(home, Path(home)) if is_whole else path
    return list(joined.values())


def _is_part(path: Path) -> bool:
    return path.is_file() and (path.name in RUN_LOGS or path.name == "progress.csv" or path in monitors(path.parent))


def is_ours(folder: Path) -> bool:
    """Whether its config.json is Backtrail's, whole or damaged. Other libraries write one too."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except OSError:
        return False
    except ValueError:
        return True
    return not isinstance(config, dict) or bool(config.keys() & {"format", "env_options"})


def monitors(folder: Path) -> list[Path]:
    """Stable-Baselines3's logs of one run's environments."""
    return sorted(path for path in folder.glob("*.monitor.csv") if path.name.split(".")[0].isdigit())


def _search(root: Path) -> list[Path]:
    """Folders that are one run each, and other logs. Files with unusual names count only where there is neither."""
    usual: list[Path] = []
    others: list[Path] = []
    for folder, files in _walk(root):
        if is_run(folder) and is_ours(folder):
            usual.append(folder)
        elif any(part.startswith(".") for part in folder.relative_to(root).parts):
            continue  # an editor's or a tool's copies
        elif (folder / "episodes.csv").is_file() or monitors(folder)[1:]:
            usual.append(folder)
        else:
            logs = [path for path in files if path.name.lower().endswith(("scores.txt", "monitor.csv", "progress.csv"))]
            rest = [path for path in files if path.suffix.lower() in (".csv", ".tsv", ".txt") and path not in logs]
            if any(path.name.lower() in ("monitor.csv", "0.monitor.csv") for path in logs):  # one run, logged twice
                logs = [path for path in logs if path.name.lower() != "progress.csv"]
            known = [path for path in rest if _is_readable(path)] if not logs or folder == root else []
            usual += logs + [path for path in files if _is_dopamine(path)] + known
            others += [path for path in rest if path not in known]
    if not usual and not others:
        raise NotFoundError(
            f"{root} holds no run folder and no log. Give a run folder, a log file, or a folder of them."
        )
    return usual or others


def _walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder once, however links lead to it, with its files. A study's trials are not among its runs."""
    seen = set()
    for name, folders, names in os.walk(root, followlinks=True):
        folder, real = Path(name), os.path.realpath(name)
        is_trials = folder != root and folder.name == TUNING and any(folder.glob("*/arm.json"))
        if real in seen or is_trials or "pyvenv.cfg" in names or {"HEAD", "config"} <= set(names):
            folders.clear()
            continue
        seen.add(real)
        folders.sort(key=lambda name: ((folder / name).is_symlink(), name))
        files = (folder / name for name in sorted(names) if not name.startswith((".", "~$")))
        yield folder, [path for path in files if path.is_file()]


def _start_of(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(300)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def _is_dopamine(path: Path) -> bool:
    return path.suffix.lower() == ".json" and b'"iteration"' in _start_of(path).lower()


def _is_readable(path: Path) -> bool:
    try:
        return any(len(curve.x) for curve in read_curves(path))
    except UsageError as error:
        if path.suffix != ".txt" and not _start_of(path).startswith((*_OUR_TABLES, b"label,run,")):
            warnings.warn(f"Left out: {error}", stacklevel=2)
        return False
