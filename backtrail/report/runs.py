"""Reading one quantity of each run, ours or another library's, against another."""

import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.base.errors import UsageError
from backtrail.base.files import read_json
from backtrail.base.outputs import RUN_LOGS
from backtrail.envs.games import find_game, frameskip_of
from backtrail.envs.saved import as_trained, saved_options
from backtrail.report.delimited import NotLogged, Table, key_of, read_text
from backtrail.report.events import read_events
from backtrail.report.foreign import Curve, read_curves, read_table
from backtrail.report.formats import say_taken
from backtrail.report.monitors import read_monitors
from backtrail.report.places import Place, place_of, with_suite
from backtrail.report.scalars import read_json_log, read_npz, settings_beside
from backtrail.report.sources import Paths, Source, find_sources, is_ours, is_usual, logs_in
from backtrail.report.splitting import ENVIRONMENTS, HYPERPARAMETER, VARIES

POLICIES = {"greedy": "mean", "stochastic": "stochastic_mean"}  # and their columns of scores.txt
WITHOUT_PLANNING = "greedy_without_planning"
_SCORES = ("min", "max", "mean", "stdev", "stochastic_mean", "stochastic_stdev", "greedy_cut", "stochastic_cut")


@dataclasses.dataclass
class Run:
    source: Path  # its folder or file
    name: str
    label: str
    env: str  # an Atari game's name in any spelling becomes one; empty if the log does not say
    x: np.ndarray
    y: np.ndarray
    episodes: bool  # whether a point is one training episode
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # of our own runs
    evaluations: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # scores.txt's columns, and "x"
    series: str = ""  # what another library calls y
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what another library saved of them
    part: str = ""  # which of a table's runs it is

    @property
    def last(self) -> dict[str, float]:
        """The numbers of its last evaluation."""
        return {key: float(x) for key, column in self.evaluations.items() for x in column[-1:] if np.isfinite(x)}

    @property
    def eval_episodes(self) -> int:
        """0 if it does not say."""
        count = self.config.get("run", {}).get("eval_episodes")
        return int(count) if isinstance(count, int | float) and 0 < count < np.inf else 0


def read_runs(
    paths: Paths,
    x: str = "steps",
    y: str = "return",
    frame_skip: int | None = None,
    group_by: str | Sequence[str] | None = None,
) -> list[Run]:
    """Each path is a run folder, a log file, or a tree of either. `x` and `y` may list several names, with commas.

    `group_by` settles what a log leaves in doubt: which of its columns tell runs apart.
    """
    if frame_skip is not None and (not isinstance(frame_skip, int) or frame_skip < 1):
        raise UsageError(f"frame_skip must be a whole number of at least 1, not {frame_skip!r}.")
    axes = list(itertools.product(*(map(key_of, str(names).split(",")) for names in (x, y))))
    by = [key_of(key) for key in (group_by.split(",") if isinstance(group_by, str) else group_by or ())]
    runs, failures = [], {}
    sources = find_sources(paths)
    for source in sources:
        try:
            runs += _read(source, axes, frame_skip, by)
        except NotLogged as error:
            if not source.is_guess:
                raise
            failures[source.path] = error
    telling = [error for path, error in failures.items() if path.suffix != ".txt"]
    if not runs:
        raise (telling or [*failures.values()])[0]
    for failure in telling:
        warnings.warn(f"Left out: {failure}", stacklevel=2)
    foreign = [run for run in runs if not run.config]
    _drop_measurements(foreign)
    _label_by_place([run for run in runs if not run.label])
    named = {source.path for source in sources if source.label}
    _part_namesakes([run for run in foreign if run.source not in named])
    return runs


def _read(source: Source, axes: list[tuple[str, ...]], frame_skip: int | None, by: Collection[str]) -> list[Run]:
    """From the first of its logs that has one of the `axes`."""
    path, errors = source.path, []
    is_own = path.is_dir() and (is_ours(path) or (path / "episodes.csv").exists())
    logs = logs_in(path) if path.is_dir() and not is_own else [[path]]
    for (x, y), log in itertools.product(axes, logs):
        try:
            runs = [_read_ours(path, x, y, frame_skip)] if is_own else _read_log(path, log, x, y, frame_skip, by)
        except NotLogged as error:
            errors.append(error)
            continue
        if y == "return":
            names = {
                tuple(other): "the event files" if "tfevents" in other[0].name else other[0].name for other in logs
            }
            say_taken(f"{runs[0].series} of {names.pop(tuple(log))}", [f"what {name} has" for name in names.values()])
        return [dataclasses.replace(run, label=source.label or run.label) for run in runs]
    raise errors[0]


