"""Adam's step on a CPU without the optimiser's bookkeeping, which takes longer than the step on a small network."""

import math
import weakref
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from backtrail.kernels.hooks import hooks_behind
from backtrail.kernels.jit import summing, vectorised
from backtrail.kernels.vectors import pointer

F = np.float32
_GLOBAL_HOOKS = [*map(hooks_behind, (register_optimizer_step_pre_hook, register_optimizer_step_post_hook))]
_HOOKS: weakref.WeakKeyDictionary[torch.optim.Optimizer, list[Any]] = weakref.WeakKeyDictionary()


def step_adam(optimizer: torch.optim.Optimizer, max_norm: float | None) -> float | None:
    """Clip the gradients, do what `step` of Backtrail's Adam or AdamW would, and return their norm before clipping.

    If that is not finite, there is no step. None, with nothing done, where only `step` can do the work.
    """
    if optimizer not in _HOOKS:
        own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
        _HOOKS[optimizer] = [*_GLOBAL_HOOKS, *map(hooks_behind, own)]
    if any(_HOOKS[optimizer]) or "step" in vars(optimizer):
        return None
    places: list[int] = []
    rates: list[float] = []
    for index, group in enumerate(optimizer.param_groups):
        is_coupled = group["weight_decay"] and not group["decoupled_weight_decay"]
        if group["amsgrad"] or group["maximize"] or is_coupled:
            return None
        rates += group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        for weight in group["params"]:
            if (gradient := weight.grad) is None:
                continue
            state = optimizer.state.get(weight)
            if not state or weight.dtype is not torch.float32 or gradient.layout is not torch.strided:
                return None
            mean, square = state["exp_avg"], state["exp_avg_sq"]
            if not (weight.is_contiguous() and gradient.is_contiguous()) and gradient.stride() != weight.stride():
                return None
            places += weight.data_ptr(), gradient.data_ptr(), mean.data_ptr(), square.data_ptr()
            places += state["step"].data_ptr(), weight.numel(), index
    return _step(np.array(places, np.int64).reshape(-1, 7), np.array(rates, float), float(max_norm or math.inf))


@vectorised
def _step(places: np.ndarray, rates: np.ndarray, max_norm: float) -> float:
    squares = 0.0
    for row in range(len(places)):
        squares += float(_sum_of_squares(pointer(places[row, 1], F), places[row, 5]))
    norm = math.sqrt(squares)
    if not norm < math.inf:
        return norm
    clip = F(min(max_norm / (norm + 1e-6), 1.0))
    for row in range(len(places)):
        weight, gradient = pointer(places[row, 0], F), pointer(places[row, 1], F)
        mean, square, count = pointer(places[row, 2], F), pointer(places[row, 3], F), pointer(places[row, 4], F)
        first = 5 * places[row, 6]
        lr, beta1, beta2, epsilon = rates[first], rates[first + 1], rates[first + 2], F(rates[first + 3])
        count[0] += F(1)
        kept, size = F(1 - lr * rates[first + 4]), F(lr / (1 - beta1 ** count[0]))
        correction, rate1, rate2 = F(1 / math.sqrt(1 - beta2 ** count[0])), F(1 - beta1), F(1 - beta2)
        for i in range(places[row, 5]):
            g = gradient[i] * clip
            m, v = mean[i] + rate1 * (g - mean[i]), F(beta2) * square[i] + rate2 * g * g
            weight[i], mean[i], square[i] = weight[i] * kept - size * m / (np.sqrt(v) * correction + epsilon), m, v
    return norm


@summing
def _sum_of_squares(x: Any, count: int) -> np.float32:
    total = F(0)
    for i in range(count):
        total += x[i] * x[i]
    return total
