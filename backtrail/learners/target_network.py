"""Networks that a loss uses but does not train."""

import contextlib
import copy
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def frozen_copy(module: M, *shared: object) -> M:
    """It has the original's own `shared` parts, not copies of them."""
    target = copy.deepcopy(module, {id(part): part for part in shared}).requires_grad_(False).eval()
    for part in target.modules():
        if isinstance(part, nn.RNNBase):
            part.flatten_parameters()  # cuDNN wants them in one block again after the copy
    return target


@contextlib.contextmanager
def held_fixed(*modules: nn.Module) -> Iterator[None]:
    """What is computed inside passes gradients on to the modules' inputs, and none to their weights."""
    trained = [weight for module in modules for weight in _tensors_of(module) if weight.requires_grad]
    try:
        for weight in trained:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trained:
            weight.requires_grad_(True)


@torch.no_grad()
def soft_update(copies: list[tuple[nn.Module, nn.Module]], tau: float = 1.0) -> None:
    """Move each target copy, buffers included, the share `tau` of the way to its original."""
    for target, online in copies:
        for ours, theirs in zip(_tensors_of(target), _tensors_of(online)):
            if ours is theirs:
                continue
            if tau < 1 and ours.is_floating_point():
                ours.lerp_(theirs, tau)
            else:
                ours.copy_(theirs)


def _tensors_of(network: nn.Module) -> list[Tensor]:
    """Its weights and buffers, each once. PyTorch's own lists take longer than a soft update of a small network."""
    modules = [network]
    found: dict[int, Tensor] = {}
    for module in modules:
        modules += [x for x in module._modules.values() if x is not None]
        found |= {id(x): x for x in (*module._parameters.values(), *module._buffers.values()) if x is not None}
    return [*found.values()]