def _read_log(source: Path, log: list[Path], x: str, y: str, frame_skip: int | None, by: Collection[str]) -> list[Run]:
    path = log[0]
    if "tfevents" in path.name:
        curves = read_events(log, x, y, by)
    elif path.suffix.lower() in (".npz", ".json", ".jsonl"):
        curves = (read_npz if path.suffix.lower() == ".npz" else read_json_log)(path, x, y, by)
    elif log[1:] and "monitor" in path.name.lower():
        curves = read_monitors(log, x, y, by)
    else:
        curves = read_table(path, read_text(path), x, y, by)
    runs = []
    beside = settings_beside(path) if is_usual(path) and path.name != "info.json" and not is_ours(path.parent) else {}
    elsewhere = next((beside[key] for key in ENVIRONMENTS if isinstance(beside.get(key), str)), _place(source).env)
    for curve in (curve for curve in curves if len(curve.x)):
        name = str(source) + f" ({curve.part})" * bool(curve.part)
        env = with_suite(curve.env or elsewhere, f"{source.absolute()} {list(curve.settings.values())}")
        xs = _in_unit(curve, x, env, frame_skip, source)
        settings = {
            **beside,
            **curve.settings,
            "series": key_of(curve.series),
        }  # training is not pooled with evaluations
        if curve.label:
            settings["agent"] = curve.label
        if find_game(env):  # a game's ids share a panel, but differ in their rules
            settings["env_id"] = env
        said: dict[str, Any] = dict(series=curve.series, settings=settings, part=curve.part)
        runs.append(Run(source, name, curve.label, _env_name(env), xs, curve.y, curve.episodes, **said))
    if not runs:
        raise NotLogged(f"{path} is empty: no row has both {x} and {y}.")
    return runs


def _read_ours(folder: Path, x: str, y: str, frame_skip: int | None) -> Run:
    config = read_json(folder / "config.json") if is_ours(folder) else {}
    played = as_trained(config.get("env"), config)
    skip: float | None = frame_skip
    if x == "frames" and skip is None and played and find_game(played):
        skip = _frame_skip(played, saved_options(config, {"wrappers": []})["env_kwargs"])
    logs = [folder / name for name in RUN_LOGS if (folder / name).exists()]
    texts = {path: read_text(path) for path in logs}  # a run that was killed at its start may have empty ones
    tables = {path: Table(path, text, lambda keys: "steps" in keys) for path, text in texts.items() if text.strip()}
    for table in tables.values():
        if not table.fits:
            raise table.error("is damaged: it has no column for steps", "Restore its first line.")
    for path in texts.keys() - tables.keys():
        warnings.warn(f"{path} is empty, and was left out.", stacklevel=2)

    def points(path: Path, column: str) -> Curve:
        """x may be in another of the run's logs, which is then read at the same steps."""
        if x in ("steps", "frames") or x in tables[path].keys:
            curve = read_curves(path, x, column)[0]
            return curve._replace(x=_in_unit(curve, x, played, skip, folder))
        curve, wanted = read_curves(path, "steps", column)[0], "elapsed" if x == "time" else x
        other = read_curves(path if wanted in tables[path].keys else holder(wanted), "steps", wanted)[0]
        start = [0] * (x == "time")
        if len(curve.x) and not len(other.x):
            raise UsageError(f"{folder} has logged no {wanted} yet. Plot it against steps.")
        if not len(curve.x):
            return curve
        return curve._replace(x=np.interp(curve.x, [*start, *other.x], [*start, *other.y]))

    def holder(column: str) -> Path:
        for path in (path for path, table in tables.items() if column in table.keys):
            return path
        names = dict.fromkeys(name for table in tables.values() for name in table.names)
        raise NotLogged(f"{folder} has no column for {column}. The columns found are: {', '.join(names)}.")

    scores, evaluations = folder / "scores.txt", {}
    if y == "return" and scores in tables and "mean" in tables[scores].keys:
        evaluations = {**_evaluations(tables[scores]), "x": points(scores, "mean").x}
    is_blank = not tables or (evaluations and folder / "episodes.csv" not in tables)
    curve = Curve(np.zeros(0), np.zeros(0), x) if is_blank else points(holder(y), y)
    if not len(curve.x) and evaluations:
        curve = Curve(evaluations["x"], evaluations["mean"], x)
    label = str(config.get("run", {}).get("label") or config.get("agent", ""))
    env = _env_name(played) or _own_env_name(str(config.get("own", {}).get("env_name", "")))
    return Run(folder, str(folder), label, env, curve.x, curve.y, curve.episodes, config, evaluations)


