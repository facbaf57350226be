"""An agent's running statistics."""

import math
from collections import deque
from collections.abc import Iterable, Mapping


class Statistics:
    """For each name, the mean of so many of its latest values."""

    def __init__(self, lengths: Mapping[str, int]) -> None:
        self._recent: dict[str, deque[float]] = {name: deque(maxlen=length) for name, length in lengths.items()}

    def add(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._recent[name].append(value)

    def means(self, names: Iterable[str]) -> list[tuple[str, float]]:
        return [(name, sum(some) / len(some) if (some := self._recent[name]) else math.nan) for name in names]

    def state_dict(self) -> dict[str, list[float]]:
        return {name: list(values) for name, values in self._recent.items()}

    def load_state_dict(self, state: Mapping[str, Iterable[float]]) -> None:
        self._recent = {name: deque(state.get(name, ()), old.maxlen) for name, old in self._recent.items()}
