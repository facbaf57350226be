"""The linear recurrence `h_t = a_t · h_{t−1} + b_t`, over all of time in one call."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backtrail import kernels

torch.library.define("backtrail::scan", "(Tensor a, Tensor b, Tensor start, Tensor first) -> Tensor")
torch.library.define(
    "backtrail::scan_backward", "(Tensor grad, Tensor h, Tensor a, Tensor start, Tensor first) -> (Tensor, Tensor)"
)


def scan(a: Tensor, b: Tensor, start: Tensor, first: Tensor) -> Tensor:
    """`h_t = a_t · h_{t−1} + b_t` for `b` [T, B, C, N], where C is 1 for real numbers and 2 for complex ones.

    At t = 0, and wherever `first` [T, B] is true, `start` stands for `h_{t−1}`. It and `a` are broadcast to `b`.
    """
    a, start = a.expand_as(b), start.expand_as(b)
    if len(b) == 1:
        return _times(a, start) + b
    if b.is_cpu and b.dtype == torch.float32 and not start.requires_grad:
        return _Scan.apply(*(x.float().contiguous() for x in (a, b, start, first)))
    return by_doubling(a, b, start, first)


def by_doubling(a: Tensor, b: Tensor, start: Tensor, first: Tensor) -> Tensor:
    """The same in log₂ T rounds (Hillis and Steele 1986), each of which a GPU does at once."""
    first = torch.cat([torch.ones_like(first[:1]), first[1:]])[..., None, None]
    a, b, reach = a * ~first, b + _times(a, start) * first, 1
    while reach < len(b):
        b = torch.cat([b[:reach], b[reach:] + _times(a[reach:], b[:-reach])])
        a = torch.cat([a[:reach], _times(a[reach:], a[:-reach])])
        reach *= 2
    return b


def lambda_returns(reward: Tensor, discount: Tensor, next_value: Tensor, lambda_: Tensor) -> Tensor:
    """`G_t = reward_t + discount_t · (λ_t · G_{t+1} + (1 − λ_t) · next_value_t)`, swept backwards over [T, B].

    `reward`, `discount` and `lambda_` have each step's own. The last step bootstraps wholly from its `next_value`.
    """
    a, b = (x.flip(0)[..., None, None] for x in (discount * lambda_, reward + discount * (1 - lambda_) * next_value))
    return scan(a, b, next_value[-1:, :, None, None], torch.zeros_like(reward, dtype=torch.bool))[..., 0, 0].flip(0)


def _times(x: Tensor, y: Tensor) -> Tensor:
    if x.shape[-2] == 1:
        return x * y
    (a, b), (c, d) = x.unbind(-2), y.unbind(-2)
    return torch.stack([a * c - b * d, a * d + b * c], -2)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, start: Tensor, first: Tensor) -> Tensor:
        h = torch.ops.backtrail.scan(a, b, start, first)
        ctx.save_for_backward(h, a, start, first)
        return h

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.ops.backtrail.scan_backward(grad.contiguous(), *ctx.saved_tensors), None, None


def _by_kernel(kernel: Callable[..., None], count: int, *given: Tensor) -> list[Tensor]:
    results = [torch.empty_like(given[0]) for _ in range(count)]
    kernel(np.array([x.data_ptr() for x in (*results, *given)], np.int64), np.array(given[0].shape, np.int64))
    return results


torch.library.impl("backtrail::scan", "cpu", lambda *given: _by_kernel(kernels.scan.forward, 1, *given)[0])
torch.library.impl("backtrail::scan_backward", "cpu", lambda *given: (*_by_kernel(kernels.scan.backward, 2, *given),))
torch.library.register_fake("backtrail::scan", lambda a, *_: torch.empty_like(a))
torch.library.register_fake(
    "backtrail::scan_backward", lambda grad, *_: (torch.empty_like(grad), torch.empty_like(grad))
)
