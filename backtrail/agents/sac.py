"""Soft actor-critic (Haarnoja et al. 2018), which maximises the return plus α times the policy's entropy.

Discrete actions follow Christodoulou 2019. settings/critics.py says what each setting means.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from backtrail.agents.building import Blueprint
from backtrail.agents.two_critics import TwoCriticAgent, build_loop, codec_for, tables_for
from backtrail.base.errors import UsageError
from backtrail.learners.critics import CriticLearner, CriticValues, Embeddings, Transitions
from backtrail.learners.results import Loss, UpdateResult
from backtrail.learners.target_network import held_fixed
from backtrail.loops.off_policy import OffPolicyLoop
from backtrail.loops.squashed_actor import Sampling
from backtrail.nn.critics import BatchNorm, Moments, Temperature
from backtrail.ops import select, squashed_gaussian, td_loss
from backtrail.ops.policy import log_softmax_over
from backtrail.settings.critics import SacSettings
from backtrail.settings.resolution import PUBLISHED, Resolved, Table, Task, resolve

QUICK = {"lr": 1e-3, "hidden_size": 256, "minibatch_size": 128, "soft_update_tau": 0.01, "n_step": 1}
# Continuous control from vectors follows CrossQ (Bhatt et al. 2024). Batch normalisation keeps the critics steady with
# no lagging target, so that values spread far sooner.
CONTROL = {
    "batch_norm": True,
    "layer_norm": False,
    "soft_update_tau": 1.0,
    "lr": 2e-3,
    "optimization.final_lr_ratio": 0.2,
    "optimization.lr_decay_steps": 100_000,
    "policy_delay": 3,
    "hidden_size": 128,
    "optimization.momentum": 0.5,
}
# Such critics soon settle on the first gait that they see, or on standing still. So they need varied steps.
RANDOM_STEPS, MOST_RANDOM_STEPS = 1000, 10_000  # before learning, for each dimension of the action and in all
MORE_ENTROPY = {"initial_temperature": 0.3, "entropy_per_dimension": -0.5}
# Haarnoja et al. 2018 (Algorithms and Applications). The first weights and random steps are from their code.
PAPER = PUBLISHED | {
    "lr": 3e-4,
    "hidden_size": 256,
    "minibatch_size": 256,
    "soft_update_tau": 0.005,
    "layer_norm": False,
    "replay_capacity": 1_000_000,
    "replay_start_size": 10_000,
    "initial_temperature": 1.0,
    "initialization": "glorot",
}
# Christodoulou 2019, table 2.
PAPER_DISCRETE_SCREEN = PAPER | {
    "first_hidden_size": 0,
    "hidden_size": 512,
    "initialization": "he",
    "minibatch_size": 64,
    "replay_start_size": 20_000,
    "update_interval": 4,
    "target_update_interval": 8000,
    "soft_update_tau": 1.0,
}

Inputs = tuple[Tensor, Any]  # of a critic: an embedding, and the action unless that is one choice


def resolve_sac(agent: Table, preset: str, task: Task, given: Mapping[str, Any]) -> Resolved:
    paper: dict[str, Any] = PAPER_DISCRETE_SCREEN if task.family == "screen" and not task.continuous else PAPER
    if not task.continuous and given.get("entropy_target") is None and given.get("learn_temperature", True):
        paper = paper | {"entropy_share": 0.98}  # Christodoulou 2019
    is_control = task.continuous and task.family in ("vector", "table") and given.get("recurrent") is not True
    takes_batch_norm = given.get("batch_norm", not given.get("layer_norm") and given.get("minibatch_size") != 1)
    quick: dict[str, Any] = QUICK
    if is_control and takes_batch_norm:
        follows = given.get("entropy_target") is None and given.get("learn_temperature", True)
        warm_up = {"replay_start_size": min(RANDOM_STEPS * task.dimensions, MOST_RANDOM_STEPS)}
        quick = QUICK | CONTROL | warm_up | (MORE_ENTROPY if follows else {})
    tables = tables_for(paper if preset == "paper" else quick, agent, preset, task, given)
    if given.get("batch_norm"):
        tables.append(Table("with batch_norm", {"layer_norm": False}))
    return resolve(SacSettings, tables, given)


class SacLearner(CriticLearner):
    settings: SacSettings
    statistic_names = (*CriticLearner.statistic_names, "average_entropy", "temperature")

    def loss(self, tensors: Transitions) -> Loss:
        x, network = tensors, self.network
        target = self.target_network if self.settings.needs_target_network else network
        log_alpha = network.temperature.log_alpha
        alpha = log_alpha.detach().exp()
        embeddings = Embeddings(network, target, x)
        embedding, taken, next_action = embeddings.now, x.action if network.squashes else None, None
        with torch.no_grad():
            next_output, later = network.head(embeddings.later(network)), embeddings.later(target)
            if network.squashes:
                next_action, next_log_prob = self._drawn(next_output, x.noise[1], x.next_legal)
        moments: Moments = {}
        all_q, next_q = self._critics_values(target, (embedding, taken), (later, next_action), moments)

        others: Any = 0
        if not network.squashes:
            next_q, next_entropy = _expected(next_output, next_q.amin(0), x.next_legal)
            q, next_value = select(all_q, x.action.expand(2, -1)), next_q + alpha * next_entropy
        else:
            q, next_value = all_q.mean(-1), next_q.mean(-1).amin(0) - alpha * next_log_prob
        if network.branches is not None:  # with this loss on their spread, each branch learns towards the target
            others = x.mean(td_loss(all_q, q[..., None], self.settings.loss == "huber").mean(-1).sum(0))

        logged = dict(temperature=alpha)
        if self.is_policys_turn:
            output = network.head(embedding.detach())
            if network.squashes:
                action, log_prob = self._drawn(output, x.noise[0], x.legal)
                with held_fixed(network.critics):
                    policy_q, entropy = network.critics(embedding.detach(), action, moments).min(0).values, -log_prob
            else:
                policy_q, entropy = _expected(output, all_q.detach().amin(0), x.legal)
            policy_loss = -x.mean(policy_q + alpha * entropy)
            temperature_loss = log_alpha * x.mean(entropy.detach() - self._entropy_target(x, output))
            others = others + policy_loss + temperature_loss
            logged |= dict(policy_loss=policy_loss, average_entropy=x.average(entropy))
        loss = self.with_critic_loss(x, CriticValues(x.by_step(embedding), q), next_value, others, **logged)
        return loss._replace(state=[moments[layer] for layer in self._batch_norms])

    def after_step(self, result: UpdateResult, loss: Loss) -> None:
        if loss.state:
            self.gradient_step.group.average(loss.state)
        for layer, moments in zip(self._batch_norms, loss.state):
            layer.follow(moments, self.gradient_step.count)

    @property
    def _batch_norms(self) -> list[BatchNorm]:
        return [layer for critic in self.network.critics for layer in critic if isinstance(layer, BatchNorm)]

    def _critics_values(self, target: Any, now: Inputs, later: Inputs, moments: Moments) -> tuple[Tensor, Tensor]:
        """The online critics' values `now`, and the `target`'s `later`. Each is [2, N, actions or branches].

        With batch_norm both go through the critics as one batch, so that they are normalised alike.
        """
        critics, count = self.network.critics, len(now[0])
        if not self.settings.batch_norm:
            return critics.each(*now), target.critics.each(*later)
        both = [None if a is None else torch.cat([a, b]) for a, b in zip(now, later)]
        online = critics.each(*both, moments)
        with torch.no_grad():
            lagging = online if target is self.network else target.critics.each(*both, moments)
        return online[:, :count], lagging[:, count:].detach()

    def _drawn(self, output: Tensor, noise: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor]:
        """An action of the policy, and its log-probability."""
        branches = self.network.branches
        return squashed_gaussian(output, noise) if branches is None else branches.soft_action(output, noise, legal)

    def _entropy_target(self, x: Transitions, output: Tensor) -> Tensor | float:
        wanted, per_dimension = self.settings.entropy_target, self.settings.entropy_per_dimension
        if (branches := self.network.branches) is not None:
            most, numbers = branches.legal(x.legal).sum(-1).clamp(min=1).log().mean(-1), branches.n_numbers
            usual = self.settings.entropy_share * most + per_dimension * numbers
            return usual if wanted is None else (most + numbers * math.log(2)).clamp(max=wanted)
        if self.network.squashes:
            return per_dimension * x.action.shape[1] if wanted is None else wanted
        most = (torch.ones_like(output) if x.legal is None else x.legal).sum(1).clamp(min=1).log()
        return self.settings.entropy_share * most if wanted is None else most.clamp(max=wanted)


def _expected(logits: Tensor, q: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean of `q` [B, A] under the policy over the `legal` actions, and that policy's entropy."""
    log_p = log_softmax_over(logits, legal)
    p = log_p.exp()
    return (p * q).sum(1), -(p * log_p).sum(1)


