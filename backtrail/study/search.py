"""What a [tune] table asks for."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from backtrail.base.errors import UsageError, did_you_mean
from backtrail.study.file import Arm, flattened, values_of
from backtrail.study.keys import known_keys
from backtrail.study.seeds import MOST_RUNS, parse_seeds

_COUNTS = {"trials": 20, "stages": 4, "steps": None}
_RANGE = ("low", "high", "log")


@dataclasses.dataclass(frozen=True)
class Search:
    """`space` has for each setting a list of choices, or a dict of `low`, `high` and `log`."""

    space: dict[str, Any]
    seeds: list[int]
    trials: int
    stages: int  # the points in a trial at which it is scored, and may be pruned
    steps: int | None

    def corners(self) -> list[dict[str, Any]]:
        """A few points that between them have every choice, and both ends of every range."""
        values = {key: own if isinstance(own, list) else [own["low"], own["high"]] for key, own in self.space.items()}
        return [
            {key: own[min(index, len(own) - 1)] for key, own in values.items()}
            for index in range(max(map(len, values.values())))
        ]


def search_of(arm: Arm, reported: set[int]) -> Search:
    table = dict(arm.tune)
    counts: dict[str, Any] = {name: table.pop(name, default) for name, default in _COUNTS.items()}
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 1 or (name != "steps" and count > MOST_RUNS)):
            most = f" and at most {MOST_RUNS:,}" * (name != "steps")
            raise UsageError(f"tune.{name} must be a whole number of at least 1{most}, not {count!r}.")
    space = flattened(table, " in [tune]", more=_COUNTS)
    first = max(1000, max(reported) + 1) if reported & {1000, 1001} else 1000
    seeds = parse_seeds(space.pop("seeds", [first, first + 1]), "tune.seeds")
    if shared := reported.intersection(seeds):
        raise UsageError(
            f"Seed {min(shared)} is both tuned on and reported, which would flatter the result. "
            f'Give tune.seeds others, such as "{first}-{first + 1}".'
        )
    if not space:
        raise UsageError(
            "[tune] names no setting to tune. Add one, such as lr = {low = 1e-4, high = 1e-2, log = true}."
        )
    if task := space.keys() & {"agent", "env", "eval_env", "label"}:
        raise UsageError(f"{min(task)} cannot be tuned. List its values above [tune], and each is tuned by itself.")
    if fixed := space.keys() & arm.settings.keys():
        raise UsageError(f"{min(fixed)} is both set and tuned for {arm}. Leave one out.")
    return Search({key: _dimension(key, value) for key, value in space.items()}, seeds, **counts)


def _dimension(key: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        return values_of(key, value)
    if unknown := value.keys() - {*_RANGE}:
        raise UsageError(f"The range of tune.{key} has no part {min(unknown)!r}.{did_you_mean(min(unknown), _RANGE)}")
    low: Any
    high: Any
    low, high, log = value.get("low"), value.get("high"), value.get("log", False)
    are_numbers = all(type(end) in (int, float) and math.isfinite(end) for end in (low, high))
    if not are_numbers or not isinstance(log, bool) or low >= high or (log and low <= 0):
        raise UsageError(
            f"tune.{key} must be a list of choices, or a range such as {{low = 1e-4, high = 1e-2, log = true}} with "
            f"low below high, and above 0 if log is true. It is {dict(value)}."
        )
    if known_keys()[key].takes_fractions:
        low, high = float(low), float(high)
    return {"low": low, "high": high, "log": log}
