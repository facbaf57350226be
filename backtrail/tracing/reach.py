"""The Python values that one call of a function could read. A trace holds only while none of them has changed.

Python reaches a value by the names in the code that runs, starting from the function and that code's globals. Following
every such name finds too much, which can cost speed, and never too little.
"""

import dis
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.kernels.hooks import global_hooks, hooks_of

C = TypeVar("C", bound=Callable[..., Any])
PLAIN = (type(None), bool, int, float, str, bytes, np.generic, slice, torch.device, torch.dtype, np.dtype)
_UNCHANGING = (*PLAIN, range, frozenset, enum.Enum, type(...), types.UnionType, torch.memory_format, property)
# What these compute depends on their arguments alone. PyTorch's random draws show in the recording.
_LIBRARIES = {"torch", "numpy", "builtins", "math", "operator", "_operator", "functools", "_functools", "itertools"}
_LIBRARIES |= {"collections", "_collections_abc", "contextlib", "typing", "abc", "enum", "types", "dataclasses"}
_LIBRARIES |= {"weakref", "_weakrefset", "copy"}
_EFFECTS = {"print", "open", "input", "load", "save", "fromfile", "loadtxt", "random", "manual_seed"}
_HIDE_NAMES = {"getattr", "attrgetter", "vars", "__dict__", "globals", "eval", "exec", "__import__"}
_ONCE_A_PROCESS = {"importlib", "_frozen_importlib", "warnings", "_py_warnings"}  # so a resumed run would differ
_MOST_ITEMS = 1000  # of one container
_UNWATCHED: set[types.CodeType] = set()
_OF_A_TENSOR = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def unwatched(function: C) -> C:
    """Marks a function that changes no number in a trace, whatever it reads and writes."""
    _UNWATCHED.add(function.__code__)
    return function


