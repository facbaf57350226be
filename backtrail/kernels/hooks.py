"""When a fast path must leave the work to PyTorch's own modules."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as shared
from torch.utils.hooks import RemovableHandle

RECORDER: ContextVar[Any] = ContextVar("recorder", default=None)  # Backtrail's own, while it records
_KINDS = ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook")
_KNOWN: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()


def hooks_behind(register: Callable[..., RemovableHandle]) -> Any:
    """The live dict that `register` adds hooks to. PyTorch shows it only through the handle of one."""
    with contextlib.suppress(RuntimeError), register(print) as handle:
        return handle.hooks_dict_ref()
    return True  # it refuses a full backward hook where there is one of the older kind


@functools.cache
def global_hooks() -> list[Any]:
    return [hooks_behind(getattr(shared, f"register_module_{kind}")) for kind in _KINDS]


def hooks_of(module: nn.Module) -> list[Any]:
    if module not in _KNOWN:
        twin = nn.Module()  # it shares the dicts, and keeps to itself which kind of backward hook it has had
        vars(twin).update(vars(module))
        _KNOWN[module] = [hooks_behind(getattr(twin, f"register_{kind}")) for kind in _KINDS]
    return _KNOWN[module]


class Watch:
    """Called, it says whether one of the modules would do more than its class's `forward`: run a hook, say."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._watched = list(modules)
        self._hooks = [hooks for module in self._watched for hooks in hooks_of(module)]

    def __call__(self) -> bool:
        replaced = [module for module in self._watched if "forward" in module.__dict__]
        return bool(replaced) or any(self._hooks) or any(global_hooks())


def is_watched(modules: Iterable[nn.Module]) -> bool:
    """While the operations are being recorded, they must be the modules' own."""
    return is_traced() or Watch(modules)()


def is_traced() -> bool:
    """Whether torch.compile, an export or a trace is recording the operations."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or RECORDER.get() is not None


def is_plain_data(x: Tensor) -> bool:
    """Whether NumPy can read the tensor's values, and no derivative is wanted for it."""
    if type(x) is not Tensor or not x.is_cpu or x.requires_grad or torch.func.debug_unwrap(x) is not x:
        return False
    return torch.autograd.forward_ad.unpack_dual(x).tangent is None


def as_indices(scenery: Tensor | None, count: int) -> np.ndarray:
    """Which background each of `count` frames has, for a loop. None means the first."""
    return np.zeros(count, np.int64) if scenery is None else scenery.contiguous().numpy()
