"""The Q-learner: any head and any target, on transitions or on recurrent windows."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from backtrail.base.errors import UsageError
from backtrail.learners.augmentation import Augmentation
from backtrail.learners.base import Auxiliary, Learner, UpdateResult
from backtrail.learners.compilation import compiled
from backtrail.learners.dense_q import DenseUpdate
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.head import ActionValues, Distribution, Valuation
from backtrail.learners.target import Backup, Teacher
from backtrail.learners.values import Networks, TransitionValues, Values, WindowValues
from backtrail.nn.network import Network
from backtrail.ops.td import action_gap, rescale, select
from backtrail.replay.batch import Batch


class QLearner(Learner):
    """`is_plain` says that the head and the target are the built-in scalar and n-step ones, apart from a `teacher`."""

    statistic_names = ("average_q", "average_loss", "grad_norm", "td_error_abs", "dormant_share")
    first_statistics = 2

    def __init__(
        self,
        network: Network,
        gradient_step: GradientStep,
        auxiliary: Mapping[str, Auxiliary],
        valuation: Valuation,
        target: Callable[[Batch, Values], Backup],
        augmentation: Callable[[int], Augmentation],
        rng: np.random.Generator,
        is_plain: bool,
        teacher: Teacher | None = None,
    ) -> None:
        super().__init__(network, gradient_step, auxiliary)
        self.head, self.settings = head, settings = valuation
        self.target, self.augmentation, self.rng = target, augmentation, rng
        wanted = settings.optimization.compile
        step, unroll = compiled(network.step, wanted), compiled(network.__call__, wanted)
        self.networks = Networks(network, self.target_network, valuation, step, unroll)
        self._head_loss = compiled(head.loss, wanted)
        is_plain = is_plain and not (auxiliary or settings.value_rescaling or settings.advantage_learning)
        self._dense_update = (
            DenseUpdate(network, self.target_network, settings, gradient_step, teacher) if is_plain else None
        )

    def update(self, batch: Batch) -> UpdateResult:
        if self._dense_update and (result := self._dense_update(batch)):
            result.statistics |= self._dormant_share(lambda: result.embedding)
            return result
        with self.network.noise.drawn_from(self.rng, learning=True):
            kind = WindowValues if self.network.state_size else TransitionValues
            values = kind(self.networks, batch, self.augmentation(len(batch.starts)))
            target = self._target(batch, values)
            action = values.actions_taken()
            losses, priority = self._head_loss(values.online.output, action, target)
            auxiliary = self._auxiliary_losses(batch, values)
        loss = sum(auxiliary.values(), batch.mean(losses))
        q, td_error = values.taken(action, target)
        grad_norm = self._step(loss, batch.t)
        self.head.adapt(self.network.layer, values.online.output, target, self.gradient_step.group)
        return self._result(values, loss, grad_norm, auxiliary, q, td_error, priority)

    def _target(self, batch: Batch, values: Values) -> Distribution:
        """In the units that the head learns."""
        with torch.no_grad():
            backup = self.target(batch, values)
            target = backup.distribution() if isinstance(backup, Backup) else None
            if target is None or target.atoms.shape[:-1] != (batch.length, len(batch.starts)):
                raise UsageError("A target must return a bt.parts.Backup of [T, B]: batch.length steps of each window.")
            if self.settings.advantage_learning:
                online = values.online  # not its own `q`, which would be cached without gradients for other losses
                q = ActionValues(online.valuation, online.output.detach()).q
                gap = action_gap(q, select(q, values.actions_taken()), online.legal)
                target = target.shifted(-self.settings.advantage_learning * gap)
            if self.settings.value_rescaling:
                target = Distribution(target.mean()[..., None]) if self.head.is_scalar else target
                target = target._replace(atoms=rescale(target.atoms))
        return target

    def _result(
        self,
        values: Values,
        loss: Tensor,
        grad_norm: float | Tensor,
        auxiliary: dict[str, Tensor],
        q: Tensor,
        td_error: Tensor,
        priority: Tensor,
    ) -> UpdateResult:
        batch, embedding, loss = values.batch, values.online.embedding, loss.detach()
        statistics = {
            "average_q": batch.unweighted_mean(q),
            "average_loss": loss,
            "td_error_abs": batch.unweighted_mean(abs(td_error)),
            **{name: value.detach() for name, value in auxiliary.items()},
            **self._dormant_share(lambda: embedding),
        }
        return UpdateResult(batch.t, batch, loss, grad_norm, statistics, td_error, priority, embedding)
