"""EVA (Hansen et al. 2018): plan backwards along remembered trajectories, and mix the result into Q."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from backtrail.base.state import Stateful
from backtrail.ops.planning import trajectory_backup
from backtrail.planning.memory import Keys, Memory
from backtrail.planning.value_buffer import ValueBuffer
from backtrail.replay.store import Steps
from backtrail.settings.q import Planning

# Q_θ in reward units, [T + 1, B, A], along trajectories from these start ids.
ValuesAlong = Callable[[Memory, np.ndarray, Steps], np.ndarray]


class Planner(Stateful):
    """One actor's planner. It reads memory and never writes it."""

    state_fields = ("buffer", "wait", "plans")

    def __init__(
        self, settings: Planning, gamma: float, keys: Keys, values_along: ValuesAlong, lanes: int, n_actions: int
    ) -> None:
        self.settings, self.gamma, self.values_along = settings, gamma, values_along
        self.buffer = ValueBuffer(lanes, settings.buffer_size, keys.size, n_actions)
        self.wait = 0  # steps until the next plan
        self.plans = 0

    def adjust(self, q: np.ndarray, keys: Tensor, memory: Memory, weight: float) -> np.ndarray:
        """`(1 − w)·Q_θ + w·Q_NP` for one step of every environment, after a new plan if one is due."""
        if memory.store.steps == 0:
            return q
        if self.wait == 0:
            self.plan(keys, memory)
            self.wait = self.settings.interval
        self.wait -= 1
        if not self.buffer.written.all():
            return q
        return (1 - weight) * q + weight * self.buffer.mean_of_nearest(keys, self.settings.neighbours)

    def plan(self, keys: Tensor, memory: Memory) -> None:
        starts, found = memory.nearest(keys, self.settings.trajectories)
        starts, found = starts[:, ::-1].ravel(), found[:, ::-1].ravel()  # nearest last, so a small buffer keeps it
        steps = memory.store.follow(starts, self.settings.length).trimmed()
        illegal: np.ndarray = memory.store.columns["illegal"].take(steps.slots, 0)
        planned = trajectory_backup(
            self.values_along(memory, starts, steps),
            *(steps.action, steps.reward, steps.terminal, steps.valid, self.gamma),
            legal=~illegal if illegal.any() else None,
        )

        def by_lane(array: np.ndarray) -> np.ndarray:  # [T, lanes × M, ...] to [lanes, M × T, ...]
            return array.swapaxes(0, 1).reshape(len(keys), -1, *array.shape[2:])

        self.buffer.add(memory.keys_at(by_lane(steps.slots[:-1])), by_lane(planned), by_lane(steps.valid & found))
        self.plans += len(keys)
