"""What the learners of QMIX and MADDPG share: a batch with an axis for the agents, and the update."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.compat.pettingzoo import ACTING, GONE
from backtrail.learners.base import Learner, LearnerParts, dormant_share
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.results import Loss, UpdateResult
from backtrail.learners.unroll import cut, first_states
from backtrail.nn.cores import Previous, State
from backtrail.nn.members import Members
from backtrail.nn.network import Network, Obs
from backtrail.ops.returns import n_step_returns
from backtrail.ops.td import td_loss, td_target
from backtrail.replay.batch import Batch
from backtrail.settings.teams import TeamSettings


class TeamBatch(NamedTuple):
    """T trained steps, and the R ≥ T rows that they need. M is 1 where one value serves the team, and otherwise N."""

    obs: Obs  # features [R, B, N, D] and status [R, B, N]
    previous: Previous | None
    global_state: Tensor  # [R, B, S]
    legal: Tensor  # [R, B, N, K]
    action: Tensor  # [T, B, N, K]
    valid: Tensor  # [T, B, M], and so are the next three
    returns: Tensor
    discount: Tensor
    bootstrap_index: Tensor
    state: State  # of the online network before the first row; it carries no gradient
    target_state: State
    batch: Batch
    weights: Tensor | None  # the sampler's, [B]
    reward_scale: Tensor | float  # `returns` are in reward units, and the networks' values in units of this
    noise: tuple[Tensor, ...] = ()

    def trained_rows(self) -> tuple[Obs, State, Previous | None]:
        """The online network's arguments."""
        return cut(self.obs, self.state, self.previous, slice(len(self.valid)))

    def targets(self, values: Tensor) -> Tensor:
        """From the values [R, B, M] of all rows."""
        return td_target(self.returns / self.reward_scale, self.discount, values.gather(0, self.bootstrap_index))

    def mean(self, values: Tensor) -> Tensor:
        """Over the valid steps. Padding counts for nothing, whatever it holds."""
        return values.masked_fill(~self.valid, 0).sum() / self.valid.sum()


class TeamLearner(Learner):
    td_loss_name: str
    pooled: bool  # whether the team has one return. Otherwise each agent's own ends when it leaves.
    shared_reward = False

    def __init__(
        self, network: Network, gradient_step: GradientStep, parts: LearnerParts, settings: TeamSettings
    ) -> None:
        super().__init__(network, gradient_step, parts)
        self.huber = settings.loss == "huber"

    def after_step(self, result: UpdateResult, loss: Loss) -> None:
        if self.counts_dormant_units:
            result.statistics["dormant_share"] = dormant_share(self._hidden(TeamLearner.prepare(self, result.batch)))

    def td_loss(self, team: TeamBatch, q_taken: Tensor, targets: Tensor, **others: Tensor) -> Loss:
        """The TD loss of `q_taken` against the `targets`, both [T, B, M], plus the `others` and the auxiliary ones."""
        td_losses = td_loss(q_taken, targets, self.huber)
        weighted = td_losses if team.weights is None else td_losses * team.weights[..., None]
        losses = {**others, self.td_loss_name: team.mean(weighted), **self.auxiliary_losses(team.batch, team)}
        scale, td_error = team.reward_scale, (q_taken.detach() - targets).masked_fill(~team.valid, 0)
        sizes = dict(td_error_abs=td_error.abs(), q_taken_mean=q_taken.detach(), target_mean=targets)
        statistics = losses | {name: scale * team.mean(x) for name, x in sizes.items()}
        return Loss(
            torch.stack(list(losses.values())).sum(), statistics, scale * td_error.mean(-1), td_error.abs().mean(-1)
        )

    def prepare(self, batch: Batch) -> TeamBatch:
        network, device = self.network, batch.device
        states: list[State] = [torch.zeros(batch.size, 0, device=device)] * 2
        if network.state_size:
            states = first_states(batch, [network, self.target_network])
        network.set_training(True)
        arrays = batch.read(self._arrays)
        scale = network.units.scale_for(arrays["returns"])
        return TeamBatch(**arrays, state=states[0], target_state=states[1], batch=batch, reward_scale=scale)

    def _arrays(self, batch: Batch) -> dict[str, Any]:
        store, steps, length = batch.store, batch.steps, batch.length
        count = length + batch.n_step - 1
        reward, terminal, valid = steps.reward[:count], steps.terminal[:count, :, None], steps.valid[:count, :, None]
        if self.pooled or self.shared_reward:
            reward = reward.sum(-1, keepdims=True)
        if not self.pooled:
            _, status = store.read(steps.slots[: count + 1])
            terminal, valid = terminal | (status[1:] == GONE), valid & (status[:-1] == ACTING)
        reward, terminal, counted = (
            np.broadcast_to(x, valid.shape).reshape(count, -1) for x in (reward, terminal, valid)
        )
        found = n_step_returns(reward, terminal, counted, batch.gamma, batch.n_step)
        returns, discount, k = (x.reshape(length, *valid.shape[1:]) for x in found)
        slots = steps.slots[: count + 1]
        return dict(
            obs=store.read(slots),
            previous=store.previous(slots) if self.network.reads_previous else None,
            global_state=store.columns["state"][slots],
            legal=~store.columns["illegal"][slots],
            action=steps.action[:length],
            valid=valid[:length],
            returns=returns,
            discount=discount,
            bootstrap_index=k + np.arange(length)[:, None, None],
            weights=batch.weights,
        )

    @torch.no_grad()
    def _hidden(self, team: TeamBatch) -> Tensor:
        """The last hidden layers of the members that act, side by side."""
        acting = next(module for module in self.network.modules() if isinstance(module, Members))
        seen: list[Tensor] = []
        with acting.head.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            self.network(*team.trained_rows())
        return seen[0].movedim(0, -2).flatten(-2).float()
