"""A2C, the synchronous form of the advantage actor-critic of Mnih et al. 2016.

settings/policy.py says what each setting means, and learners/actor_critic.py has the critic and the advantages.
"""

import functools
from typing import Any

from backtrail.agents.on_policy import OnPolicyAgent, build_actor_critic, resolve_actor_critic
from backtrail.learners.actor_critic import ActorCriticLearner
from backtrail.learners.episodes import PolicyBatch
from backtrail.learners.results import Loss
from backtrail.settings.policy import A2cSettings
from backtrail.settings.resolution import PUBLISHED

FALLING_LR = {"optimization.max_grad_norm": 0.5, "optimization.lr_decay_steps": None}
QUICK = FALLING_LR | {
    "lr": 1e-3,
    "optimization.final_lr_ratio": 0.1,  # not 0, so that a run that is extended still learns
    "hidden_size": 64,
    "normalize_advantages": False,
    "beta": 0.001,
}
# On screens one action's advantage is tiny beside the spread of the returns, so advantages get a scale of their own.
SCREEN = FALLING_LR | {
    "lr": 1e-3,
    "update_interval": 256,
    "gae_lambda": 0.95,
    "normalize_advantages": True,
    "value_weight": 0.5,
    "optimization.max_grad_norm": 1.0,
    "optimization.final_lr_ratio": 0.1,
}
# Mnih et al. 2016, with 16 environments of 5 steps each as in OpenAI's Baselines.
PAPER = PUBLISHED | FALLING_LR | {
    "lr": 7e-4,
    "gae_lambda": 1.0,
    "normalize_advantages": False,
    "value_weight": 0.25,
    "small_outputs": True,
    "first_std": 1.0,
    "initialization": "orthogonal",
    "optimization.algorithm": "rmsprop_tf",
    "optimization.final_lr_ratio": 0.0,
}  # fmt: skip
PRESETS: dict[str, Any] = {
    "quick": QUICK,
    # The critic's gradient would drown the policy's in the core that they share.
    "quick recurrent": QUICK | {"value_weight": 0.05, "gae_lambda": 0.8},
    "quick screen": SCREEN,
    "paper": PAPER,
    "paper continuous": {"beta": 1e-4},  # section 9
}


class A2cLearner(ActorCriticLearner):
    def loss(self, tensors: PolicyBatch) -> Loss:
        policy, _ = self.policy(tensors)
        return self.with_critic_and_entropy(tensors, policy, -tensors.mean(policy.log_prob * tensors.advantage))


class A2C(OnPolicyAgent):
    """The advantage actor-critic, for any `action_space`. It takes every one of its `settings`.

    Every `update_interval` steps, it makes one gradient step on all of them. `observation_space`, `preset`, `model`,
    `optimizer`, `lr_scheduler` and the parts are as for `REINFORCE`.
    """

    name, settings_type = "a2c", A2cSettings
    resolve = staticmethod(functools.partial(resolve_actor_critic, A2cSettings, PRESETS))
    build = staticmethod(functools.partial(build_actor_critic, "A2C", A2cLearner))
