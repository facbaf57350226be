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
from backtrail.learners.results import Loss
from backtrail.learners.target_network import held_fixed
from backtrail.loops.off_policy import OffPolicyLoop
from backtrail.loops.squashed_actor import Sampling
from backtrail.nn.critics import Temperature
from backtrail.ops import select, squashed_gaussian, td_loss
from backtrail.ops.policy import log_softmax_over
from backtrail.settings.critics import SacSettings
from backtrail.settings.resolution import PUBLISHED, Resolved, Table, Task, resolve

QUICK = {"lr": 1e-3, "hidden_size": 256, "minibatch_size": 128, "soft_update_tau": 0.01, "n_step": 1}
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


def resolve_sac(agent: Table, preset: str, task: Task, given: Mapping[str, Any]) -> Resolved:
    paper: dict[str, Any] = PAPER_DISCRETE_SCREEN if task.family == "screen" and not task.continuous else PAPER
    if not task.continuous and given.get("entropy_target") is None and given.get("learn_temperature", True):
        paper = paper | {"entropy_share": 0.98}  # Christodoulou 2019
    return resolve(SacSettings, tables_for(paper if preset == "paper" else QUICK, agent, preset, task, given), given)


class SacLearner(CriticLearner):
    settings: SacSettings
    statistic_names = (*CriticLearner.statistic_names, "average_entropy", "temperature")

    def loss(self, tensors: Transitions) -> Loss:
        x, network, target = tensors, self.network, self.target_network
        log_alpha = network.temperature.log_alpha
        alpha = log_alpha.detach().exp()
        embeddings = Embeddings(network, target, x)
        with torch.no_grad():
            output, later = network.head(embeddings.later(network)), embeddings.later(target)
            if network.squashes:
                action, log_prob = self._drawn(output, x.noise[1], x.next_legal)
                next_value = target.critics(later, action).amin(0) - alpha * log_prob
            else:
                next_q, next_entropy = _expected(output, target.critics(later).amin(0), x.next_legal)
                next_value = next_q + alpha * next_entropy

        embedding = embeddings.now
        output = network.head(embedding.detach())
        if network.squashes:
            q, spread = self._taken(embedding, x.action)
            action, log_prob = self._drawn(output, x.noise[0], x.legal)
            with held_fixed(network.critics):
                policy_q, entropy = network.critics(embedding.detach(), action).min(0).values, -log_prob
        else:
            all_q = network.critics(embedding)
            q, spread = select(all_q, x.action.expand(2, -1)), None
            policy_q, entropy = _expected(output, all_q.detach().amin(0), x.legal)
        policy_loss = -x.mean(policy_q + alpha * entropy)
        temperature_loss = log_alpha * x.mean(entropy.detach() - self._entropy_target(x, output))

        logged = dict(policy_loss=policy_loss, average_entropy=x.average(entropy), temperature=alpha)
        values = CriticValues(x.by_step(embedding), q)
        others = policy_loss + temperature_loss + (0 if spread is None else x.mean(spread))
        return self.with_critic_loss(x, values, next_value, others, **logged)

    def _taken(self, embedding: Tensor, action: Tensor) -> tuple[Tensor, Tensor | None]:
        """The critics' values, and a loss on their branches' spread. With it, each branch learns towards the target."""
        if self.network.branches is None:
            return self.network.critics(embedding, action), None
        each = self.network.critics.by_choice(embedding, action)
        q = each.mean(-1)
        return q, td_loss(each, q[..., None], self.settings.loss == "huber").mean(-1).sum(0)

    def _drawn(self, output: Tensor, noise: Tensor, legal: Tensor | None) -> tuple[Tensor, Tensor]:
        """An action of the policy, and its log-probability."""
        branches = self.network.branches
        return squashed_gaussian(output, noise) if branches is None else branches.soft_action(output, noise, legal)

    def _entropy_target(self, x: Transitions, output: Tensor) -> Tensor | float:
        wanted = self.settings.entropy_target
        if (branches := self.network.branches) is not None:
            most, numbers = branches.legal(x.legal).sum(-1).clamp(min=1).log().mean(-1), branches.n_numbers
            usual = self.settings.entropy_share * most - numbers
            return usual if wanted is None else (most + numbers * math.log(2)).clamp(max=wanted)
        if self.network.squashes:
            return -x.action.shape[1] if wanted is None else wanted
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
