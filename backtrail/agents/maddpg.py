"""MADDPG (Lowe et al. 2017). Each agent's critic learns `Q_i(all observations, all actions)` by TD, and its actor
follows that critic's gradient in its own action.

settings/teams.py says what each setting means.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backtrail.agents.building import Blueprint
from backtrail.agents.team import TeamAgent, build_team
from backtrail.base.errors import UsageError
from backtrail.compat.pettingzoo import GONE
from backtrail.learners.base import LearnerParts
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.results import Loss
from backtrail.learners.target_network import held_fixed
from backtrail.learners.teams import TeamBatch, TeamLearner
from backtrail.loops.off_policy import OffPolicyLoop
from backtrail.loops.team_actor import USUAL_CHOOSER, USUAL_NOISE
from backtrail.loops.team_layout import TeamLayout
from backtrail.nn.cores import Kind
from backtrail.nn.device import upload
from backtrail.nn.members import Members
from backtrail.nn.teams import MaddpgNetwork
from backtrail.ops.mixed_actions import gumbel_softmax, log_prob_and_entropy
from backtrail.replay.batch import Batch
from backtrail.settings.resolution import ON_A_TAPE, PUBLISHED, Resolved, Table, Task, resolve
from backtrail.settings.teams import MaddpgSettings

LOG_STD_RANGE = (-3.0, 1.0)
EVERY_PRESET = {"hidden_size": 64, "loss": "squared", "burn_in": 0}
QUICK = EVERY_PRESET | {
    "gamma": 0.95,
    "lr": 1e-3,
    "critic_lr_ratio": 3.0,
    "minibatch_size": 256,
    "update_interval": 32,
    "target_update_interval": 32,
    "soft_update_tau": 0.03,
    "optimization.final_lr_ratio": 0.2,
    "optimization.lr_decay_steps": 200_000,
}
# Lowe et al. 2017.
PAPER = EVERY_PRESET | PUBLISHED | {
    "gamma": 0.95,
    "lr": 1e-2,
    "minibatch_size": 1024,
    "update_interval": 100,
    "target_update_interval": 100,
    "soft_update_tau": 0.01,
    "replay_capacity": 1_000_000,
    "replay_start_size": 25_600,
    "optimization.epsilon": 1e-8,
    "optimization.max_grad_norm": 0.5,
}  # fmt: skip
# By preset: the feed-forward agents' table, and the recurrent ones', whose minibatch counts windows.
PRESETS = {
    "quick": (QUICK, QUICK | ON_A_TAPE),
    "paper": (PAPER, PAPER | {"minibatch_size": 64, "core": "lstm"}),
}


def resolve_maddpg(agent: Table, preset: str, task: Task, given: Mapping[str, Any]) -> Resolved:
    if isinstance(keys := given.get("model_keys"), list | tuple | set):
        given = {**given, "model_keys": ",".join(sorted(keys))}
    halves = {name: given.get(name, given.get("recurrent", False)) for name in ("recurrent_actor", "recurrent_critic")}
    recurrent = True in halves.values()
    if given.get("recurrent") is True and not recurrent:
        raise UsageError("recurrent=True, but neither the actors nor the critics are to be. Leave it out.")
    tables = [Table(f"{preset} {'recurrent ' * recurrent}maddpg", PRESETS[preset][recurrent]), agent]
    tables += [Table("with recurrence", {**halves, "recurrent": True})] * recurrent
    return resolve(MaddpgSettings, tables, {name: x for name, x in given.items() if (name, x) != ("recurrent", False)})


class MaddpgLearner(TeamLearner):
    """`choices` [G, N, K] and `box` [N, K] lay out the actions. `modelled` [N, K] marks what the models learn."""

    statistic_names = (
        *("critic_loss", "actor_loss", "model_loss", "grad_norm", "q_taken_mean", "target_mean"),
        *("td_error_abs", "dormant_share"),
    )
    first_statistics, td_loss_name, pooled = 6, "critic_loss", False
    network: MaddpgNetwork
    target_network: MaddpgNetwork

    def __init__(
        self,
        network: MaddpgNetwork,
        gradient_step: GradientStep,
        parts: LearnerParts,
        settings: MaddpgSettings,
        rng: np.random.Generator,
        choices: Tensor,
        box: Tensor,
        modelled: Tensor,
    ) -> None:
        super().__init__(network, gradient_step, parts, settings)
        self.settings, self.shared_reward, self.rng = settings, settings.shared_reward, rng
        self.choices, self.box, self.modelled = choices, box, modelled
        count = len(box)
        self.own = torch.eye(count, dtype=torch.bool, device=box.device)[:, None, None, :, None]  # [N, 1, 1, N, 1]
        self.others = network.modelled.view(count, count - 1)

    def prepare(self, batch: Batch) -> TeamBatch:
        """With the Gumbel noise of the target actions and of the actors' own."""
        team = super().prepare(batch)
        shapes = [(len(self.box), *team.legal.shape), team.action.shape] if len(self.choices) else []
        draws = self.drawn(lambda rng: [rng.standard_exponential(shape, np.float32) for shape in shapes])
        return team._replace(noise=tuple(-x.clamp(min=1e-20).log() for x in draws))

    def loss(self, team: TeamBatch) -> Loss:
        network, length = self.network, len(team.valid)
        rows, state, legal = team.trained_rows(), team.global_state[:length], team.legal[:length]
        targets, (features, _) = self.targets(team), network.critic_features(*rows)
        q_taken = network.value(features, state, team.action.expand(len(features), -1, -1, -1, -1))

        logits, _ = network.act(*rows)
        own_action = self.sample(logits, legal, *team.noise[1:])
        joint = torch.where(self.own, own_action, team.action)  # its own afresh, the peers' as stored
        with held_fixed(network.critics):  # the actors' loss must not train the critics
            q_own = network.value(features.detach(), state, joint)
        size = (logits * (self.box | self.choices.any(0))).square().sum(-1)
        actor_loss = team.mean(self.settings.logit_penalty * size - q_own)

        model_loss = q_taken.new_zeros(()) if network.models is None else self.model_loss(team)
        return self.td_loss(team, q_taken, targets, actor_loss=actor_loss, model_loss=model_loss)

    @torch.no_grad()
    def targets(self, team: TeamBatch) -> Tensor:
        target, rows = self.target_network, (team.obs, team.target_state, team.previous)
        logits = target.act(*rows)[0].expand(len(self.box), -1, -1, -1, -1)  # [N, R, B, N, K]: as each critic has them
        if target.models is not None:
            predicted = self._placed(target.predict_other_agents(*rows)[0].chunk(2, -1)[0])
            logits = torch.where(self.modelled & ~self.own, predicted, logits)
        actions = self.sample(logits, team.legal, *team.noise[:1]) * (team.obs[1] != GONE)[..., None]
        return team.targets(target.value(target.critic_features(*rows)[0], team.global_state, actions))

    def model_loss(self, team: TeamBatch) -> Tensor:
        """`−log p(the others' stored actions) − λ·entropy`, over the modelled entries."""
        logits, log_std = map(self._placed, self.network.predict_other_agents(*team.trained_rows())[0].chunk(2, -1))
        marks = self.choices & self.modelled, self.box & self.modelled
        log_prob, entropy = log_prob_and_entropy(
            logits, log_std.clamp(*LOG_STD_RANGE), team.action, *marks, team.legal[: len(team.valid)]
        )
        objective = (log_prob + self.settings.model_entropy * entropy) * ~self.own[..., 0]
        return -team.mean(objective.sum(0) / (len(self.box) - 1))

    def sample(self, logits: Tensor, legal: Tensor, gumbel: Tensor | None = None) -> Tensor:
        """Actions through which gradients reach the logits."""
        action = logits.tanh() * self.box
        if gumbel is None:
            return action
        return action + gumbel_softmax(logits, gumbel, self.choices, legal, self.settings.temperature)

    def _placed(self, predictions: Tensor) -> Tensor:
        """[N, T, B, N − 1, K] as [N, T, B, N, K], with zeros in each agent's own place."""
        places = self.others[:, None, None, :, None].expand_as(predictions)
        return predictions.new_zeros((*predictions.shape[:3], *self.box.shape)).scatter(3, places, predictions)


