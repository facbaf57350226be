"""REINFORCE (Williams 1992), which follows `Σ_t (G_t − b(s_t))·∇ log π(a_t|s_t)` over episodes.

G is the reward-to-go, and b a baseline. settings/policy.py says what each setting means.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backtrail.agents.building import Blueprint
from backtrail.agents.on_policy import OnPolicyAgent, build_on_policy, first_tables
from backtrail.base.observations import Arrays
from backtrail.learners.augmentation import Augmentation
from backtrail.learners.episodes import Episodes, Estimates, Minibatch, PolicyBatch
from backtrail.learners.policy import PolicyExtras, PolicyLearner
from backtrail.learners.results import Loss, UpdateResult
from backtrail.loops.on_policy import OnPolicyLoop
from backtrail.loops.rollout import EpisodeRollout
from backtrail.nn.cores import of_like_length
from backtrail.nn.device import to_host, upload
from backtrail.nn.heads import LinearHead
from backtrail.ops.returns import reward_to_go
from backtrail.settings.policy import ReinforceSettings
from backtrail.settings.resolution import (
    PUBLISHED,
    Resolved,
    Table,
    Task,
    own_model_tables,
    resolve,
)

MOMENTS_RATE = 0.5  # how far each batch moves the mean and variance that normalise the returns
ROWS_AT_ONCE = 256  # observations in a feed-forward backward pass, if they are images
_Piece = tuple[np.ndarray, np.ndarray, np.ndarray | None, Augmentation]  # rows, where they are valid, and the state

# Once every episode succeeds, what is left of the gradient is noise. Normalised advantages and a tight clip each keep
# that noise at full size, and the policy forgets what it has learned. Without them, Adam's steps shrink with it.
VECTOR = {
    "lr": 3e-3,
    "normalize_advantages": False,
    "optimization.max_grad_norm": None,
    "optimization.final_lr_ratio": 0.2,
    "optimization.lr_decay_steps": 200_000,
}
# A core forgets more easily still, and the baseline's loss is noise to it too.
RECURRENT_VECTOR = {
    "backprop_steps": 2048,
    "lr": 5e-4,
    "normalize_advantages": False,
    "baseline_weight": 0.1,
    "optimization.final_lr_ratio": 0.2,
    "optimization.lr_decay_steps": 200_000,
}
# A game can take thousands of steps, so it is learned from in pieces. Short ones make for many updates.
SCREEN = {"lr": 1e-3, "backprop_steps": 32, "max_rollout_steps": 32, "optimization.max_grad_norm": 1.0}
# Williams 1992, with the reward-to-go and baseline of Sutton and Barto's section 13.4.
PAPER = PUBLISHED | {
    "lr": 1e-3,
    "normalize_advantages": False,
    "beta": 0.0,
    "episodes_per_update": 1,
    "whole_episodes": True,
    "bootstrap": False,
    "max_rollout_steps": 1_000_000,
    "optimization.max_grad_norm": None,
}
PAPER_SCREEN = PAPER | {"max_rollout_steps": 27_000, "life_loss_terminal": False}  # an Atari game's longest


def resolve_reinforce(agent: Table, preset: str, task: Task, given: Mapping[str, Any]) -> Resolved:
    if task.family == "screen":
        table = Table(f"{preset} screen", PAPER_SCREEN if preset == "paper" else SCREEN)
    elif preset == "paper":
        table = Table("paper", PAPER)
    elif task.model_has_state or given.get("recurrent") is True:
        table = Table("quick recurrent vector", RECURRENT_VECTOR)
    else:
        table = Table("quick vector", VECTOR)
    tables = [*first_tables(preset, task), table, agent, *own_model_tables(task, given)]
    tables += [Table("with continuous actions", {"beta": 0.0})] * task.continuous
    if task.own_model == "network" and table.values is VECTOR:  # its returns are in the user's units
        tables.append(Table("with your own whole network", {"normalize_advantages": True}))
    if given.get("whole_episodes") is False:
        tables.append(Table("with episodes that are cut", {"bootstrap": True}))
    if task.model_episode_steps:  # its encoder gets a gradient only from a sequence's start
        tables.append(Table("with an encoder-decoder", {"whole_episodes": True}))
    return resolve(ReinforceSettings, tables, given, functools.partial(_reinforce_rules, preset, task))


def _reinforce_rules(preset: str, task: Task, found: Resolved) -> Iterator[Table]:
    settings = found.settings
    if not settings.can_bootstrap:
        yield Table("with no learned value to bootstrap from", {"whole_episodes": True})
    if (preset, task.family) == ("quick", "screen") and (settings.whole_episodes or not settings.can_bootstrap):
        yield Table("with whole episodes", {"max_rollout_steps": 5000})


class Baseline(PolicyExtras):
    """A head on the embedding, if the baseline `is_learned`."""

    moments: Tensor

    def __init__(self, embedding_size: int, is_learned: bool, action_size: int) -> None:
        super().__init__(action_size)
        self.head = LinearHead(embedding_size, 1) if is_learned else None
        self.register_buffer("moments", torch.zeros(3))  # the returns' mean and variance, and whether they are set
        self._moments = [0.0, 0.0, 0.0]  # the buffer's, so that reading them never waits for a GPU
        self.register_load_state_dict_post_hook(_read_moments)

    @torch.no_grad()
    def value(self, obs: Arrays, embedding: Any) -> np.ndarray:
        """The head predicts normalised returns. This scales them back, by the moments of earlier batches."""
        if self.head is None:
            return np.zeros(len(embedding), np.float32)
        mean, variance, _ = self._moments
        return mean + math.sqrt(variance) * to_host(self.head(upload(embedding, self.moments.device)))[:, 0]

    def normalise(self, returns: np.ndarray) -> np.ndarray:
        """Take this batch into the moments, and return its returns in the head's units."""
        mean, variance, is_set = self._moments
        rate, shift = MOMENTS_RATE if is_set else 1.0, returns.mean() - mean
        mean, variance = mean + rate * shift, (1 - rate) * (variance + rate * shift**2) + rate * returns.var()
        variance = max(variance, (1e-3 * mean) ** 2, 1e-30)
        found = np.array([mean, variance, 1], np.float32)
        self._moments = found.tolist()
        self.moments.copy_(upload(found, self.moments.device))
        return (returns - mean) / math.sqrt(variance)


