"""What the learners of all off-policy agents share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from backtrail.base.errors import UsageError
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.target_network import frozen_copy, soft_update
from backtrail.nn.device import to_host
from backtrail.nn.network import Network
from backtrail.replay.batch import Batch

R = TypeVar("R")
Auxiliary = Callable[[Batch, Any], Tensor]
DORMANT_EVERY = 32  # updates between counts of the dormant units
DORMANT_BELOW = 0.025  # of the layer's mean activation (Sokar et al. 2023)


@dataclasses.dataclass
class UpdateResult:
    """What the update at step `t` found on its `batch`.

    `loss` is the whole loss, and `grad_norm` its gradient's norm before clipping. `statistics` has the numbers that
    are logged, each auxiliary loss among them. `td_error` and `priority` are NumPy arrays [T, B], and `embedding`
    [T, B, E]. REINFORCE has none of those three.
    """

    t: int
    batch: Any
    loss: Any
    grad_norm: Any
    statistics: dict[str, Any]
    td_error: Any = None
    priority: Any = None
    embedding: Any = None

    def fetch(self) -> None:
        """Bring it all to the host. On a GPU, this is what waits for the update."""
        self.loss, self.grad_norm = float(self.loss), float(self.grad_norm)
        self.statistics = {name: float(value) for name, value in self.statistics.items()}
        self.td_error, self.priority = to_host(self.td_error), to_host(self.priority)
        self.embedding = to_host(self.embedding)


def with_gradients(function: Callable[..., R], *arguments: object) -> R:
    """Learning works inside a caller's `torch.no_grad()` or `torch.inference_mode()`."""
    if torch.is_grad_enabled():
        return function(*arguments)
    with torch.inference_mode(False), torch.enable_grad():
        return function(*arguments)


class Learner:
    """`agent.learner`, which owns the `network`, the `target_network` and the `optimizer`."""

    statistic_names: tuple[str, ...]
    first_statistics: int  # how many of those come before the counters in the logs

    def __init__(self, network: Network, gradient_step: GradientStep, auxiliary: Mapping[str, Auxiliary]) -> None:
        self.network, self.target_network = network, frozen_copy(network)
        self.gradient_step, self.auxiliary = gradient_step, auxiliary

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """It steps the network's weights and those of auxiliary modules."""
        return self.gradient_step.optimizer

    def update(self, batch: Batch) -> UpdateResult:
        """One gradient step on this `batch`."""
        raise NotImplementedError

    def sync_target(self, tau: float = 1.0) -> None:
        """Move the target network the share `tau` of the way to the online one."""
        soft_update(self.target_network, self.network, tau)

    def _auxiliary_losses(self, batch: Batch, values: object) -> dict[str, Tensor]:
        losses = {name: part(batch, values) for name, part in self.auxiliary.items()}
        for name, loss in losses.items():
            if not isinstance(loss, Tensor) or loss.ndim:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise UsageError(f"{name} must be a tensor of one number, not {found}. Return batch.mean(losses).")
        return losses

    def _step(self, loss: Tensor, t: int) -> float | Tensor:
        """Returns the gradient's norm. A loss that is not finite never reaches the weights on a CPU."""
        (loss * (1 + 0 * loss.detach())).backward()  # ∞ makes the gradient NaN, which the step drops on every rank
        return self.gradient_step(t)

    def _dormant_share(self, hidden: Callable[[], Tensor | np.ndarray]) -> dict[str, Tensor]:
        """Of the last hidden layer's units, from their activations [..., units], in some updates."""
        if self.gradient_step.count % DORMANT_EVERY != 1:
            return {}
        units = hidden()
        sizes: Any = units.detach().abs() if isinstance(units, Tensor) else np.abs(units)
        activity = sizes.reshape(-1, units.shape[-1]).mean(0)
        return {"dormant_share": (activity <= DORMANT_BELOW * activity.mean()).sum() / len(activity)}
