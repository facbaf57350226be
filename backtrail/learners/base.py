"""What all learners share. An update is `prepare`, then `loss`, then a gradient step."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.errors import UsageError
from backtrail.learners.executor import Executor
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.results import Loss, UpdateResult
from backtrail.learners.target_network import frozen_copy, soft_update
from backtrail.nn.device import upload
from backtrail.nn.modes import by_batch_statistics, training_mode
from backtrail.nn.network import Network
from backtrail.schedules import Scheduled
from backtrail.tracing.recording import read

R = TypeVar("R")
CUT_SHARE = "cut_window_share"  # the statistic of windows that begin in mid-episode, where no gradient reaches back
DORMANT_EVERY = 32  # updates between counts of the dormant units
DORMANT_BELOW = 0.025  # of the layer's mean activation (Sokar et al. 2023)


class LearnerParts(NamedTuple):
    """What the user's parts add to a learner."""

    auxiliary: Mapping[str, Callable[[Any, Any], Tensor]]  # by the name that each is logged under
    modules: list[nn.Module]
    copies: list[tuple[nn.Module, nn.Module]]  # each target copy, and its original


class Learner:
    """`agent.learner`, which owns the `network` and the `optimizer`, and off-policy a `target_network`.

    `modules` are the network and the layers of your parts.
    """

    statistic_names: tuple[str, ...]
    first_statistics: int  # how many of those come before the counters in the logs
    rng: np.random.Generator
    has_target_network = True
    auxiliary_batch_norm = staticmethod(by_batch_statistics)  # where an auxiliary loss calls the network

    def __init__(self, network: Network, gradient_step: GradientStep, parts: LearnerParts) -> None:
        self.network, self.gradient_step, self.auxiliary = network, gradient_step, parts.auxiliary
        self.modules, self._copies = [network, *parts.modules], parts.copies
        if self.has_target_network:
            self.target_network = frozen_copy(network, network.noise, *network.units.modules())
            self._copies = [(self.target_network, network), *parts.copies]
        self.executor = Executor(self._loss_of, network, gradient_step)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """It steps the network's weights and those of auxiliary modules."""
        return self.gradient_step.optimizer

    def prepare(self, batch: Any) -> Any:
        """The tensors that `loss` needs. It reads the `batch`'s frames, draws, augments and moves to the device."""
        raise NotImplementedError

    def loss(self, tensors: Any) -> Loss:
        """The `Loss` of these `tensors`. It changes no weights, and gives the same result when it is called again."""
        raise NotImplementedError

    def update(self, batch: Any) -> UpdateResult:
        """One gradient step on this `batch`."""
        self.network.set_training(True)
        found = self.executor.traced(batch, self.shapes_of(batch))
        result = self.executor.step(batch, found)
        self.after_step(result, found.loss)
        return result

    def shapes_of(self, batch: Any) -> Hashable:
        """All that may differ between the losses of one `batch` and another, apart from their tensors' numbers."""
        return batch.shapes

    def after_step(self, result: UpdateResult, loss: Loss) -> None:
        """Add to the `result` here. The `loss`'s tensors hold only until the next update."""

    def _loss_of(self, batch: Any) -> Loss:
        loss = self.loss(self.prepare(batch))
        self.network.set_training(True)  # as it was, so that a trace still holds
        return loss

    def step(self, batch: Any, loss: Loss) -> UpdateResult:
        """Minimise the `loss` of this `batch` by one step. One that is not finite never reaches the weights."""
        loss.backward()
        grad_norm = self.gradient_step(batch.t)
        statistics = {name: value.detach() for name, value in loss.statistics.items()}
        found = loss.td_error, loss.priority, loss.embedding
        return UpdateResult(batch.t, batch, loss.total.detach(), grad_norm, statistics, *found)

    def sync_target(self, tau: float = 1.0) -> None:
        """Move the target network, and each target copy of a part's, the share `tau` of the way to its original."""
        soft_update(self._copies, tau)

    def drawn(self, draw: Callable[[np.random.Generator], Any]) -> Any:
        """The arrays that `draw` gives from the learner's random stream, as tensors. A trace draws them anew."""
        return read(None, lambda _: draw(self.rng), functools.partial(upload, device=self.network.device))

    def scheduled(self, setting: Scheduled) -> Any:
        """The present value of a `setting`. A schedule's is a tensor, so that a trace follows it."""
        if not callable(setting):
            return setting
        return self.drawn(lambda _: np.array(self.gradient_step.clock.value(setting), np.float32))

    def auxiliary_losses(self, batch: Any, values: object) -> dict[str, Tensor]:
        if not self.auxiliary:
            return {}
        with training_mode(self.network, normalise=self.auxiliary_batch_norm):
            losses = {name: part(batch, values) for name, part in self.auxiliary.items()}
        for name, loss in losses.items():
            if not isinstance(loss, Tensor) or loss.ndim:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise UsageError(f"{name} must be a tensor of one number, not {found}. Return batch.mean(losses).")
        return losses

    @property
    def counts_dormant_units(self) -> bool:
        return self.gradient_step.count % DORMANT_EVERY == 1


def dormant_share(units: Tensor | np.ndarray) -> Any:
    """From the activations [..., units] of the last hidden layer."""
    sizes: Any = units.detach().abs() if isinstance(units, Tensor) else np.abs(units)
    activity = sizes.reshape(-1, units.shape[-1]).mean(0)
    return (activity <= DORMANT_BELOW * activity.mean()).sum() / len(activity)


def with_gradients(function: Callable[..., R], *arguments: object) -> R:
    """Learning works inside a caller's `torch.no_grad()` or `torch.inference_mode()`."""
    if torch.is_grad_enabled():
        return function(*arguments)
    with torch.inference_mode(False), torch.enable_grad():
        return function(*arguments)