def _read_moments(baseline: Baseline, incompatible_keys: object) -> None:
    baseline._moments = baseline.moments.tolist()


class ReinforceLearner(PolicyLearner):
    extras: Baseline
    settings: ReinforceSettings
    statistic_names, first_statistics = ("average_loss", "average_entropy", "grad_norm"), 2

    def minibatches(self, episodes: Episodes) -> list[Episodes]:
        return [episodes if self.settings.bootstrap else episodes._replace(bootstrap=np.zeros_like(episodes.bootstrap))]

    def update(self, batch: Episodes) -> UpdateResult:
        """The loss is a mean over episodes of sums over steps. Its gradient is summed over the pieces of the batch."""
        state, total = None, torch.zeros((), device=self.device)
        means: dict[str, Tensor | float] = {}
        steps_an_episode = batch.lengths.mean()
        for piece in self.prepare(batch):
            loss = self.loss(piece._replace(state=state) if piece.state is None else piece)
            loss.backward()
            total, state = total + loss.total.detach(), loss.state.detach() if self.network.state_size else None
            for name, value in loss.statistics.items():
                means[name] = means.get(name, 0) + value.detach() * (piece.share / steps_an_episode)
        return UpdateResult(batch.t, batch, total, self.gradient_step(batch.t), {"average_loss": total, **means})

    def prepare(self, batch: Episodes) -> Iterator[PolicyBatch]:
        """Pieces that are small enough for one backward pass. One with no `state` goes on from the piece before it."""
        advantage, target = np.zeros((2, len(batch.reward)), np.float32)
        advantage[batch.order], target[batch.order] = self._advantages(batch)
        for rows, valid, state, drawn in self._sequences(batch) if self.network.state_size else self._steps(batch):
            piece = self.tensors_of(Minibatch(batch.t, batch, Estimates(advantage, target), rows, valid), drawn)
            start = None if state is None else upload(state, self.device)
            yield piece._replace(state=start, share=valid.sum() / len(batch.lengths))

    def _steps(self, episodes: Episodes) -> Iterator[_Piece]:
        """Time does not matter to a feed-forward network, so they are side by side."""
        count = math.ceil(len(episodes.order) / (ROWS_AT_ONCE * (1 if episodes.obs[0].ndim == 4 else 32)))
        for rows in np.array_split(episodes.order[episodes.by_age][None], count, 1):
            state = np.zeros((rows.size, 0), np.float32)
            yield rows, np.ones(rows.shape, bool), state, self.augmentation.drawn(rows.size, self.device)

    def _sequences(self, episodes: Episodes) -> Iterator[_Piece]:
        for some in of_like_length(episodes.lengths):
            rows, valid = episodes.windows(episodes.starts[some], episodes.lengths[some])
            drawn, steps = self.augmentation.drawn(len(some), self.device), self.settings.backprop_steps
            for first in range(0, len(rows), steps):
                time = slice(first, first + steps)
                yield rows[time], valid[time], None if first else episodes.state[some], drawn

    def loss(self, tensors: PolicyBatch) -> Loss:
        batch, settings, extras = tensors, self.settings, self.extras
        policy, state = self.policy(batch)
        _, embedding, log_prob, entropy = policy
        losses = -log_prob * batch.advantage - self.clock.value(settings.beta) * entropy
        if extras.head is not None:
            losses = (
                losses + settings.baseline_weight * 0.5 * (extras.head(embedding)[..., 0] - batch.value_target) ** 2
            )
        auxiliary = self.auxiliary_losses(batch, policy)
        total = batch.share * sum(auxiliary.values(), batch.mean(losses))
        return Loss(total, {"average_entropy": batch.mean(entropy), **auxiliary}, state=state)

    def _advantages(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Advantages and the baseline head's targets, in the episodes' `order`. Batch statistics span all ranks."""
        settings, rows, group = self.settings, episodes.order, self.gradient_step.group
        # A lost life cuts the reward-to-go. A whole episode's return is not cut.
        discount = self.clock.value(settings.gamma) * ~(episodes.terminal[rows] & settings.reward_to_go)
        reward = episodes.reward[rows] + discount * episodes.bootstrap[rows]
        to_go = reward_to_go(reward, discount * (episodes.left > 1), np.zeros(()))
        returns = to_go if settings.reward_to_go else to_go[episodes.starts].repeat(episodes.lengths)
        parts = group.gather(np.stack([returns, to_go, episodes.baseline[rows], episodes.age]))
        returns, to_go, baseline, age = np.hstack(parts)
        if settings.baseline == "mean":  # of the other episodes that got this far, so that the gradient is unbiased
            age = age.astype(np.int64)
            baseline = (np.bincount(age, returns)[age] - returns) / np.maximum(np.bincount(age)[age] - 1, 1)
        advantage = (returns - baseline) / self.network.units.reward_scale
        if settings.normalize_advantages and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        first = sum(part.shape[1] for part in parts[: group.rank])
        mine = slice(first, first + len(rows))
        return advantage[mine], self.extras.normalise(to_go)[mine]


def build_reinforce(plan: Blueprint) -> OnPolicyLoop:
    settings = plan.settings
    return build_on_policy(
        plan,
        "REINFORCE",
        ReinforceLearner,
        lambda network, _, spreads: Baseline(network.embedding_size, settings.baseline == "learned", spreads),
        functools.partial(
            EpisodeRollout,
            episodes=settings.episodes_per_update,
            longest=settings.max_rollout_steps,
            whole=settings.whole_episodes,
        ),
    )


class REINFORCE(OnPolicyAgent):
    """The Monte Carlo policy gradient, for any `action_space`. It takes every one of its `settings`.

    It updates once every environment has ended its share of episodes, on all the steps since the last update.
    `observation_space`, `preset`, `model`, `optimizer` and `lr_scheduler` are as for `DQN`, and so are the parts
    `augment`, `auxiliary`, `periodic`, `reward` and `columns`. The network's output is the logits, or the mean action
    on a scale where a bounded Box runs from −1 to 1. Your own may also return a categorical or Gaussian
    `torch.distributions` object over the environment's actions, as PFRL's policy heads do.
    """

    name, settings_type = "reinforce", ReinforceSettings
    resolve, build = staticmethod(resolve_reinforce), staticmethod(build_reinforce)
