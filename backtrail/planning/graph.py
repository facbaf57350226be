"""Remembered steps as a graph in which equal states are one node (Jiang et al. 2022), and near ones are linked."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from backtrail.base.state import in_memory
from backtrail.planning import graph_kernels as kernels
from backtrail.planning.graph_kernels import CURSOR, EDGES, NODES, NONE, Arrays
from backtrail.planning.neighbour_kernels import Near
from backtrail.planning.neighbours import Neighbours
from backtrail.planning.planner import Trajectory

LONGEST_EXPLANATION = 100
MEASURED_ON = 4000  # steps, spread over the graph


class Graph:
    """A node is a state, known by a 64-bit key, and an edge is one outcome of an action there.

    An action that no step tells of has the network's value, less the share `doubt` of its size.
    """

    def __init__(self, neighbours: Neighbours, doubt: float = 0.0) -> None:
        self.neighbours, self.n_actions, self.doubt = neighbours, neighbours.n_actions, doubt
        self.arrays = _empty_arrays(self.n_actions)
        self._move(slice(0), slice(0))

    @property
    def nodes(self) -> int:
        return int(self.arrays.used[NODES])

    @property
    def edges(self) -> int:
        return int(self.arrays.used[EDGES])

    @property
    def step_ids(self) -> np.ndarray:
        """Of each edge's newest step."""
        return self.arrays.edge_id[: self.edges]

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's node, or NONE."""
        return kernels.find(self.arrays.node_table, self.arrays.node_key, keys)

    def add_states(
        self, keys: np.ndarray, points: np.ndarray, q: np.ndarray, illegal: np.ndarray, gamma: float
    ) -> tuple[np.ndarray, float]:
        """The nodes of these states, which the network values at `q`, and how many of them were known."""
        self._reserve(len(keys))
        return kernels.add_states(self.arrays, self.neighbours.arrays, keys, points, q, illegal, gamma, self.doubt)

    def add_steps(
        self,
        source: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        target: np.ndarray,
        ids: np.ndarray,
        gamma: float,
    ) -> None:
        """Steps between nodes. A terminal one has the `target` NONE, and one from NONE is passed over."""
        self._reserve(len(source))
        kernels.add_steps(self.arrays, self.neighbours.arrays, source, action, reward, target, ids, gamma)

    def sweep(self, budget: int, gamma: float) -> None:
        """Go on backing up the nodes in turn, newest first, so that one pass carries a reward along a trajectory."""
        if self.nodes and budget:
            used = self.arrays.used
            used[CURSOR] = kernels.back_up(self.arrays, self.neighbours.arrays, used[CURSOR], budget, gamma)

    def look_up(self, keys: np.ndarray, points: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and the novelties [B, A] of any states, which the network values at `q`."""
        return kernels.look_up(self.arrays, self.neighbours.arrays, keys, points, q, self.doubt)

    def options(self, nodes: Any) -> np.ndarray:
        """The action values [..., A] of these nodes, with −inf for illegal actions."""
        joined, q = self.arrays.node_joined[nodes], self.arrays.node_q[nodes]
        return np.where(np.isnan(joined) | (q == -np.inf), q, joined)

    def best_actions(self, keys: np.ndarray) -> np.ndarray:
        """[N, A]: the best actions of these states, if they are among those that remembered steps tell of."""
        return kernels.best_actions(self.arrays.node_joined, self.arrays.node_q, self.find(keys))

    def measure(self) -> None:
        """Let the neighbours choose a metric that suits the steps so far."""
        g = self.arrays
        steps = np.cumsum(g.edge_count[: self.edges] * (g.edge_target[: self.edges] != NONE))
        total = int(steps[-1]) if self.edges else 0
        some = np.searchsorted(steps, np.arange(0, total, total // MEASURED_ON + 1), side="right")
        tries = g.node_tries[: self.nodes]
        self.neighbours.measure(g.edge_source[some], g.edge_action[some], g.edge_target[some], tries)

    def rescale_guesses(self, factor: float) -> None:
        """The network's values so far were in other units. Until a step has paid, so were all that follow from them."""
        g = self.arrays
        follow = () if g.edge_reward.any() else (g.node_planned, g.node_joined, g.node_value[:, 0])
        for values in (g.node_q, *follow):
            values[: self.nodes] *= factor

    def keep(self, edges: np.ndarray, also: Any = ()) -> None:
        """Forget all but the `edges` that are marked, their nodes, and the nodes `also`."""
        g, edges = self.arrays, np.flatnonzero(edges)
        kept = np.zeros(self.nodes + 1, bool)  # NONE marks the last entry
        kept[np.concatenate([g.edge_source[edges], g.edge_target[edges], np.array(also, int)])] = True
        renumbered = np.where(kept, kept.cumsum() - 1, NONE).astype(np.int32)
        renumbered[NONE] = NONE
        self._move(np.flatnonzero(kept[:-1]), edges, renumbered=renumbered)
        self.arrays.used[CURSOR] = max(self.nodes - 1, 0)
        self.neighbours.renumber(renumbered, self.arrays.node_tries[: self.nodes])

    def newest(self, count: int, gamma: float) -> "Graph":
        """Another graph, of so many of this one's newest edges."""
        graph = copy.copy(self)
        graph.neighbours = copy.copy(self.neighbours)
        graph.keep(self.step_ids >= np.sort(self.step_ids)[-count])
        graph.sweep(graph.nodes + graph.edges, gamma)
        return graph

    def trajectories(self, key: int, point: np.ndarray) -> list[Trajectory]:
        """One for each remembered outcome behind a state's values."""
        g, found, node = self.arrays, [], kernels.node_at(self.arrays, self.neighbours.arrays, key, point)
        for first in (edge for action in range(self.n_actions) for edge in self.outcomes(node, action)):
            edges = self.route([first], LONGEST_EXPLANATION)
            actions, counts = g.edge_action[edges], g.edge_count[edges]
            values = g.node_planned[g.edge_source[edges], actions]
            found.append(Trajectory(g.edge_id[edges], actions, g.edge_reward[edges] / counts, values, counts))
        return found

    def route(self, first: list[int], longest: int) -> list[int]:
        """The `first` edges, and after them the best actions' likeliest outcomes that lead somewhere new."""
        g, edges, passed = self.arrays, list(first), set(self.arrays.edge_source[first].tolist())
        while 0 < len(edges) < longest and (node := int(g.edge_target[edges[-1]])) not in (NONE, *passed):
            passed.add(node)
            if not (outcomes := self.outcomes(node, int(self.options(node).argmax()))):
                break  # the best action is one that only the network has a value for
            edges.append(next((edge for edge in outcomes if g.edge_target[edge] not in passed), outcomes[0]))
        return edges

    def outcomes(self, node: int, action: int) -> list[int]:
        """The edges that an action's value is averaged over: the node's own, commonest first, and then the nearest."""
        g, near, found = self.arrays, self.neighbours.arrays, []
        for source in (node, *near.node_link[node, action][near.node_weight[node, action] > 0]):
            edges, edge = [], int(g.node_edge[source])
            while edge != NONE:
                edges += [edge] if g.edge_action[edge] == action and g.edge_count[edge] else []
                edge = int(g.edge_older[edge])
            found += sorted(edges, key=lambda edge: -g.edge_count[edge])
        return found

    def state_dict(self) -> dict[str, np.ndarray]:
        arrays, counts = self.arrays._asdict() | self.neighbours.arrays._asdict(), self._counts
        return {name: x[: counts.get(name[:5])] for name, x in arrays.items() if not name.endswith("_table")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {name: np.asarray(x) for name, x in in_memory(dict(state)).items()}
        saved = saved if "node_joined" in saved else _from_format_2(saved)
        self.arrays = _empty_arrays(self.n_actions)._replace(**{x: saved[x] for x in Arrays._fields if x in saved})
        self.neighbours.load(saved)
        self._move(slice(self.nodes), slice(self.edges))

    @property
    def _counts(self) -> dict[str, int]:
        return {"node_": self.nodes, "edge_": self.edges}

    def _reserve(self, count: int) -> None:
        """The kernels check no bounds, and use the row after the last node."""
        if max(self.nodes, self.edges) + count + 1 >= len(self.arrays.node_key):
            self._move(slice(self.nodes), slice(self.edges), spare=count)

    def _move(self, nodes: Any, edges: Any, spare: int = 0, renumbered: np.ndarray | None = None) -> None:
        """Take these rows to the top of new arrays, which have room for `spare` more."""
        counts = len(self.arrays.node_key[nodes]), len(self.arrays.edge_key[edges])
        size, rows = 1 << (max(512, *counts) + spare + 1).bit_length(), {"node_": nodes, "edge_": edges}

        def moved(name: str, array: np.ndarray) -> np.ndarray:
            if name.endswith("_table"):
                return np.zeros(2 * size, np.int32)
            if name[:5] not in rows:
                return array.copy()
            new, taken = np.zeros((size, *array.shape[1:]), array.dtype), array[rows[name[:5]]]
            new[: len(taken)] = taken
            return new

        self.arrays = Arrays(*map(moved, Arrays._fields, self.arrays))
        self.neighbours.arrays = Near(*map(moved, Near._fields, self.neighbours.arrays))
        self.arrays.used[[NODES, EDGES]] = counts
        if renumbered is not None:
            for ends in (self.arrays.edge_source, self.arrays.edge_target):
                ends[: self.edges] = renumbered[ends[: self.edges]]
        kernels.index(self.arrays)


def _empty_arrays(n_actions: int) -> Arrays:
    by_action = ("node_q", "node_planned", "node_ahead", "node_joined", "node_novelty")
    arrays: dict[str, np.ndarray] = {
        **dict.fromkeys(Arrays._fields, np.zeros(0, np.int32)),
        **dict.fromkeys(("node_key", "edge_key", "edge_id"), np.zeros(0, np.int64)),
        **dict.fromkeys(by_action, np.zeros((0, n_actions), np.float32)),
        "node_tries": np.zeros((0, n_actions), np.int32),
        "node_value": np.zeros((0, 2), np.float32),
        "edge_reward": np.zeros(0),
        "used": np.zeros(6, np.int64),
    }
    return Arrays(**arrays)


def _from_format_2(state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """It had neither links nor novelty."""
    value, tries = state["node_value"], state["node_tries"]
    return state | dict(
        used=np.append(state["used"], np.zeros(6, np.int64))[:6],
        node_value=np.stack([value, np.ones_like(value)], 1),
        node_joined=np.where(tries > 0, state["node_planned"], np.float32("nan")),
        node_point=np.zeros((len(value), 0), np.float32),
        node_link=np.zeros((*tries.shape, 0)),
        gain=np.zeros(0),
    )