def build_maddpg(plan: Blueprint) -> OffPolicyLoop:
    def learner(
        network: MaddpgNetwork, step: Any, parts: Any, settings: Any, rng: Any, team: TeamLayout
    ) -> MaddpgLearner:
        marks = (upload(x, plan.device) for x in (team.choices, team.box, _modelled(settings, team)))
        return MaddpgLearner(network, step, parts, settings, rng, *marks)

    return build_team(plan, _network, learner, lambda team: copy.copy(USUAL_NOISE if team.box.any() else USUAL_CHOOSER))


class MADDPG(TeamAgent):
    """An actor for each agent, and a critic that sees the whole team (Lowe et al. 2017).

    Its `observation_space`, `action_space`, `preset`, `model`, `optimizer`, `lr_scheduler` and parts are as QMIX's, and
    it takes every one of its `settings`. Choices are explored by sampling and Boxes by Gaussian noise. `explorer`
    replaces whichever of the two is of its kind.
    """

    name, settings_type = "maddpg", MaddpgSettings
    resolve, build = staticmethod(resolve_maddpg), staticmethod(build_maddpg)


def _network(settings: MaddpgSettings, team: TeamLayout, kind: Kind) -> MaddpgNetwork:
    count, n_in, n_out, size = len(team.names), team.n_features, team.n_actions, settings.hidden_size or 64
    if settings.model_others and count < 2:
        raise UsageError("model_others=True needs a team of two or more. Leave it out.")
    gain, core = 0.01 if settings.small_outputs else 1, kind if settings.recurrent_actor else None
    as_actor: dict[str, Any] = dict(core=core, n_previous=n_out, head_gain=gain)
    actors = Members(count, n_in, size, n_out, shared=settings.share_weights, **as_actor)
    memories = models = None
    if settings.recurrent_critic:
        memories = Members(count, count * n_in, size, size, core=kind, n_previous=count * n_out, head_gain=1)
    critics = Members(
        count, count * (n_in + n_out) + team.n_state + (size if memories else 0), 2 * size, 1, head_gain=gain
    )
    if settings.model_others:
        models = Members(count * (count - 1), n_in, size, 2 * n_out, **as_actor)
    return MaddpgNetwork(actors, critics, memories, models, settings.critic_lr_ratio)


def _modelled(settings: MaddpgSettings, team: TeamLayout) -> np.ndarray:
    if settings.model_keys is None:
        return team.exists
    keys, marks = {key.strip() for key in settings.model_keys.split(",")}, np.zeros_like(team.exists)
    parts = [(agent, part) for agent, layout in enumerate(team.actions) for part in layout.parts if part.path]
    known = sorted({str(part.path[0]) for _, part in parts})
    if unknown := sorted(keys - set(known)):
        raise UsageError(f"model_keys names {unknown[0]!r}, but the agents' Dict actions have the keys {known}.")
    for agent, part in parts:
        marks[agent, part.where] = str(part.path[0]) in keys
    return marks
