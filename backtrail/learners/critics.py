"""What SAC and TD3 share: two critics that learn towards the lower of their targets' values."""

import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.learners.augmentation import Augmentation
from backtrail.learners.base import Learner, LearnerParts
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.results import Loss, UpdateResult
from backtrail.learners.target_network import held_fixed
from backtrail.learners.unroll import at_rows, first_states, inputs_of
from backtrail.nn.modes import training_mode
from backtrail.nn.network import Network, Obs
from backtrail.ops.td import td_loss, td_target
from backtrail.replay.batch import Batch
from backtrail.settings.critics import CriticSettings
from backtrail.tracing.reach import unwatched


class Transitions(NamedTuple):
    """The batch's T × B trained steps in one axis N. `later` are the rows n steps on.

    `returns` are in the network's units. `noise` [2, N, D] is standard normal, for continuous actions at the steps
    themselves and at the later rows.
    """

    batch: Batch
    augmentation: Augmentation
    action: Tensor
    returns: Tensor
    discount: Tensor
    later: Tensor
    noise: Tensor
    legal: Tensor | None
    next_legal: Tensor | None

    def by_step(self, x: Tensor) -> Tensor:
        """From [N, ...] to [T, B, ...]."""
        return x.unflatten(0, (self.batch.length, self.batch.size))

    def mean(self, losses: Tensor) -> Tensor:
        return self.batch.mean(self.by_step(losses))

    def average(self, values: Tensor) -> Tensor:
        return self.batch.unweighted_mean(self.by_step(values.detach()))


class Embeddings:
    """What the policy and the critics read, [N, E]. `now` is of the trained steps, and has gradients."""

    def __init__(self, network: Network, target: Network, x: Transitions) -> None:
        self.network, self.x, batch = network, x, x.batch
        if network.state_size:
            network.set_training(False)
            self.states = first_states(batch, [network, target], x.augmentation)
            obs, self.previous = inputs_of(batch, network)
            self.obs = x.augmentation(obs)
            with training_mode(network):
                self.along = self._unrolled(network)
            self.now = self.along[: batch.length].flatten(0, 1)
        else:
            self.obs = x.augmentation(tuple([leaf[0] for leaf in batch.stored_observations(x.later)]))
            self.now = embed(network, x.augmentation(batch.stored_observations(0)), training=True)

    @torch.no_grad()
    def later(self, network: Network) -> Tensor:
        """The online or the target `network`'s, n steps on."""
        if not network.state_size:
            was_training, found = self.network.training, embed(network, self.obs)
            self.network.set_training(was_training)
            return found
        along = self.along if network is self.network else self._unrolled(network)
        return at_rows(along, self.x.later, self.x.batch).flatten(0, 1)

    def _unrolled(self, network: Network) -> Tensor:
        return network(self.obs, self.states[network is not self.network], self.previous)[1]


class CriticValues(NamedTuple):
    """What an auxiliary loss is given: the torso's `embedding` [T, B, E], and `q` [2, T × B] for the actions taken."""

    embedding: Tensor
    q: Tensor


class CriticLearner(Learner):
    """The network's `head` is the policy. Its torso learns from the `critics` alone."""

    settings: CriticSettings
    network: Any
    target_network: Any
    statistic_names: tuple[str, ...] = ("average_q", "average_loss", "policy_loss", "grad_norm", "td_error_abs")
    first_statistics = 2

    def __init__(
        self,
        network: Network,
        gradient_step: GradientStep,
        parts: LearnerParts,
        settings: Any,
        augmentation: Augmentation,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(network, gradient_step, parts)
        self.settings, self.augmentation, self.rng = settings, augmentation, rng

    @property
    @unwatched  # each turn has a trace of its own
    def is_policys_turn(self) -> bool:
        return (self.gradient_step.count + 1) % self.settings.policy_delay == 0

    def shapes_of(self, batch: Batch) -> Hashable:
        return batch.shapes, self.is_policys_turn

    def update(self, batch: Batch) -> UpdateResult:
        """Between its turns the policy is frozen. Ranks would else give it zero gradients, and momentum move it."""
        resting = [] if self.is_policys_turn else [self.network.head, getattr(self.network, "temperature", None)]
        with held_fixed(*filter(None, resting)):
            return super().update(batch)

    def prepare(self, batch: Batch) -> Transitions:
        returns, discount, later = batch.n_step_returns()
        action = batch.action[: batch.length].flatten(0, 1)
        legal, next_legal = batch.legal(slice(batch.length)), batch.legal(later)
        shape = (2, *action.shape) if action.ndim == 2 else (0,)
        if self.network.branches is not None:
            shape = (*shape[:-1], self.network.branches.n_numbers)
        return Transitions(
            batch=batch,
            augmentation=self.augmentation.drawn(batch.size, batch.device),
            action=action,
            returns=returns.flatten() / self.network.units.scale_for(returns),
            discount=discount.flatten(),
            later=later,
            noise=self.drawn(lambda rng: rng.standard_normal(shape, np.float32)),
            legal=None if legal is None else legal.flatten(0, 1),
            next_legal=None if next_legal is None else next_legal.flatten(0, 1),
        )

    def with_critic_loss(
        self, x: Transitions, values: CriticValues, next_value: Tensor, others: Tensor | int, **statistics: Tensor
    ) -> Loss:
        """Both critics' loss towards `returns + discount·next_value`, plus the `others` and the auxiliary ones."""
        batch, scale = x.batch, self.network.units.scale_for(next_value)
        target = td_target(x.returns, x.discount, next_value)
        critic_loss = x.mean(td_loss(values.q, target, self.settings.loss == "huber").sum(0))
        auxiliary = self.auxiliary_losses(batch, values)
        with torch.no_grad():
            td_error = values.q - target
            priority = td_error.abs().mean(0)
            statistics |= dict(average_q=scale * x.average(values.q.mean(0)), td_error_abs=scale * x.average(priority))
            statistics |= dict(auxiliary, average_loss=critic_loss)
            signed, priority = x.by_step(scale * td_error.mean(0)), x.by_step(priority)
        return Loss(sum(auxiliary.values(), critic_loss + others), statistics, signed, priority, values.embedding)


def embed(network: Any, obs: Obs, training: bool = False) -> Tensor:
    """The torso's features [B, E], which the policy and the critics read."""
    network.set_training(training)
    with training_mode(network) if training else contextlib.nullcontext():
        return network.in_precision(network.torso, network.units(obs)).float()