def _evaluations(table: Table) -> dict[str, np.ndarray]:
    columns = table.read(
        ["steps", *(key for key in (*_SCORES, WITHOUT_PLANNING) if key in table.keys)], whole=("steps",)
    )
    rows = np.flatnonzero(np.isfinite(columns["steps"] + columns["mean"]))
    return {key: column[rows[np.argsort(columns["steps"][rows], kind="stable")]] for key, column in columns.items()}


def _in_unit(curve: Curve, x: str, env: str | None, frame_skip: float | None, source: Path) -> np.ndarray:
    """Its x, turned from steps to frames or back if need be."""
    if curve.unit == x:
        return curve.x
    if frame_skip is None and not env:
        raise UsageError(f"{source} counts steps, and does not say how many frames one is. Give --frame-skip.")
    skip = frame_skip or _frame_skip(env, {})
    return curve.x * skip if x == "frames" else curve.x / skip


def _frame_skip(env: str | None, options: dict[str, Any]) -> float:
    """Where the skip is random, its mean."""
    if not env or not find_game(env):
        return 1
    skip = options.get("frameskip", frameskip_of(env))
    return (skip[0] + skip[1] - 1) / 2 if isinstance(skip, list | tuple) else skip


def _env_name(env: str | None) -> str:
    game = find_game(env) if env else None
    return game.rom.replace("_", " ").title() if game else env or ""


def _own_env_name(name: str) -> str:
    """A class or function of the user's that is called Tennis is not Atari's game."""
    return f"{name} (your own)" if name.isidentifier() and find_game(name) else _env_name(name)


def _place(source: Path) -> Place:
    path = source.absolute()
    is_nameless = source.is_file() and (is_usual(path) or path.name in RUN_LOGS)
    path = path.parent.resolve() if is_nameless else path.resolve() if source.is_dir() else path.with_suffix("")
    return place_of(path.parts)


def _endings(runs: list[Run]) -> list[str]:
    """As much of the end of each log's path as tells it from the others' in its environment."""
    places, endings = [(run.env, _place(run.source).parts) for run in runs], []
    for env, place in places:
        rivals = {other for its_env, other in places if its_env in (env, "") or not env} - {place}
        depth = next(depth for depth in itertools.count(1) if all(place[-depth:] != x[-depth:] for x in rivals))
        endings.append("/".join(place[-depth:]))
    return endings


def _label_by_place(runs: list[Run]) -> None:
    """Logs in one place are seeds of one arm."""
    for run, ending in zip(runs, _endings(runs)):
        run.label = ending


def _drop_measurements(runs: list[Run]) -> None:
    """A column that changes within any run is no setting, though it may stand still in others."""
    varying = {key for run in runs for key, value in run.settings.items() if value is VARIES}
    measured = {key for key in varying if not HYPERPARAMETER.fullmatch(key)}
    for run in runs:
        run.settings = {key: value for key, value in run.settings.items() if key not in measured}


def _part_namesakes(runs: list[Run]) -> None:
    """Logs that look alike are seeds of one experiment only if they say that they are different seeds."""
    arms: dict[str, list[Run]] = {}
    for run in runs:
        settings = sorted(str(item) for item in run.settings.items() if item[0] != "seed")
        arms.setdefault(str([run.env, run.label, settings]), []).append(run)
    for arm in arms.values():
        seeds = [(run.settings.get("seed") or run.part, _place(run.source).seed) for run in arm]
        if len(set(seeds)) < len(seeds):
            seen: Counter[tuple] = Counter()
            for run, seed, ending in zip(arm, seeds, _endings(arm)):
                seen[seed, ending] += 1
                run.settings = {**run.settings, "file": ending, "repeat": seen[seed, ending]}
