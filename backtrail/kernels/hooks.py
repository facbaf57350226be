"""When a fast path must leave the work to PyTorch's own modules."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules import module as shared


def is_watched(modules: Iterable[nn.Module]) -> bool:
    """Whether calling one of these would do more than its class's `forward`: run a hook, say, or a global one."""
    # PyTorch has no public way to ask for hooks.
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        return True
    if shared._global_backward_hooks or shared._global_backward_pre_hooks:
        return True
    for one in modules:
        if one._forward_hooks or one._forward_pre_hooks or one._backward_hooks or one._backward_pre_hooks:
            return True
        if "forward" in one.__dict__:
            return True
    return False


def is_traced() -> bool:
    """Whether torch.compile, an export or a trace is recording the operations."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_plain_data(x: Tensor) -> bool:
    """Whether NumPy can read the tensor's values, and no derivative is wanted for it."""
    if type(x) is not Tensor or not x.is_cpu or x.requires_grad or torch.func.debug_unwrap(x) is not x:
        return False
    return torch.autograd.forward_ad.unpack_dual(x).tangent is None
