"""A sum tree that updates and samples a whole batch at once."""

import numpy as np

from backtrail.base.state import Stateful

FAN = 32  # children a node: a million leaves take four NumPy passes, where a binary tree takes twenty


class SumTree(Stateful):
    state_fields = ("levels",)

    def __init__(self, size: int) -> None:
        self.levels: list[np.ndarray] = []  # from the leaves up, each [nodes, FAN]
        while not self.levels or size > 1:
            size = -(-size // FAN)
            self.levels.append(np.zeros((size, FAN)))

    @property
    def total(self) -> float:
        return float(self.levels[-1].sum())

    def __getitem__(self, leaves: np.ndarray) -> np.ndarray:
        return self.levels[0].ravel()[leaves]

    def __setitem__(self, leaves: np.ndarray, priority: np.ndarray | float) -> None:
        self.levels[0].ravel()[leaves] = priority
        nodes = leaves
        for below, above in zip(self.levels, self.levels[1:]):
            nodes = nodes // FAN
            if len(nodes) > len(below):
                nodes = np.unique(nodes)
            above.ravel()[nodes] = below[nodes].sum(1)  # summed afresh, so that rounding never builds up

    def find(self, prefix: np.ndarray) -> np.ndarray:
        """The leaf in whose share of [0, total) each prefix lies. It never has priority 0."""
        nodes, rows = np.zeros(len(prefix), np.int64), np.arange(len(prefix))
        for level in reversed(self.levels):
            children = level[nodes]
            ends = children.cumsum(1)
            prefix = np.clip(prefix, 0, np.nextafter(ends[:, -1], 0))
            child = (ends > prefix[:, None]).argmax(1)
            prefix = prefix - ends[rows, child] + children[rows, child]
            nodes = nodes * FAN + child
        return nodes
