"""TD3 (Fujimoto et al. 2018): a deterministic policy that climbs a critic, with smoothed targets and a delay.

settings/critics.py says what each setting means.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from backtrail.agents.building import Blueprint
from backtrail.agents.two_critics import TwoCriticAgent, build_loop, codec_for, tables_for
from backtrail.explorers import AdditiveGaussian
from backtrail.learners.critics import CriticLearner, CriticValues, Embeddings, Transitions
from backtrail.learners.results import Loss
from backtrail.learners.target_network import held_fixed
from backtrail.loops.off_policy import OffPolicyLoop
from backtrail.ops import smoothed_action
from backtrail.settings.critics import Td3Settings
from backtrail.settings.resolution import PUBLISHED, Resolved, Table, Task, resolve

NOISE = 0.1  # of training and of stochastic evaluation, where the bounds are ±1
QUICK = {"lr": 1e-3, "hidden_size": 256, "minibatch_size": 128, "soft_update_tau": 0.01, "n_step": 1}
# Fujimoto et al. 2018, section 6.1.
PAPER = PUBLISHED | {
    "lr": 1e-3,
    "first_hidden_size": 400,
    "hidden_size": 300,
    "minibatch_size": 100,
    "target_update_interval": 2,
    "soft_update_tau": 0.005,
    "layer_norm": False,
    "replay_capacity": 1_000_000,
    "replay_start_size": 10_000,
    "saturation_penalty": 0.0,
}


def resolve_td3(agent: Table, preset: str, task: Task, given: Mapping[str, Any]) -> Resolved:
    return resolve(Td3Settings, tables_for(PAPER if preset == "paper" else QUICK, agent, preset, task, given), given)


class Td3Learner(CriticLearner):
    settings: Td3Settings

    def loss(self, tensors: Transitions) -> Loss:
        x, network, target, settings = tensors, self.network, self.target_network, self.settings
        embeddings = Embeddings(network, target, x)
        with torch.no_grad():
            later, noise = embeddings.later(target), settings.target_noise * x.noise[1]
            action = smoothed_action(target.head(later).tanh(), noise, settings.target_noise_clip)
            next_value = target.critics(later, action).amin(0)

        embedding = embeddings.now
        values = CriticValues(x.by_step(embedding), network.critics(embedding, x.action))
        if not self.is_policys_turn:
            return self.with_critic_loss(x, values, next_value, 0)
        output = network.head(embedding.detach())
        with held_fixed(first := network.critics[0]):
            policy_q = first(torch.cat([embedding.detach(), output.tanh()], 1))[:, 0]
        policy_loss = x.mean(settings.saturation_penalty * output.square().mean(1) - policy_q)
        return self.with_critic_loss(x, values, next_value, policy_loss, policy_loss=policy_loss)


def build_td3(plan: Blueprint) -> OffPolicyLoop:
    codec = codec_for(plan, "TD3", takes_discrete=False)
    return build_loop(plan, codec, Td3Learner, codec.size, AdditiveGaussian(NOISE))


class TD3(TwoCriticAgent):
    """Twin delayed deep deterministic policy gradients, for an `observation_space` and a bounded Box `action_space`.

    Its `settings`, parts, `preset`, `model`, `optimizer` and `lr_scheduler` are given as for `SAC`. The `explorer`
    adds its noise on a scale where the bounds are −1 and 1.
    """

    name, settings_type = "td3", Td3Settings
    defaults: ClassVar[dict[str, Any]] = {"explorer": f"AdditiveGaussian({NOISE})"}
    resolve, build = staticmethod(resolve_td3), staticmethod(build_td3)
