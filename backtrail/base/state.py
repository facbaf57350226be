"""How a part gives and takes its state, so that a checkpoint is one nested dict."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any, ClassVar

import joblib
import numpy as np

from backtrail.base.errors import UsageError

_SCALARS = (bool, int, float, str, bytes, type(None))


class StoredArray:
    """A large array that is still on disk. It is read straight into place, so memory never holds it twice."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def read_into(self, target: Any) -> None:
        raise NotImplementedError


class Stateful:
    """A part whose state is the attributes named in `state_fields`. The state shares memory with the part.

    The names are keys in saved files. Where an attribute is called otherwise, give a dict from keys to attributes.
    """

    state_fields: ClassVar[tuple[str, ...] | Mapping[str, str]] = ()

    def state_dict(self) -> dict[str, Any]:
        return {key: _give(getattr(self, name)) for key, name in self._keys_and_attributes()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, name in self._keys_and_attributes():
            setattr(self, name, _take(getattr(self, name), state[key]))

    def _keys_and_attributes(self) -> list[tuple[str, str]]:
        fields = self.state_fields
        return list(fields.items() if isinstance(fields, Mapping) else zip(fields, fields))


class StateOf:
    """The state of a user's object: what it declares, or else those of its attributes that a checkpoint can keep.

    A number or text that has not changed since now is left out, so that another value may be given on loading.
    So is an unchanged container with text in it, which may be a secret.
    """

    def __init__(self, thing: Any) -> None:
        self.thing = thing
        inherits = getattr(type(thing), "state_dict", Stateful.state_dict) is Stateful.state_dict
        self.is_declared = not inherits or (isinstance(thing, Stateful) and bool(thing.state_fields))
        held = getattr(thing, "__dict__", {})
        self._first = {name: joblib.hash(x) for name, x in held.items() if isinstance(x, _SCALARS) or _is_text(x)}

    def state_dict(self) -> Any:
        if self.is_declared:
            return plain_state(self.thing.state_dict(), type(self.thing).__name__)
        plain = {name: x for name, x in getattr(self.thing, "__dict__", {}).items() if is_plain(x)}
        changed = {
            name: x for name, x in plain.items() if name not in self._first or self._first[name] != joblib.hash(x)
        }
        return {"attributes": plain_state(_give(changed), ""), "of": type(self.thing).__name__}

    def load_state_dict(self, state: Any) -> None:
        """The state of another kind of object, which this one was put in the place of, is passed over."""
        of = state.get("of") if isinstance(state, dict) and "attributes" in state else None
        if of == type(self.thing).__name__ and not self.is_declared:
            for name, saved in state["attributes"].items():
                vars(self.thing)[name] = _take(getattr(self.thing, name, None), saved)
                self._first.pop(name, None)
        elif self.is_declared and of is None and state is not None:
            fields = getattr(self.thing, "state_fields", ())
            if type(self.thing).load_state_dict is not Stateful.load_state_dict or all(x in state for x in fields):
                self.thing.load_state_dict(in_memory(state))


def is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | deque):
        return not hasattr(value, "_fields") and all(map(is_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, (*_SCALARS, np.random.Generator)) or getattr(value, "requires_grad", None) is False


def _is_text(value: Any) -> bool:
    """Whether it is text, or a plain container with some among its values."""
    if isinstance(value, dict | list | tuple | set | deque):
        return is_plain(value) and any(map(_is_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes)


def plain_state(value: Any, owner: str) -> Any:
    """The state of a user's part in the types that a checkpoint can hold. Anything else could not be opened again."""
    if isinstance(value, Mapping):
        return {plain_state(key, owner): plain_state(item, owner) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(plain_state(item, owner) for item in value)
    value = value.item() if isinstance(value, np.generic) else value
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if is_array or hasattr(value, "copy_") or type(value) in _SCALARS:
        return value
    raise UsageError(
        f"The state of {owner} holds a {type(value).__name__}, which a checkpoint cannot keep. Let its state_dict "
        "give only numbers, text, bytes, arrays and tensors, in dicts, lists, tuples and sets."
    )


def by_class(things: list[Any]) -> dict[str, Any]:
    """Each under a name that a later run can find it by: its class, and its place among those of that class."""
    names = [type(thing).__name__ for thing in things]
    return {f"{name}/{names[:index].count(name)}": things[index] for index, name in enumerate(names)}


def in_memory(saved: Any) -> Any:
    """A copy of a saved state, with every array read from disk."""
    return _take(None, saved)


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
        current.bit_generator.state = saved or current.bit_generator.state
    elif isinstance(saved, StoredArray):
        if getattr(current, "shape", None) != saved.shape:
            current = np.zeros(saved.shape, saved.dtype)
        saved.read_into(current)
    elif isinstance(current, deque):
        current = deque(saved, current.maxlen)
    elif isinstance(saved, dict):
        old = current if isinstance(current, dict) else {}
        current = copy.copy(old)  # a Counter stays a Counter
        current.clear()
        for key, item in saved.items():
            current[key] = _take(old.get(key), item)
    elif isinstance(saved, list):
        parts = current if isinstance(current, list) and len(current) == len(saved) else [None] * len(saved)
        current = [_take(part, item) for part, item in zip(parts, saved)]
    elif type(saved) is tuple:
        current = tuple(_take(None, item) for item in saved)
    elif hasattr(current, "copy_") and current.shape == getattr(saved, "shape", None):  # a tensor stays on its device
        current.copy_(saved if hasattr(saved, "copy_") else current.new_tensor(saved))
    else:
        current = copy.deepcopy(saved)
    return current
