"""REINFORCE's actor, and reading the policy from a network of the user's own."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, distributions

from backtrail.agents.actor import Actor, Decision
from backtrail.base.errors import UsageError
from backtrail.base.observations import Arrays
from backtrail.learners.reinforce import PolicyExtras
from backtrail.nn.custom import require_shape
from backtrail.nn.device import to_host, upload
from backtrail.nn.network import AnyArray
from backtrail.nn.noise import Noise


class PolicyActor(Actor):
    """With `extras` the policy is Gaussian: it samples, takes the mode if greedy, or lets an explorer add noise."""

    embedding: AnyArray  # of the last decision

    def __init__(self, *arguments: Any, extras: PolicyExtras | None) -> None:
        super().__init__(*arguments)
        self.extras = extras

    def _decide(self, obs: Arrays, output: AnyArray, embedding: AnyArray, mask: np.ndarray | None, t: int) -> Decision:
        self.embedding = embedding
        if self.extras is None:
            return super()._decide(obs, output, embedding, mask, t)
        mean, log_std = self.extras.mean_and_log_std(upload(output, self.device))
        action = means = to_host(mean)
        if self.explorer.continuous:
            action = self.explorer.select_actions(t, means, self.rng)
        elif self.policy != "greedy":
            action = means + to_host(log_std.exp()) * self.rng.standard_normal(means.shape, np.float32)
        return Decision(action, means, means, None, None, output)


class PolicyReader:
    """Gives logits, means, or means beside their log standard deviations. `has_spread` says if it was the last."""

    def __init__(self, space: spaces.Space, size: int) -> None:
        self.space, self.size, self.has_spread = space, size, False

    def __call__(self, returned: Any, noise: Noise) -> Tensor:
        returned = returned.base_dist if isinstance(returned, distributions.Independent) else returned
        if isinstance(returned, distributions.Normal) and isinstance(self.space, spaces.Box):
            self.has_spread, mean = True, self._checked(returned.loc.flatten(1))
            centre, reach = (mean.new_tensor(x).flatten() for x in action_scale(self.space))
            return torch.cat([(mean - centre) / reach, (returned.scale.flatten(1) / reach).log()], 1)
        if isinstance(returned, distributions.Categorical) and not isinstance(self.space, spaces.Box):
            return self._checked(returned.logits)
        if isinstance(returned, distributions.Distribution):
            raise UsageError(
                f"Your model returns a {type(returned).__name__} for the actions {self.space}. Return a Categorical "
                "for discrete ones, a Normal for a Box, or a tensor."
            )
        return self._checked(getattr(returned, "q_values", returned))

    def _checked(self, output: Any) -> Tensor:
        hint = "The last size is the number of actions. If this is only a torso, pass model=bt.nn.Torso(module)."
        require_shape("output", output, (output.shape[0] if getattr(output, "ndim", 0) else "rows", self.size), hint)
        return output


def action_scale(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half-width of each dimension that is bounded on both sides; 0 and 1 for the others."""
    bounded = (np.abs(space.low) < 1e6) & (np.abs(space.high) < 1e6)
    low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
    return (high + low) / 2, (high - low) / 2
