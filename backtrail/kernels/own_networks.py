"""Sparse convolutions inside a module that the user wrote, which is left as it was after each call."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from backtrail.kernels.hooks import is_traced, is_watched
from backtrail.kernels.sparse_convolution import convolve


def first_convolution(module: nn.Module) -> str | None:
    """The name of the `nn.Sequential` that holds the module's first convolution, or else of that layer itself."""
    for name, part in module.named_modules():
        if type(part) is nn.Conv2d:
            parent = name.rpartition(".")[0]
            return parent if type(module.get_submodule(parent)) is nn.Sequential else name
    return None


def call_skipping_background(module: nn.Module, first: str | None, *arguments: Any) -> Any:
    """`module(*arguments)`, with the part that `first_convolution` named made sparse for its first call."""
    part = None if first is None else dict(module.named_modules()).get(first)
    if part is None or type(part) not in (nn.Sequential, nn.Conv2d) or is_watched([part]):
        return module(*arguments)
    vars(part)["forward"] = functools.partial(_forward, part)
    try:
        return module(*arguments)
    finally:
        vars(part).pop("forward", None)


def _forward(part: nn.Module, input: Tensor) -> Tensor:  # PyTorch's name for the argument
    vars(part).pop("forward", None)
    layers, x = list(part) if isinstance(part, nn.Sequential) else [part], input
    while layers and type(layers[0]) is not nn.Conv2d:
        x = layers.pop(0)(x)
    if layers and not is_traced() and (done := convolve(layers, x)):
        # The user's code may `view` the result, so it gets the layout that PyTorch would have given.
        stays = any(
            _is_channels_last(one) for one in (x, *(p for layer in layers[: done[1]] for p in layer.parameters()))
        )
        x, layers = done[0] if stays else done[0].contiguous(), layers[done[1] :]
    for layer in layers:
        x = layer(x)
    return x


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
