"""When a fast path must leave the work to PyTorch's own modules."""

import operator
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules import module as shared

# PyTorch has no public way to ask for hooks.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN_HOOKS = operator.itemgetter(*_HOOKS)
_GLOBAL_HOOKS = operator.attrgetter(*(f"_global{name}" for name in _HOOKS))


class Watch:
    """Called, it says whether one of the modules would do more than its class's `forward`: run a hook, say."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._hooks = [hooks for module in self._modules for hooks in _OWN_HOOKS(module.__dict__)]

    def __call__(self) -> bool:
        replaced = [module for module in self._modules if "forward" in module.__dict__]
        return bool(replaced) or any(self._hooks) or any(_GLOBAL_HOOKS(shared))


def is_watched(modules: Iterable[nn.Module]) -> bool:
    return Watch(modules)()


def is_traced() -> bool:
    """Whether torch.compile, an export or a trace is recording the operations."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_plain_data(x: Tensor) -> bool:
    """Whether NumPy can read the tensor's values, and no derivative is wanted for it."""
    if type(x) is not Tensor or not x.is_cpu or x.requires_grad or torch.func.debug_unwrap(x) is not x:
        return False
    return torch.autograd.forward_ad.unpack_dual(x).tangent is None
