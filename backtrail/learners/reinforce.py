"""REINFORCE (Williams 1992): the policy gradient of a batch of whole episodes."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.group import Group
from backtrail.base.observations import Arrays
from backtrail.nn.device import upload
from backtrail.nn.heads import LinearHead
from backtrail.nn.network import Network
from backtrail.ops.policy import categorical, gaussian, leave_one_out_mean
from backtrail.ops.returns import reward_to_go
from backtrail.schedules import Clock
from backtrail.settings.policy import PolicySettings

MOMENTS_RATE = 0.5  # how far each batch moves the mean and variance that normalise the returns
ROWS_AT_ONCE = 256  # observations in a feed-forward backward pass, if they are images


class Episodes(NamedTuple):
    """Flat columns with a row for each step. `rows[t, i]` is step t of episode i, where `valid[t, i]`."""

    rows: np.ndarray
    valid: np.ndarray
    state: np.ndarray  # [episodes, S]: the recurrent state at each one's start
    obs: Arrays
    action: np.ndarray
    legal: np.ndarray
    previous_action: np.ndarray
    previous_reward: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    baseline: np.ndarray  # the learned baseline when the step was taken, in reward units
    bootstrap: np.ndarray  # the same for the observation after a truncated episode's last step; otherwise 0


class PolicyExtras(nn.Module):
    """What REINFORCE learns beside its network: the baseline head, and a Gaussian policy's spread."""

    moments: Tensor

    def __init__(self, embedding_size: int, learned_baseline: bool, action_size: int) -> None:
        super().__init__()
        self.head = LinearHead(embedding_size, 1) if learned_baseline else None
        self.log_std = nn.Parameter(torch.full((action_size,), math.log(0.6))) if action_size else None
        self.register_buffer("moments", torch.zeros(3))  # the returns' mean and variance, and whether they are set

    def mean_and_log_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Of a Gaussian policy. A network that returns a distribution brings its own spread."""
        if self.log_std is not None:
            return output, self.log_std
        mean, log_std = output.chunk(2, -1)
        return mean, log_std

    def baseline(self, embedding: Tensor) -> Tensor:
        """The head predicts normalised returns. This scales them back, by the moments of earlier batches."""
        if self.head is None:
            return embedding.new_zeros(embedding.shape[:-1])
        return self.moments[0] + self.moments[1].sqrt() * self.head(embedding)[..., 0]

    def normalise(self, returns: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Take this batch into the moments, and return its returns in the head's units."""
        mean, variance, is_set = self.moments.tolist()
        rate, seen = MOMENTS_RATE if is_set else 1.0, returns[valid]
        shift = seen.mean() - mean
        mean, variance = mean + rate * shift, (1 - rate) * (variance + rate * shift**2) + rate * seen.var()
        variance = max(variance, (1e-3 * mean) ** 2, 1e-12)
        self.moments.copy_(torch.tensor([mean, variance, 1.0]))
        return (returns - mean) / math.sqrt(variance)


class PolicyLearner:
    def __init__(
        self, network: Network, extras: PolicyExtras, settings: PolicySettings, clock: Clock, device: torch.device
    ) -> None:
        self.network, self.extras, self.settings, self.clock, self.device = network, extras, settings, clock, device

    def backward(self, episodes: Episodes, group: Group) -> tuple[float, float]:
        """Leave the gradient of the loss, a mean over episodes of sums over steps. Returns it, and the entropy."""
        advantages, value_targets = self._advantages(episodes, group)
        rows, valid, device = episodes.rows, episodes.valid, self.device
        count, state, length = valid.shape[1], upload(episodes.state, device), self.settings.backprop_steps
        if not self.network.state_size:  # time does not matter, so padding need not be computed
            rows, advantages, value_targets, valid = (
                x[valid][:, None] for x in (rows, advantages, value_targets, valid)
            )
            state, length = state[:1], ROWS_AT_ONCE * (1 if episodes.obs[0].ndim == 4 else 32)
        self.network.set_training(True)
        totals = torch.zeros(2, device=device)
        for start in range(0, len(rows), length):
            at = rows[start : start + length]
            loss_weight, advantage, value_target = (
                upload(x[start : start + length].astype(np.float32), device) for x in (valid, advantages, value_targets)
            )
            previous = upload(episodes.previous_action[at], device), upload(episodes.previous_reward[at], device)
            obs = tuple(upload(x[at], device) for x in episodes.obs)
            output, embedding, state = self.network(obs, state.detach(), previous)
            action = upload(episodes.action[at], device)
            if action.ndim == 2:
                log_p, entropy = categorical(output, action, upload(episodes.legal[at], device))
            else:
                log_p, entropy = gaussian(*self.extras.mean_and_log_std(output), action)
            losses = -log_p * advantage - self.clock.value(self.settings.beta) * entropy
            if self.extras.head is not None:
                value_error = self.extras.head(embedding)[..., 0] - value_target
                losses = losses + self.settings.baseline_weight * 0.5 * value_error**2
            loss = (losses * loss_weight).sum() / count
            loss.backward()
            totals += torch.stack([loss, (entropy * loss_weight).sum() / valid.sum()]).detach()
        total_loss, mean_entropy = totals.tolist()
        return total_loss, mean_entropy

    def _advantages(self, episodes: Episodes, group: Group) -> tuple[np.ndarray, np.ndarray]:
        """Advantages and the baseline head's targets, [T, episodes]. Batch statistics span all ranks."""
        settings, rows, valid = self.settings, episodes.rows, episodes.valid
        # A lost life cuts the reward-to-go. A whole episode's return is not cut.
        discount = self.clock.value(settings.gamma) * ~(episodes.terminal[rows] & settings.reward_to_go)
        reward = (episodes.reward[rows] + discount * episodes.bootstrap[rows]) * valid
        to_go = reward_to_go(reward, discount, np.zeros(valid.shape[1]))
        own = np.stack([to_go if settings.reward_to_go else to_go[:1] * valid, to_go, episodes.baseline[rows], valid])
        parts = group.gather(own)
        longest = max(part.shape[1] for part in parts)
        returns, to_go, baseline, flags = np.concatenate(
            [np.pad(x, ((0, 0), (0, longest - x.shape[1]), (0, 0))) for x in parts], 2
        )
        everywhere = flags > 0
        if settings.baseline == "mean":
            baseline = leave_one_out_mean(returns, everywhere)
        advantage = returns - baseline
        if settings.normalize_advantages and everywhere.sum() > 1:
            advantage = (advantage - advantage[everywhere].mean()) / (advantage[everywhere].std() + 1e-8)
        value_target = self.extras.normalise(to_go, everywhere)
        mine = np.s_[: len(rows), group.rank * rows.shape[1] : (group.rank + 1) * rows.shape[1]]
        return advantage[mine] * valid, value_target[mine] * valid
