"""How a part gives and takes its state, so that a checkpoint is one nested dict."""

from collections import deque
from typing import Any, ClassVar

import numpy as np


class StoredArray:
    """A large array that is still on disk. It is read straight into place, so memory never holds it twice."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def read_into(self, target: Any) -> None:
        raise NotImplementedError


class Stateful:
    """A part whose state is the attributes named in `state_fields`. The state shares memory with the part."""

    state_fields: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        return {name: _give(getattr(self, name)) for name in self.state_fields}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.state_fields:
            setattr(self, name, _take(getattr(self, name), state[name]))


def _give(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, dict):
        return {key: _give(item) for key, item in value.items()}
    if isinstance(value, list | deque):
        return [_give(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _take(current: Any, saved: Any) -> Any:
    if hasattr(current, "load_state_dict"):
        current.load_state_dict(saved)
    elif isinstance(current, np.random.Generator):
        current.bit_generator.state = saved
    elif isinstance(saved, StoredArray):
        if getattr(current, "shape", None) != saved.shape:
            current = np.zeros(saved.shape, saved.dtype)
        saved.read_into(current)
    elif isinstance(current, deque):
        current = deque(saved, current.maxlen)
    elif isinstance(saved, dict):
        old = current if isinstance(current, dict) else {}
        current = {key: _take(old.get(key), item) for key, item in saved.items()}
    elif isinstance(saved, list):
        parts = current if isinstance(current, list) and len(current) == len(saved) else [None] * len(saved)
        current = [_take(part, item) for part, item in zip(parts, saved)]
    elif hasattr(current, "copy_") and saved is not None:  # a tensor stays on its device
        current.copy_(saved if hasattr(saved, "copy_") else current.new_tensor(saved))
    else:
        current = saved.copy() if isinstance(saved, np.ndarray) else saved
    return current
