"""Proximal policy optimisation with the clipped objective (Schulman et al. 2017).

settings/policy.py says what each setting means, and learners/actor_critic.py has the critic and the advantages.
"""

import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from backtrail.agents.on_policy import OnPolicyAgent, build_actor_critic, resolve_actor_critic
from backtrail.learners.actor_critic import ActorCriticLearner
from backtrail.learners.augmentation import NO_AUGMENTATION
from backtrail.learners.episodes import Episodes, Minibatch, PolicyBatch
from backtrail.learners.results import Loss, UpdateResult
from backtrail.nn.custom import HoldsModule
from backtrail.schedules import Linear
from backtrail.settings.policy import PpoSettings
from backtrail.settings.resolution import PUBLISHED

QUICK = {
    "lr": 1e-3,
    "optimization.final_lr_ratio": 0.1,  # not 0, so that a run that is extended still learns
    "optimization.lr_decay_steps": None,
    "optimization.max_grad_norm": 0.5,
    # The same step moves a narrow Gaussian much further than a wide one, so no fixed rate suits a whole run. The
    # target falls as the rate does, or the adaptation would undo that fall and leave the last policy to chance.
    "target_kl": Linear(0.03, 0.003),
}
VECTOR = QUICK | {"hidden_size": 64, "epochs": 10, "minibatch_size": 128}
ATARI = QUICK | {"lr": 1e-3, "epochs": 3, "value_weight": 1.0}
# The critic's gradient would drown the policy's in the core that they share.
RECURRENT = VECTOR | {"lr": 2e-3, "epochs": 4, "beta": 0.03, "value_weight": 0.05, "gae_lambda": 0.8}
# Schulman et al. 2017, tables 3 and 5. The first weights and the standardised vectors are from their code.
PAPER = PUBLISHED | {
    "small_outputs": True,
    "first_std": 1.0,
    "initialization": "unit_rows",
    "value_weight": 1.0,
    "optimization.max_grad_norm": None,
}
PAPER_MUJOCO = PAPER | {
    "lr": 3e-4,
    "update_interval": 2048,
    "epochs": 10,
    "minibatch_size": 64,
    "beta": 0.0,
    "hidden_size": 64,
}
PAPER_ATARI = PAPER | {
    "lr": 2.5e-4,
    "epochs": 3,
    "clip_eps": Linear(0.1, 0),
    "optimization.final_lr_ratio": 0.0,
    "optimization.lr_decay_steps": None,
}
PRESETS: dict[str, Any] = {
    "quick": VECTOR,
    "quick grid": QUICK,
    "quick screen": ATARI,
    "quick recurrent": RECURRENT,
    # The noise of later rewards hides the small differences that a memory has to be learned from.
    "quick recurrent table": RECURRENT | {"gae_lambda": 0.5},
    "paper": PAPER_MUJOCO | {"normalize_observations": True},
    "paper grid": PAPER_MUJOCO,
    "paper screen": PAPER_ATARI,
}
MOST_GROWTH, LEAST_LR_FACTOR = 1.25, 0.01  # of the learning rate under target_kl: in one rollout, and in all


class PpoLearner(ActorCriticLearner):
    settings: PpoSettings
    is_noisy = False  # whether training changes the network's output, as dropout does
    statistic_names = (*ActorCriticLearner.statistic_names, "approx_kl", "clip_fraction", "lr_factor")

    @functools.cached_property
    def _divergences(self) -> list[float]:
        return []  # each minibatch's approx_kl in the present rollout

    def passes(self, steps: int) -> tuple[int, int]:
        return self.settings.epochs, max(round(steps / self.settings.minibatch_size), 1)

    def loss(self, tensors: PolicyBatch) -> Loss:
        batch, epsilon = tensors, self.scheduled(self.settings.clip_eps)
        policy, _ = self.policy(batch)
        old_log_prob = batch.old_log_prob if batch.log_ratio is None else policy.log_prob.detach() - batch.log_ratio
        log_ratio = (policy.log_prob - old_log_prob) * batch.valid
        ratio = log_ratio.exp()
        surrogate = torch.minimum(ratio * batch.advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * batch.advantage)
        with torch.no_grad():
            kl, clipped = batch.mean(ratio - 1 - log_ratio), batch.mean((ratio - 1).abs() > epsilon)
        return self.with_critic_and_entropy(batch, policy, -batch.mean(surrogate), approx_kl=kl, clip_fraction=clipped)

    def prepare(self, batch: Minibatch) -> PolicyBatch:
        tensors = super().prepare(batch)
        if not self.is_noisy:
            return tensors
        plain = self.minibatch_tensors(batch, NO_AUGMENTATION)
        self.network.set_training(False)
        with torch.no_grad():
            output = self.network(plain.obs, plain.state, plain.previous)[0]
            log_prob = self.extras.log_prob_and_entropy(output, plain.action, plain.legal)[0]
        return tensors._replace(log_ratio=log_prob - plain.old_log_prob)

    def after_step(self, result: UpdateResult, loss: Loss) -> None:
        super().after_step(result, loss)
        result.statistics["lr_factor"] = self.gradient_step.lr_factor
        result.then = lambda: self._divergences.append(result.statistics["approx_kl"])

    def minibatches(self, episodes: Episodes) -> Iterator[Minibatch]:
        """After the last, the learning rate is adapted for the next rollout. The KL grows as its square."""
        self._divergences.clear()
        batches = list(super().minibatches(episodes))
        self.is_noisy = self._training_adds_noise(batches[0])
        yield from batches
        if (target := self.settings.target_kl) is not None and self._divergences:
            step = self.gradient_step
            kl = statistics.fmean(step.group.gather(statistics.fmean(self._divergences)))
            change = math.sqrt(self.clock.value(target) / kl) if kl > 0 else MOST_GROWTH
            step.lr_factor = min(max(step.lr_factor * min(change, MOST_GROWTH), LEAST_LR_FACTOR), 1.0)

    @torch.no_grad()
    def _training_adds_noise(self, first: Minibatch) -> bool:
        """Whether the ratio would differ from 1 before any step: through `augment`, or Dropout and its like."""
        if self.augmentation.parts:
            return True
        if not any(isinstance(module, HoldsModule) for module in self.network.modules()):
            return False
        tensors = super().prepare(first)
        once, again = (self.policy(tensors)[0] for _ in range(2))
        return not (torch.equal(once.embedding, again.embedding) and torch.equal(once.output, again.output))


class PPO(OnPolicyAgent):
    """Proximal policy optimisation, for any `action_space`. It takes every one of its `settings`.

    Every `update_interval` steps, it goes through them `epochs` times in minibatches. `observation_space`, `preset`,
    `model`, `optimizer`, `lr_scheduler` and the parts are as for `REINFORCE`.
    """

    name, settings_type = "ppo", PpoSettings
    resolve = staticmethod(functools.partial(resolve_actor_critic, PpoSettings, PRESETS))
    build = staticmethod(functools.partial(build_actor_critic, "PPO", PpoLearner))
