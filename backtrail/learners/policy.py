"""What the learners of REINFORCE, A2C and PPO share."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.observations import Arrays
from backtrail.learners.augmentation import Augmentation
from backtrail.learners.base import Learner, LearnerParts
from backtrail.learners.compilation import compiled
from backtrail.learners.episodes import Episodes, PolicyBatch, PolicyValues
from backtrail.learners.gradient_step import GradientStep
from backtrail.nn.device import upload
from backtrail.nn.network import AnyArray, Network
from backtrail.ops.policy import categorical, gaussian


class PolicyExtras(nn.Module):
    """What is learned beside the network: a state's value, and a Gaussian policy's spread for `action_size` numbers."""

    def __init__(self, action_size: int, first_std: float = 0.6) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((action_size,), math.log(first_std))) if action_size else None

    def mean_and_log_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Of a Gaussian policy. A network that returns a distribution brings its own spread."""
        if self.log_std is not None:
            return output, self.log_std
        mean, log_std = output.chunk(2, -1)
        return mean, log_std

    def log_prob_and_entropy(self, output: Tensor, action: Tensor, legal: Tensor) -> tuple[Tensor, Tensor]:
        if action.is_floating_point():
            return gaussian(*self.mean_and_log_std(output), action)
        return categorical(output, action, legal)

    @property
    def reads_embedding(self) -> bool:
        """If `value` does not, a whole rollout is valued at once."""
        return True

    def value(self, obs: Arrays, embedding: AnyArray) -> np.ndarray:
        """Of stored observations [B] and their `embedding`, in the rewards' units."""
        raise NotImplementedError


class PolicyLearner(Learner):
    has_target_network = False
    recent_updates = 1  # how many the logged statistics are a mean over
    reads_policy = False  # whether a rollout must keep the network's output and state at each step

    def __init__(
        self,
        network: Network,
        gradient_step: GradientStep,
        parts: LearnerParts,
        extras: PolicyExtras,
        settings: Any,
        augmentation: Augmentation,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(network, gradient_step, parts)
        self.extras: Any = extras
        self.settings, self.augmentation, self.rng, self.clock = settings, augmentation, rng, gradient_step.clock
        self.device = gradient_step.parameters[0].device
        self.modules.append(extras)
        self._unroll = compiled(network.__call__, settings.optimization.compile)

    def batches(self, episodes: Episodes) -> Iterable[Any]:
        """What to `update` on, in turn, to learn from these `episodes`."""
        return [episodes]

    def policy(self, batch: PolicyBatch) -> tuple[PolicyValues, Tensor]:
        """What the present policy makes of the `batch`, and the recurrent state after it."""
        self.network.set_training(True)
        output, embedding, state = self._unroll(batch.obs, batch.state, batch.previous)
        log_prob, entropy = self.extras.log_prob_and_entropy(output, batch.action, batch.legal)
        return PolicyValues(output, embedding, log_prob, entropy), state

    def tensors_of(
        self, episodes: Episodes, rows: np.ndarray, augment: Augmentation, share: float, **arrays: np.ndarray
    ) -> PolicyBatch:
        """These `rows` [T, B] on the device. `arrays` are the fields that the `episodes` do not hold."""
        device = self.device
        arrays |= {name: getattr(episodes, name)[rows] for name in ("action", "legal", "reward", "terminal")}
        return PolicyBatch(
            length=len(rows),
            obs=augment(tuple(upload(x, device) for x in episodes.observations(rows))),
            previous=(upload(episodes.previous_action[rows], device), upload(episodes.previous_reward[rows], device)),
            columns={name: upload(x[rows], device) for name, x in episodes.columns.items()},
            share=share,
            **{name: upload(x, device) for name, x in arrays.items()},
        )