class Reach:
    """While the `function` runs, `on_event` must be the profiler. Then ask for the `verdict`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._names: set[str] = set()
        self._codes: set[types.CodeType] = set(_UNWATCHED)
        self._seen: dict[int, object] = {}
        self._namespaces: dict[int, tuple[Mapping[str, Any], dict[str, Any] | None]] = {}  # each, and what is watched
        self._containers: list[Any] = []
        self._live: list[Mapping[str, Any]] = []
        self._sizes: list[int] = []  # a new attribute may hide its class's
        self._empty: list[Any] = []
        self._copies: list[Any] = []
        self._cells: list[types.CellType] = []
        self._contents: list[Any] = []
        self._tensors: list[Tensor] = []
        self._fault: str | None = None
        self._aside: types.FrameType | None = None  # a call inside which nothing counts
        self._visit(function)
        for hooks in global_hooks():
            self._visit(hooks)

    def on_event(self, frame: types.FrameType, event: str, argument: object) -> None:
        if self._aside is not None:
            self._aside = None if event == "return" and frame is self._aside else self._aside
            return
        if event != "call" or (code := frame.f_code) in self._codes:
            return
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] in _ONCE_A_PROCESS:
            self._aside = frame
            return
        self._codes.add(code)
        if _is_library(module) or module.startswith("backtrail.tracing"):
            return
        if not _is_ours(module) and (found := set(code.co_names) & (_EFFECTS | _HIDE_NAMES)):
            self._fault = self._fault or f"{code.co_name} uses {min(found)}"
        if not _is_ours(module) and (imported := _imported_by(code)):
            self._fault = self._fault or f"{code.co_name} imports {imported[0]}"
        new = set(code.co_names) - self._names
        self._names |= new
        for namespace, watched in [*self._namespaces.values()] if new else ():
            self._follow(namespace, watched, new)
        self._add(frame.f_globals, is_code=_is_ours(module))

    def verdict(self) -> str | None:
        """Why the function cannot be replayed, or None."""
        watched = [(namespace, kept) for namespace, kept in self._namespaces.values() if kept is not None]
        self._owners = [namespace for namespace, kept in watched for _ in kept]
        self._keys = [name for _, kept in watched for name in kept]
        self._values = [value for _, kept in watched for value in kept.values()]
        self._states = self._tensor_states()
        if any(hooks for _, *both in self._states[1] for hooks in both):
            return "a weight has a hook"
        return self._fault or (None if self.holds() else "it changes something that outlasts it")

    def holds(self) -> bool:
        try:
            return (
                self._containers == self._copies
                and not any(self._empty)
                and [*map(operator.getitem, self._owners, self._keys)] == self._values
                and [*map(len, self._live)] == self._sizes
                and [cell.cell_contents for cell in self._cells] == self._contents
                and self._tensor_states() == self._states
            )
        except (KeyError, RuntimeError, ValueError):  # a value is gone, or was compared with the array in its place
            return False

    def _tensor_states(self) -> tuple[list[int], list[Any]]:
        return [*map(Tensor.data_ptr, self._tensors)], [*map(_OF_A_TENSOR, self._tensors)]

    def _add(self, namespace: Mapping[str, Any], is_code: bool = False) -> None:
        """Backtrail's own modules and classes are followed, but not compared again."""
        if id(namespace) not in self._namespaces:
            watched: dict[str, Any] | None = None if is_code else {}
            self._namespaces[id(namespace)] = namespace, watched
            if not is_code:
                self._live.append(namespace)
                self._sizes.append(len(namespace))
            self._follow(namespace, watched, self._names)

    def _follow(self, namespace: Mapping[str, Any], watched: dict[str, Any] | None, names: set[str]) -> None:
        for name in namespace.keys() & names:
            value = namespace[name]
            if watched is not None:
                watched[name] = value
            if watched is not None or not isinstance(value, types.ModuleType | types.FunctionType | type):
                self._visit(value, name if watched is not None else None)

    def _visit(self, x: Any, name: str | None = "a value") -> None:
        """Without a `name` it is one of Backtrail's constants, which need not be of a known kind."""
        if isinstance(x, _UNCHANGING) or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, Tensor):
            self._tensors.append(x)
        elif isinstance(x, tuple | list | set | dict) and len(x) <= _MOST_ITEMS:
            if not x:
                self._empty.append(x)
            elif not isinstance(x, tuple):
                self._containers.append(x)
                self._copies.append(x.copy())
            for item in x.values() if isinstance(x, dict) else x:
                self._visit(item, name)
        elif isinstance(x, types.MethodType):
            self._visit((x.__func__, x.__self__), name)
        elif isinstance(x, functools.partial):
            self._visit((x.func, x.args, x.keywords), name)
        elif isinstance(x, types.FunctionType):
            self._visit_function(x, name)
        elif isinstance(x, type):
            for cls in x.__mro__:
                if not (_is_library(cls.__module__) or _is_ours(cls.__module__)):
                    self._add(vars(cls))
        elif isinstance(x, types.ModuleType):
            if x.__name__.partition(".")[0] in sys.stdlib_module_names - _LIBRARIES or x is np.random:
                self._fault = self._fault or f"it uses {x.__name__}"
            elif not _is_library(x.__name__):
                self._add(vars(x), is_code=_is_ours(x.__name__))
        elif isinstance(x, nn.Module):
            self._visit_module(x)
        elif hasattr(x, "__dict__") and not isinstance(x, list | set | dict) and not hasattr(x, "bit_generator"):
            self._add(vars(x))
            self._visit(type(x))
        elif name and not (callable(x) and _is_library(getattr(x, "__module__", None) or "")):
            self._fault = self._fault or f"it reads {name}, which is a {type(x).__name__}"

    def _visit_function(self, function: types.FunctionType, name: str | None) -> None:
        self._visit((function.__defaults__, function.__kwdefaults__), name)
        for cell in function.__closure__ or ():
            self._cells.append(cell)
            self._contents.append(cell.cell_contents)
            self._visit(cell.cell_contents, name)

    def _visit_module(self, module: nn.Module) -> None:
        """PyTorch's own layers read their attributes by names that are not followed, so all of them count."""
        held = vars(module)
        self._add(held)
        self._visit(type(module))
        plain = {name for name, x in held.items() if isinstance(x, (*PLAIN, tuple))}
        self._follow(*self._namespaces[id(held)], {"forward", *plain})
        for container in (module._modules, module._parameters, module._buffers, *hooks_of(module)):
            self._visit(container)


def _is_library(module: str) -> bool:
    is_listed = module.partition(".")[0] in _LIBRARIES and not module.startswith("numpy.random")
    return is_listed or module.startswith("namedtuple_")


def _imported_by(code: types.CodeType) -> list[str]:
    """What a function imports by itself is among no globals."""
    names = [x.argval for x in dis.get_instructions(code) if x.opname == "IMPORT_NAME"]
    return [name for name in names if not (_is_library(name) or _is_ours(name))]


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "backtrail"
