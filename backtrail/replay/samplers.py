"""Samplers pick the rows at which windows start: uniformly, or by priority."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from backtrail import kernels
from backtrail.base.errors import NonFiniteError
from backtrail.base.state import Stateful
from backtrail.replay.sum_tree import SumTree
from backtrail.replay.windows import Windows

_NONE = np.zeros(0, np.int64)


class Sample(NamedTuple):
    starts: np.ndarray  # ids, [B]
    priority: np.ndarray | None  # proportional to each one's probability; None if all are alike


class UniformSampler(Stateful):
    state_fields: ClassVar[dict[str, str]] = {"rng": "rng"}

    def __init__(self, windows: Windows, rng: np.random.Generator) -> None:
        self.windows, self.store, self.rng = windows, windows.store, rng

    def refresh(self) -> None:
        """Take note of what the store has gained and lost. Call it between adding steps and sampling."""
        self._floor, self._frontier = self.windows.floor(), self.windows.frontier()

    def is_empty(self) -> bool:
        return not len(self.all_starts())

    def sample(self, count: int) -> Sample:
        """`count` windows, with replacement. Rows are drawn blindly, and those that start none are dropped."""
        store, period, found = self.store, self.windows.period, _NONE
        for round_ in range(5):
            draws = self.rng.random(2 * count * min(period, 32 * 4**round_))  # a window may be far shorter than that
            ids = kernels.steps.keep_starts(draws, self._floor, self._frontier, store.has_action, store.age, period)
            found = np.concatenate([found, ids]) if len(found) else ids
            if len(found) >= count:
                return Sample(found[:count], None)
        return Sample(self.rng.choice(self.all_starts(), count), None)

    def are_ready(self, ids: np.ndarray) -> np.ndarray:
        lanes = ids % self.store.lanes
        held = (ids >= self._floor[lanes]) & (ids <= self._frontier[lanes])
        return held & self.windows.is_start(ids % self.store.size)

    def all_starts(self) -> np.ndarray:
        ids = self.windows.between(self._floor, self._frontier)
        return ids[self.windows.is_start(ids % self.store.size)]


class PrioritizedSampler(UniformSampler):
    """Proportional prioritized replay (Schaul et al. 2016): `P(i) ∝ (priority_i + epsilon)^alpha`.

    `first_priority` gives new windows theirs, from their start ids. Without it they get the highest so far.
    """

    state_fields: ClassVar[dict[str, str]] = dict(
        rng="rng", tree="tree", highest="highest", oldest="_floor", frontier="_frontier"
    )

    def __init__(
        self,
        windows: Windows,
        rng: np.random.Generator,
        alpha: float,
        epsilon: float,
        first_priority: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        super().__init__(windows, rng)
        self.alpha, self.epsilon, self.first_priority = alpha, epsilon, first_priority
        self.tree = SumTree(self.store.size)
        self.highest = 1.0
        self._floor, self._frontier = self.store.lane_ids.copy(), self.store.lane_ids - self.store.lanes

    def refresh(self) -> None:
        store, windows, old_floor, old_frontier = self.store, self.windows, self._floor, self._frontier
        super().refresh()
        gone = windows.between(np.maximum(old_floor, self._floor - store.size), self._floor - store.lanes)
        if len(gone):
            self.tree[gone % store.size] = 0
        new = windows.between(np.maximum(old_frontier + store.lanes, self._floor), self._frontier)
        new = new[windows.is_start(new % store.size)]
        if len(new):
            self.update(new, self.first_priority(new) if self.first_priority else np.full(len(new), self.highest))

    def is_empty(self) -> bool:
        return self.tree.total == 0

    def sample(self, count: int) -> Sample:
        strata = (np.arange(count) + self.rng.random(count)) * (self.tree.total / count)
        slots = self.tree.find(strata)
        return Sample(self.store.ids_of(slots), self.tree[slots])

    def update(self, starts: np.ndarray, priorities: np.ndarray) -> None:
        """Windows that have left the store since they were sampled are passed over."""
        usable = (priorities >= 0) & (priorities < np.inf)
        if not usable.all():
            raise NonFiniteError(
                f"A replay priority must be finite and not negative, but one is {priorities[~usable][0]}. "
                "No priority was changed. Lower lr if the action values have diverged."
            )
        self.highest = max(self.highest, float(priorities.max()))
        held = starts >= self._floor[starts % self.store.lanes]
        self.tree[starts[held] % self.store.size] = (priorities[held].astype(np.float64) + self.epsilon) ** self.alpha
