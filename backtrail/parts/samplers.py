"""The built-in samplers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from backtrail.base.errors import UsageError
from backtrail.learners.head import Distribution
from backtrail.learners.part import Context, Part
from backtrail.ops.priorities import importance_weights
from backtrail.ops.returns import n_step_returns
from backtrail.ops.td import td_target
from backtrail.replay.batch import Batch
from backtrail.replay.replay import Replay
from backtrail.replay.samplers import PrioritizedSampler
from backtrail.settings.q import Priorities


@dataclass
class Uniform(Part):
    """Every window is as likely as any other."""

    def __call__(self, replay: Replay, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        return replay.index.sample(count).starts, None


@dataclass
class Prioritized(Part):
    """Proportional prioritized replay (Schaul et al. 2016), as the agent's `priorities` set it out."""

    is_prioritized = True

    def setup(self, context: Context) -> None:
        super().setup(context)
        self.priorities: Priorities = getattr(context.settings, "priorities", Priorities())

    def attach(self, replay: Replay) -> None:
        self.replay, priorities = replay, self.priorities
        first = self._acting_priority if "q_best" in replay.store.columns else None
        first = self._reward_priority if priorities.source == "absolute_reward" else first
        self.index = replay.index = PrioritizedSampler(
            replay.windows, replay.rng, priorities.alpha, priorities.epsilon, first
        )

    def __call__(self, replay: Replay, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        starts, priority = self.index.sample(count)
        assert priority is not None
        beta = self.context.clock.value(self.priorities.beta)
        return starts, importance_weights(priority, beta, self.priorities.normalize == "mean")

    def update(self, batch: Batch, priority: np.ndarray) -> None:
        """Stores the `priority` [T, B] that an update found for each step of its `batch`."""
        if self.priorities.source == "td":
            self.index.update(batch.starts, self._of_windows(batch, priority))

    def _of_windows(self, batch: Batch, priority: np.ndarray) -> np.ndarray:
        return batch.window_priorities(priority, self.priorities.eta)

    def _reward_priority(self, starts: np.ndarray) -> np.ndarray:
        batch = self.replay.batch(starts)
        steps, span = batch.steps, slice(batch.length + batch.n_step - 1)
        sizes, _, _ = n_step_returns(
            np.abs(steps.reward[span]), steps.terminal[span], steps.valid[span], batch.gamma, batch.n_step
        )
        return self._of_windows(batch, sizes / self.context.network.units.reward_scale)

    def _acting_priority(self, starts: np.ndarray) -> np.ndarray:
        batch, columns = self.replay.batch(starts), self.replay.store.columns
        returns, discount, bootstrap_index = batch.host_n_step_returns()
        target = td_target(returns, discount, columns["q_best"][batch.slots(bootstrap_index)])
        q_taken = columns["q_taken"][batch.slots(slice(batch.length))]
        both = Distribution(torch.from_numpy(np.stack([target, q_taken]))[..., None])
        target, q_taken = self.context.valuation.in_learned_units(both).mean().numpy()
        return self._of_windows(batch, target - q_taken)


class OwnSampler:
    """The user's sampler, with what it returns checked."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        vars(self).update({name: getattr(sampler, name) for name in ("attach", "update") if hasattr(sampler, name)})

    def __call__(self, replay: Replay, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        drawn = self.sampler(replay, count)
        starts, weights = drawn if isinstance(drawn, tuple) else (drawn, None)
        starts, weights = np.asarray(starts), None if weights is None else np.asarray(weights, np.float32)
        if starts.shape != (count,) or starts.dtype.kind != "i" or not replay.index.are_ready(starts).all():
            raise UsageError(f"Your sampler must return {count} of the ids in replay.starts(), and did not.")
        if weights is not None and weights.shape != (count,):
            raise UsageError(f"Your sampler's weights have shape {weights.shape}, where ({count},) is needed.")
        return starts, weights
