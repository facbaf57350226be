"""What SAC and TD3 share: two critics that learn towards the lower of their targets' values."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.learners.augmentation import Augmentation
from backtrail.learners.base import Learner, LearnerParts
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.results import Loss
from backtrail.nn.modes import training_mode
from backtrail.nn.network import Network, Obs
from backtrail.ops.td import td_loss, td_target
from backtrail.replay.batch import Batch


class Transitions(NamedTuple):
    """B steps on the device. `next_obs` is n steps on, and `returns` are in the network's units.

    `noise` [2, B, D] is standard normal, for continuous actions at `obs` and at `next_obs`.
    """

    batch: Batch
    obs: Obs
    action: Tensor
    returns: Tensor
    discount: Tensor
    next_obs: Obs
    noise: Tensor
    legal: Tensor | None
    next_legal: Tensor | None


class CriticValues(NamedTuple):
    """What an auxiliary loss is given: the torso's `embedding` [1, B, E], and `q` [2, B] for the actions taken."""

    embedding: Tensor
    q: Tensor


class CriticLearner(Learner):
    """The network's `head` is the policy. Its torso learns from the `critics` alone."""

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

    def prepare(self, batch: Batch) -> Transitions:
        augmented = self.augmentation.drawn(batch.size, batch.device)
        returns, discount, later = batch.n_step_returns()
        action = batch.action[0]
        shape = (2, *action.shape) if action.ndim == 2 else (0,)
        if self.network.branches is not None:
            shape = (*shape[:-1], self.network.branches.n_numbers)
        next_legal = batch.legal(later)
        return Transitions(
            batch=batch,
            obs=augmented(batch.stored_observations(0)),
            action=action,
            returns=returns[0] / self.network.units.scale_for(returns),
            discount=discount[0],
            next_obs=augmented(tuple([x[0] for x in batch.stored_observations(later)])),
            noise=self.drawn(lambda rng: rng.standard_normal(shape, np.float32)),
            legal=batch.legal(0),
            next_legal=None if next_legal is None else next_legal[0],
        )

    def with_critic_loss(
        self, x: Transitions, values: CriticValues, next_value: Tensor, others: Tensor | int, **statistics: Tensor
    ) -> Loss:
        """Both critics' loss towards `returns + discount·next_value`, plus the `others` and the auxiliary ones."""
        batch, scale = x.batch, self.network.units.scale_for(next_value)
        target = td_target(x.returns, x.discount, next_value)
        critic_loss = batch.mean(td_loss(values.q, target, self.settings.loss == "huber").sum(0))
        auxiliary = self.auxiliary_losses(batch, values)
        with torch.no_grad():
            td_error = values.q - target
            priority = td_error.abs().mean(0, keepdim=True)
            statistics |= dict(average_q=scale * values.q.mean(), td_error_abs=scale * priority.mean())
            statistics |= dict(auxiliary, average_loss=critic_loss)
            signed = scale * td_error.mean(0, keepdim=True)
        return Loss(sum(auxiliary.values(), critic_loss + others), statistics, signed, priority, values.embedding)


def embed(network: Any, obs: Obs, training: bool = False) -> Tensor:
    """The torso's features [B, E], which the policy and the critics read."""
    network.set_training(training)
    with training_mode(network) if training else contextlib.nullcontext():
        return network.in_precision(network.torso, network.units(obs)).float()
