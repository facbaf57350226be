"""Which remembered states are near each other."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from backtrail.planning import metric
from backtrail.planning import neighbour_kernels as kernels
from backtrail.planning.neighbour_kernels import Near

RADIUS_AT = 5000  # steps, at which the radius is as given. It shrinks as they grow.
MOST_LINKED = 400_000  # steps times actions that a graph with links keeps, so that its trees are soon built
MOST_RELINKED = 60_000  # states times actions. In a larger graph, a new metric applies only to new links.


class Neighbours:
    """Links each state of so many `features` to the `links` nearest ones where each action was tried.

    A step `radius` away counts half. Until `measure` has found a metric, and with no `links`, only equal states meet.
    """

    def __init__(self, n_actions: int, features: int = 0, links: int = 0, radius: float = 0.45) -> None:
        self.n_actions, self.links, self.radius = n_actions, links, radius
        self.arrays = self._unlinked(np.zeros((0, features), np.float32), 0)

    @property
    def features(self) -> int:
        return self.arrays.node_point.shape[1]

    @property
    def are_linked(self) -> bool:
        return bool(self.arrays.gain.any())

    def steps_kept(self, capacity: int) -> int:
        """How many of the newest steps a graph may keep, where replay has this `capacity`."""
        return min(capacity, MOST_LINKED // self.n_actions) if self.are_linked else capacity

    def measure(self, source: np.ndarray, action: np.ndarray, target: np.ndarray, tries: np.ndarray) -> None:
        """Choose a metric that suits these steps between nodes, and link by it. `tries` [N, A] are all nodes'."""
        points, gain = self.arrays.node_point, np.zeros(self.features)
        if self.links and self.features and len(source) > 2:
            radius = self.radius * np.clip(RADIUS_AT / tries.sum(), 0.1, 10) ** 0.25
            gain = metric.gains(points[source], action, points[target], radius)
        self.link_by(gain, tries)

    def link_by(self, gain: np.ndarray, tries: np.ndarray) -> None:
        """A difference in each feature, times its `gain`, is a distance in radii."""
        links = self.links * bool(gain.any())
        is_new = links != self.arrays.node_link.shape[2]
        if is_new:
            self.arrays = self._unlinked(self.arrays.node_point, links)
        if links:
            self.arrays.gain[:] = gain
            self._plant(tries)
            if is_new or tries.size <= MOST_RELINKED:
                kernels.link_all(self.arrays, len(tries))

    def renumber(self, renumbered: np.ndarray, tries: np.ndarray) -> None:
        """Old nodes have these numbers now, or −1, and these `tries`. Links to steps that are gone are cut."""
        if self.are_linked:
            near = self.arrays
            links, weights, mix = (x[: len(tries)] for x in (near.node_link, near.node_weight, near.node_mix))
            links[:] = renumbered[links]
            stays = (links >= 0) & (tries[links, np.arange(self.n_actions)[:, None]] > 0)
            for array in (links, weights, mix):
                array *= stays
            self._plant(tries)

    def load(self, saved: Mapping[str, Any]) -> None:
        points, links = saved["node_point"], saved["node_link"].shape[2] * bool(np.any(saved["gain"]))
        self.arrays = Near(*map(saved.__getitem__, Near._fields)) if links else self._unlinked(points, 0)

    def _plant(self, tries: np.ndarray) -> None:
        points = self.arrays.node_point[: len(tries)]
        low, high = points.min(0, initial=np.inf), points.max(0, initial=-np.inf)
        self.arrays.box[:] = (2 * low - high, 2 * high - low) if len(points) else 0
        kernels.plant(self.arrays, tries)

    def _unlinked(self, points: np.ndarray, links: int) -> Near:
        (size, features), trees = points.shape, self.n_actions * bool(links)
        return Near(
            gain=np.zeros(features, np.float32),
            box=np.zeros((2, features), np.float32),
            root=np.zeros(self.n_actions, np.int32),
            node_point=points,
            node_link=np.zeros((size, self.n_actions, links), np.int32),
            node_weight=np.zeros((size, self.n_actions, links), np.float32),
            node_mix=np.zeros((size, self.n_actions, links), np.float32),
            node_child=np.zeros((size, trees, 2), np.int32),
            node_axis=np.zeros((size, trees), np.int32),
            node_cut=np.zeros((size, trees), np.float32),
        )
