"""The step that `reward=` and `columns=` are given, and the built-in rewards."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from backtrail.base.checks import require_number


class Step(NamedTuple):
    """B steps that are about to be stored: one of each environment, or all of an episode that is being added.

    `obs` and `next_obs` are as stored, and nested as the space is. `action` counts from 0. `reward` is the
    environment's, clipped if `clip_rewards` is on. `terminated` and `ended` are flags. `decision` is
    `agent.last_decision`, and `info` the environments' batched info; both are None for an added episode.
    """

    obs: Any
    action: np.ndarray
    reward: np.ndarray
    next_obs: Any
    terminated: np.ndarray
    ended: np.ndarray
    decision: Any = None
    info: Mapping[str, Any] | None = None


@dataclass
class ClipReward:
    """Clips each reward to between `low` and `high`. The setting `clip_rewards` takes its sign instead."""

    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        require_number(self, "low", -math.inf)
        require_number(self, "high", self.low)

    def __call__(self, step: Step) -> np.ndarray:
        return step.reward.clip(self.low, self.high)
