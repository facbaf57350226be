"""A policy's actor, and reading the policy from a network of the user's own."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, distributions

from backtrail.base.errors import UsageError
from backtrail.base.observations import Arrays
from backtrail.explorers.base import Decision
from backtrail.learners.policy import PolicyExtras
from backtrail.loops.actor import Actor
from backtrail.loops.codec import Codec
from backtrail.nn.custom import require_shape
from backtrail.nn.device import to_host, upload
from backtrail.nn.network import AnyArray
from backtrail.nn.noise import Noise


class PolicyActor(Actor):
    """A `continuous` policy is Gaussian: it samples, takes the mode if greedy, or lets an explorer add noise."""

    embedding: AnyArray  # of the last decision

    def __init__(self, *arguments: Any, extras: PolicyExtras, continuous: bool | None) -> None:
        super().__init__(*arguments)
        self.extras, self.continuous = extras, continuous

    def value_of(self, obs: Arrays, lanes: np.ndarray) -> np.ndarray:
        """The learned value of the `lanes` among these observations, which the last step led to."""
        return self.extras.value(obs, self.look(obs)[1] if self.extras.reads_embedding else None)[lanes]

    def _decide(self, obs: Arrays, output: AnyArray, embedding: AnyArray, mask: np.ndarray | None, t: int) -> Decision:
        self.embedding = embedding
        values = to_host(output)
        if not self.continuous:
            return Decision(None, values, values, mask, None, output)
        means = values if self.extras.log_std is not None else np.split(values, 2, 1)[0]
        decision = Decision(None, means, means, None, None, output)
        return decision._replace(action=self._numbers(t, decision, slice(None)))

    def _numbers(self, t: int, decision: Decision, places: np.ndarray | slice) -> np.ndarray:
        means = decision.values[:, places]
        if self.explorer.continuous:
            return self.explorer.select_actions(t, means, self.rng)
        if self.policy == "greedy":
            return means
        _, log_std = self.extras.mean_and_log_std(upload(decision.output, self.device))
        return means + to_host(log_std.exp()) * self.rng.standard_normal(means.shape, np.float32)


class PolicyReader:
    """Gives logits, means, or means beside their log standard deviations. `has_spread` says if it was the last."""

    def __init__(self, codec: Codec) -> None:
        self.codec, self.space, self.size, self.has_spread = codec, codec.action_space, codec.size, False

    def __call__(self, returned: Any, noise: Noise) -> Tensor:
        if isinstance(returned, tuple):
            raise UsageError(
                "Your model returns a tuple. Give the policy alone as model=, because the agent makes its own critic."
            )
        returned = returned.base_dist if isinstance(returned, distributions.Independent) else returned
        if isinstance(returned, distributions.Normal) and isinstance(self.space, spaces.Box):
            self.has_spread, mean = True, self._checked(returned.loc.flatten(1))
            centre, reach = (mean.new_tensor(x) for x in (self.codec.actions.centre, self.codec.actions.reach))
            return torch.cat([(mean - centre) / reach, (returned.scale.flatten(1) / reach).log()], 1)
        if isinstance(returned, distributions.Categorical) and self.codec.actions.is_index:
            return self._checked(returned.logits)
        if isinstance(returned, distributions.Distribution):
            raise UsageError(
                f"Your model returns a {type(returned).__name__} for the actions {self.space}. Return a Categorical "
                "for a single choice, a Normal for a Box, or a tensor."
            )
        return self._checked(getattr(returned, "q_values", returned))

    def _checked(self, output: Any) -> Tensor:
        hint = "The last size is the number of actions. If this is only a torso, pass model=bt.nn.Torso(module)."
        require_shape("output", output, (output.shape[0] if getattr(output, "ndim", 0) else "rows", self.size), hint)
        return output
