"""The actor of SAC and TD3."""

from collections.abc import Callable
from typing import Any

import numpy as np

from backtrail.base.errors import NonFiniteError
from backtrail.base.observations import Arrays
from backtrail.explorers.base import Decision, Explorer
from backtrail.explorers.discrete import Greedy
from backtrail.explorers.legal import best_legal
from backtrail.loops.actor import Actor
from backtrail.loops.choosing import choose
from backtrail.loops.codec import Codec
from backtrail.nn.device import to_host
from backtrail.nn.network import AnyArray
from backtrail.ops.squashing import LOG_STD_RANGE


class Sampling(Explorer):
    """Draws from SAC's own policy: a softmax, or a squashed Gaussian whose spread follows its mean in the output."""

    def decide(self, t: int, decision: Decision, rng: np.random.Generator) -> np.ndarray:
        output = to_host(decision.output)
        if output.shape == decision.values.shape:
            return best_legal(output + rng.gumbel(size=output.shape), decision.mask)
        mean, log_std = np.split(output, 2, 1)
        return np.tanh(mean + np.exp(log_std.clip(*LOG_STD_RANGE)) * rng.standard_normal(mean.shape, np.float32))


class SquashedActor(Actor):
    """Continuous actions stay between −1 and 1. Training acts uniformly at random while it `is_warming_up`."""

    def __init__(self, *arguments: Any, codec: Codec, is_warming_up: Callable[[int], bool]) -> None:
        super().__init__(*arguments)
        self.codec, self.is_warming_up = codec, is_warming_up

    def _decide(self, obs: Arrays, output: AnyArray, embedding: AnyArray, mask: np.ndarray | None, t: int) -> Decision:
        values, continuous = to_host(output), self.codec.continuous
        if not np.isfinite(values).all():
            raise NonFiniteError(f"The policy's output is non-finite at step {t}. Lower lr, or check your model.")
        actions, values = self.codec.actions, values[:, : self.codec.size].copy()
        values[:, actions.numbers] = np.tanh(values[:, actions.numbers])
        decision = Decision(None, values, values, mask, None, output)
        if self.policy == "training" and self.is_warming_up(t):
            uniform = self.rng.uniform(-1, 1, values.shape).astype(np.float32)
            if self.in_parts:
                picked = choose(actions, Greedy(), t, uniform, mask, self.rng)
                return decision._replace(action=actions.flat(picked, uniform[:, actions.numbers]))
            return decision._replace(action=uniform if continuous else best_legal(uniform, mask))
        return decision._replace(action=self._numbers(t, decision, slice(None))) if continuous else decision

    def _numbers(self, t: int, decision: Decision, places: np.ndarray | slice) -> np.ndarray:
        numbers = decision.values[:, places]
        if self.policy == "greedy":
            return numbers
        if self.in_parts:  # the explorer gets the numbers alone, and their output
            flat, log_std = np.split(to_host(decision.output), [self.codec.size], 1)
            decision = Decision(None, numbers, numbers, None, None, np.hstack([flat[:, places], log_std]))
        explorer = self.explorer if self.explorer.continuous else Sampling()
        return np.clip(explorer.decide(t, decision, self.rng), -1, 1, dtype=np.float32)
