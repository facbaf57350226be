"""Remembered steps as a graph in which equal states are one node (Jiang et al. 2022)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from backtrail.planning import graph_kernels as kernels
from backtrail.planning.graph_kernels import CURSOR, EDGES, NODES, NONE, Arrays

_DTYPES: dict[str, type] = {
    **dict.fromkeys(("node_key", "edge_key", "edge_id"), np.int64),
    **dict.fromkeys(("node_q", "node_planned", "node_value"), np.float32),
    **dict.fromkeys(("node_tries", "node_degree", "node_edge", "edge_older"), np.int32),
    **dict.fromkeys(("edge_source", "edge_action", "edge_target", "edge_count"), np.int32),
    "edge_reward": np.float64,
}
_BY_ACTION = ("node_q", "node_planned", "node_tries")


class Edges(NamedTuple):
    """Steps between a graph's nodes. `reward` is summed over `count`, and `id` is that of the newest in replay."""

    source: np.ndarray
    action: np.ndarray
    target: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    reward: np.ndarray
    id: np.ndarray


class Graph:
    """It only grows. To forget, make a new one `of` the steps that are to be kept."""

    def __init__(self, n_actions: int) -> None:
        self.n_actions = n_actions
        self._allocate({"used": np.zeros(3, np.int64)}, 0)

    @property
    def nodes(self) -> int:
        return int(self.arrays.used[NODES])

    @property
    def edges(self) -> int:
        return int(self.arrays.used[EDGES])

    def reserve(self, steps: int) -> None:
        """Make room for so many more steps. The kernels check no bounds."""
        if max(self.nodes, self.edges) + 2 * steps > len(self.arrays.node_key):
            self._allocate(self.state_dict(), 2 * steps)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's node, or NONE."""
        return kernels.find(self.arrays.node_table, self.arrays.node_key, keys)

    def sweep(self, budget: int, gamma: float) -> None:
        """Go on backing up the nodes in turn, newest first, so that one pass carries a reward along a trajectory."""
        if self.nodes:
            used = self.arrays.used
            used[CURSOR] = kernels.back_up(self.arrays, used[CURSOR], budget, gamma)

    def edges_from(self, node: int) -> list[int]:
        found, edge = [], int(self.arrays.node_edge[node])
        while edge != NONE:
            found.append(edge)
            edge = int(self.arrays.edge_older[edge])
        return found

    def newest_edges(self, count: int) -> Edges:
        chosen = np.argsort(self.arrays.edge_id[: self.edges], kind="stable")[-count:]
        return Edges(*(getattr(self.arrays, f"edge_{name}")[chosen] for name in Edges._fields))

    def of(self, edges: Edges, gamma: float, also: np.ndarray | None = None) -> "Graph":
        """A graph of these steps alone, and of the nodes `also`. Its values go on from this one's."""
        graph, old = Graph(self.n_actions), self.arrays
        kept = np.zeros(self.nodes + 1, bool)
        kept[np.concatenate([edges.source, edges.target, edges.source[:0] if also is None else also])] = True
        nodes = np.flatnonzero(kept[:-1])  # NONE has marked the last entry
        state = {name: getattr(old, name)[nodes] for name in ("node_key", "node_q", "node_value")}
        state |= {"node_edge": np.full(len(nodes), NONE), "used": np.array([len(nodes), 0, 0])}
        graph._allocate(state, min(len(edges.source), self.edges))
        renumbered = np.append(kept[:-1].cumsum() - 1, NONE)
        kernels.add_edges(
            graph.arrays,
            *(renumbered[edges.source], edges.action.astype(np.int64), renumbered[edges.target]),
            *(edges.count.astype(np.int64), edges.reward.astype(np.float64), edges.id),
        )
        graph.sweep(graph.nodes + graph.edges, gamma)
        return graph

    def state_dict(self) -> dict[str, np.ndarray]:
        counts = dict(node=self.nodes, edge=self.edges)
        return {"used": self.arrays.used} | {name: getattr(self.arrays, name)[: counts[name[:4]]] for name in _DTYPES}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._allocate({name: np.asarray(array) for name, array in state.items()}, 0)

    def _allocate(self, state: Mapping[str, np.ndarray], spare: int) -> None:
        used = state["used"].astype(np.int64)
        size = 1 << (int(max(used[NODES], used[EDGES], 512)) + spare).bit_length()
        arrays: dict[str, np.ndarray] = {
            name: np.zeros((size, self.n_actions) if name in _BY_ACTION else size, dtype)
            for name, dtype in _DTYPES.items()
        }
        for name in state.keys() & arrays.keys():
            arrays[name][: len(state[name])] = state[name]
        self.arrays = Arrays(used, np.zeros(2 * size, np.int32), np.zeros(2 * size, np.int32), **arrays)
        kernels.fill_table(self.arrays.node_table, self.arrays.node_key[: self.nodes])
        kernels.fill_table(self.arrays.edge_table, self.arrays.edge_key[: self.edges])