def build_sac(plan: Blueprint) -> OffPolicyLoop:
    settings, codec = plan.settings, codec_for(plan, "SAC", takes_discrete=True)
    numbers = len(codec.actions.numbers)
    of_choices = math.log(codec.actions.combinations) / max(len(codec.actions.choices), 1)
    least, most = -math.inf if numbers else 0, of_choices + numbers * math.log(2)
    if settings.entropy_target is not None and not least < settings.entropy_target < most:
        raise UsageError(
            f"No policy over {plan.action_space} can keep to entropy_target={settings.entropy_target}. Give a number "
            f"between {least} and {most:.3f}, or leave it out."
        )
    if codec.continuous and settings.entropy_share != SacSettings.entropy_share:
        raise UsageError("entropy_share is for discrete actions. For a Box, give entropy_target.")
    if not numbers and settings.entropy_per_dimension != SacSettings.entropy_per_dimension:
        raise UsageError("entropy_per_dimension is for continuous actions. For discrete ones, give entropy_share.")
    temperature = Temperature(settings.initial_temperature, settings.learn_temperature)
    return build_loop(plan, codec, SacLearner, codec.size + numbers, Sampling(), temperature=temperature)


class SAC(TwoCriticAgent):
    """Soft actor-critic for an `observation_space` and any `action_space` whose Boxes are bounded.

    It takes every one of its `settings`, and the parts `sampler`, `augment`, `auxiliary`, `periodic`, `reward`,
    `columns` and `relabel`. `preset`, `optimizer` and `lr_scheduler` are as for `DQN`. `model` is a built-in torso's
    name or `bt.nn.Torso(module)`. Training samples the policy, unless you give an `explorer`.
    """

    name, settings_type = "sac", SacSettings
    resolve, build = staticmethod(resolve_sac), staticmethod(build_sac)
