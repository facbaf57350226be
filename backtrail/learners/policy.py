"""What the learners of REINFORCE, A2C and PPO share."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.observations import Arrays
from backtrail.learners.augmentation import Augmentation
from backtrail.learners.base import Learner, LearnerParts
from backtrail.learners.episodes import Episodes, Minibatch, PolicyBatch, PolicyValues
from backtrail.learners.gradient_step import GradientStep
from backtrail.nn.branches import Branches
from backtrail.nn.device import narrowed, upload
from backtrail.nn.modes import RolloutStatistics, by_running_statistics, training_mode
from backtrail.nn.network import Network
from backtrail.ops.policy import categorical, gaussian
from backtrail.tracing.recording import read


class PolicyExtras(nn.Module):
    """What is learned beside the network: a state's value, and a Gaussian policy's spread for `action_size` numbers."""

    def __init__(self, action_size: int, first_std: float = 0.6) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((action_size,), math.log(first_std))) if action_size else None
        self.branches: Branches | None = None  # for actions in parts

    def mean_and_log_std(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Of a Gaussian policy. A network that returns a distribution brings its own spread."""
        if self.log_std is not None:
            return output, self.log_std
        mean, log_std = output.chunk(2, -1)
        return mean, log_std

    def log_prob_and_entropy(self, output: Tensor, action: Tensor, legal: Tensor) -> tuple[Tensor, Tensor]:
        if self.branches is not None:
            return self.branches.log_prob_and_entropy(output, self.log_std, action, legal)
        if action.is_floating_point():
            return gaussian(*self.mean_and_log_std(output), action)
        return categorical(output, action, legal)

    @property
    def reads_embedding(self) -> bool:
        """If `value` does not, a whole rollout is valued at once."""
        return True

    def value(self, obs: Arrays, embedding: Any) -> np.ndarray:
        """Of stored observations [B] and their `embedding`, in the rewards' units."""
        raise NotImplementedError


class PolicyLearner(Learner):
    has_target_network = False
    auxiliary_batch_norm = staticmethod(by_running_statistics)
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
        self._batch_norm = RolloutStatistics()

    def batches(self, episodes: Episodes) -> Iterator[Any]:
        """What to `update` on, in turn, to learn from these `episodes`."""
        yield from self.minibatches(episodes)
        self._batch_norm.end_rollout(len(episodes.order), learns=self.settings.lr != 0)

    def minibatches(self, episodes: Episodes) -> Iterable[Any]:
        raise NotImplementedError

    def auxiliary_losses(self, batch: PolicyBatch, values: object) -> dict[str, Tensor]:
        """Parts get float32, where the network's units take float64."""
        if not self.auxiliary:
            return {}
        obs = tuple(x.float() if x.dtype == torch.float64 else x for x in batch.obs)
        return super().auxiliary_losses(batch._replace(obs=obs), values)

    def policy(self, batch: PolicyBatch) -> tuple[PolicyValues, Tensor]:
        """What the present policy makes of the `batch`, and the recurrent state after it."""
        with training_mode(self.network, batch.valid, self._batch_norm):
            output, embedding, state = self.network(batch.obs, batch.state, batch.previous)
        log_prob, entropy = self.extras.log_prob_and_entropy(output, batch.action, batch.legal)
        return PolicyValues(output, embedding, log_prob, entropy), state

    def tensors_of(self, batch: Minibatch, augment: Augmentation) -> PolicyBatch:
        """On the device, with no recurrent state. A trace reads only those that its loss uses."""

        def column(name: str, holder: str = "episodes") -> Any:
            of = operator.attrgetter(f"{holder}.{name}")
            return self.read(batch, lambda x: None if of(x) is None else narrowed(of(x).take(x.rows, 0)))

        return PolicyBatch(
            length=batch.length,
            obs=augment(self.read(batch, lambda x: x.episodes.observations(x.rows))),
            state=None,
            previous=(column("previous_action"), column("previous_reward")),
            valid=self.read(batch, lambda x: x.valid),
            columns=self.read(batch, lambda x: {key: narrowed(y[x.rows]) for key, y in x.episodes.columns.items()}),
            share=1.0,
            **{name: column(name) for name in ("action", "legal", "reward", "terminal")},
            **{name: column(name, "estimates") for name in ("advantage", "value_target", "old_log_prob")},
        )

    def read(self, batch: Minibatch, function: Callable[[Minibatch], Any]) -> Any:
        return read(batch, function, functools.partial(upload, device=self.device))
