"""Q-learning with a branch of action values for each choice of an action in parts (Tavakoli et al. 2018).

Each branch takes its own best value, and all learn towards one target, `r + γ·mean of the branches' Q′(s′, a′)`.
"""

from typing import Any

import torch
from torch import Tensor

from backtrail.base.errors import UsageError
from backtrail.learners.head import ActionValues, Distribution
from backtrail.learners.q import QLearner, checked_backup
from backtrail.learners.results import Loss
from backtrail.learners.values import Tensors, Values
from backtrail.nn.branches import Branches
from backtrail.parts import BUILT_IN, Munchausen
from backtrail.replay.batch import Rows
from backtrail.settings.q import QSettings


class BranchingLearner(QLearner):
    def __init__(self, *arguments: Any, branches: Branches) -> None:
        super().__init__(*arguments)
        self.branches = branches

    def bootstrap(self, values: Values, rows: Rows) -> Distribution:
        later = values.target_at(rows)
        selector = values.online_at(rows) if self.settings.double else later
        return _averaged(later.distribution, self.branches.best(selector.scores, selector.legal))

    def loss(self, tensors: Tensors) -> Loss:
        batch, valuation = tensors.batch, self.valuation
        with self.noise_of(tensors):
            values = Values(self.networks, tensors)
            taken, output = self.branches.best(values.actions_taken()), values.online.output
            with torch.no_grad():
                returns = checked_backup(self.target(batch, values), batch)
                target = valuation.in_learned_units(returns)
            losses, priority = self._branch_losses(output, taken, target)
            values.td_loss = batch.mean(losses.detach())
            auxiliary = self.auxiliary_losses(batch, values)
        total = sum(auxiliary.values(), batch.mean(losses))
        q = _averaged(ActionValues(valuation, output.detach()).distribution, taken).mean()
        return self.reported(total, auxiliary, values, q, q - returns.mean(), priority, target)

    def _branch_losses(self, output: Tensor, taken: Tensor, target: Distribution) -> tuple[Tensor, Tensor]:
        """The head's loss and priority [T, B], averaged over the branches. It gets each as a step with one action."""
        count = taken.shape[-1]

        def for_each_branch(x: Tensor) -> Tensor:
            return x[:, :, None].expand(-1, -1, count, *x.shape[2:]).flatten(1, 2)

        own = _entries(output, taken).flatten(1, 2)[:, :, None]
        if output.shape[2] > self.branches.size:  # the support or the fractions, which all actions share
            own = torch.cat([own, for_each_branch(output[:, :, self.branches.size :])], 2)
        shared = Distribution(
            for_each_branch(target.atoms), None if target.probs is None else for_each_branch(target.probs)
        )
        losses, priority = self.head.loss(own, torch.zeros_like(taken).flatten(1), shared)
        return losses.unflatten(1, (-1, count)).mean(2), priority.unflatten(1, (-1, count)).mean(2)


def _entries(values: Tensor, places: Tensor) -> Tensor:
    """From [..., A] or [..., A, N], those at the `places` [..., G]."""
    rest = values.shape[places.ndim :]
    return values.gather(places.ndim - 1, places.reshape(*places.shape, *[1] * len(rest)).expand(*places.shape, *rest))


def _averaged(returns: Distribution, places: Tensor) -> Distribution:
    """From [..., A, N], the average of the branches' entries at `places`, atom by atom."""
    probs = None if returns.probs is None else _entries(returns.probs, places).mean(-2)
    return Distribution(_entries(returns.atoms, places).mean(-2), probs)


def require_branching(settings: QSettings, head: object, target: object, combinations: int) -> None:
    """Refuses what needs each whole action to be one choice."""
    needs = {
        "A planner": settings.memory_weight,
        "advantage_learning": settings.advantage_learning,
        "priorities.initial='acting'": settings.notes_acting_values,
        "recurrence.previous_inputs": settings.recurrent and settings.recurrence.previous_inputs,
        "The Munchausen target": isinstance(target, Munchausen),
        "A head of your own": type(head) not in BUILT_IN["head"],
    }
    if refused := [name for name, is_used in needs.items() if is_used]:
        raise UsageError(
            f"{refused[0]} needs one choice among the {combinations:,} combinations of these actions, but they "
            f"branch beyond joint_actions={settings.joint_actions:,}, which can be raised to 4,096. Leave it out."
        )
