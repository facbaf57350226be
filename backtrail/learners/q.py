"""What a Q-learner does before and after its loss, which is in agents/dqn.py."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from backtrail.base.errors import UsageError
from backtrail.learners.augmentation import Augmentation
from backtrail.learners.base import Learner, LearnerParts, dormant_share
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.head import Distribution, Valuation
from backtrail.learners.results import Loss, UpdateResult
from backtrail.learners.target import Backup
from backtrail.learners.unroll import first_states, inputs_of
from backtrail.learners.values import Networks, Tensors, Values
from backtrail.nn.network import Network
from backtrail.replay.batch import Batch, Rows
from backtrail.tracing.reach import unwatched


class QLearner(Learner):
    statistic_names = ("average_q", "average_loss", "grad_norm", "td_error_abs", "dormant_share")
    first_statistics = 2

    def __init__(
        self,
        network: Network,
        gradient_step: GradientStep,
        parts: LearnerParts,
        valuation: Valuation,
        target: Callable[[Batch, Values], Backup],
        augmentation: Augmentation,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(network, gradient_step, parts)
        self.valuation, self.head, self.settings = valuation, valuation.head, valuation.settings
        self.target, self.augmentation, self.rng = target, augmentation, rng
        self.networks = Networks(network, self.target_network, valuation, self.bootstrap)

    def bootstrap(self, values: Values, rows: Rows) -> Distribution:
        raise NotImplementedError

    def update(self, batch: Batch) -> UpdateResult:
        with self.network.noise.drawn_from(self.rng, learning=True):  # for a trace, which does not call `noise_of`
            return super().update(batch)

    def after_step(self, result: UpdateResult, loss: Loss) -> None:
        then = self.head.adapt(self.network.layer, loss.output, loss.target, self.gradient_step.group)
        result.then = then if callable(then) else None
        if self.counts_dormant_units:
            result.statistics["dormant_share"] = dormant_share(result.embedding)

    def prepare(self, batch: Batch) -> Tensors:
        network, augmentation = self.network, self.augmentation.drawn(batch.size, batch.device)
        tensors = Tensors(batch, augmentation)
        if network.state_size:
            network.set_training(False)
            with self.noise_of(Tensors(batch, augmentation)):
                tensors.states = first_states(batch, [network, self.target_network], augmentation)
            obs, previous = inputs_of(batch, network)
            tensors.window = augmentation(obs), previous
        return tensors

    def reported(
        self,
        total: Tensor,
        auxiliary: dict[str, Tensor],
        values: Values,
        q: Tensor,
        td_error: Tensor,
        priority: Tensor,
        target: Distribution,
    ) -> Loss:
        """The `total` loss with its statistics. `q` are the values of the actions taken."""
        batch, online = values.batch, values.online
        statistics = dict(average_q=batch.unweighted_mean(q), td_error_abs=batch.unweighted_mean(abs(td_error)))
        statistics |= dict(auxiliary, average_loss=total)
        return Loss(total, statistics, td_error, priority, online.embedding, online.output, target)

    @unwatched
    def noise_of(self, tensors: Tensors) -> AbstractContextManager[None]:
        """Inside, noisy layers draw the same numbers each time that these `tensors` are given."""
        tensors.noise = self.rng.bit_generator.state = tensors.noise or self.rng.bit_generator.state
        return self.network.noise.drawn_from(self.rng, learning=True)


def checked_backup(backup: object, batch: Batch) -> Distribution:
    shape = batch.length, batch.size
    if isinstance(backup, Backup):
        atoms = backup.bootstrap.atoms[..., 0] if isinstance(backup.bootstrap, Distribution) else backup.bootstrap
        if all(isinstance(x, Tensor) for x in (*backup[:2], atoms)) and _broadcast_to(shape, backup, atoms):
            return backup.distribution()
    raise UsageError("A target must return a bt.parts.Backup of [T, B]: batch.length steps of each window.")


def _broadcast_to(shape: tuple[int, int], backup: Backup, atoms: Tensor) -> bool:
    shapes = [backup.returns.shape, backup.discount.shape, atoms.shape]
    if not atoms.is_floating_point():  # they are the rows to bootstrap from, and not their values
        return False
    if shapes == [shape] * 3:
        return backup.weights is None
    try:
        return torch.broadcast_shapes(*shapes)[backup.weights is not None :] == shape
    except RuntimeError:
        return False


def checked_losses(found: object, head: object, action: Tensor) -> tuple[Tensor, Tensor]:
    both = found if isinstance(found, tuple | list) else (found,)
    shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in both]
    if shapes != [action.shape] * 2:
        raise UsageError(
            f"The loss of the head {type(head).__name__} must return (losses, priorities), two tensors of shape "
            f"{tuple(action.shape)}, which is [T, B]. It returned {', '.join(map(str, shapes))}."
        )
    return both[0], both[1]
