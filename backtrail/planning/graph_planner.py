"""Planning on the graph of remembered states: value iteration, a little at each step."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from backtrail.base.actions import DiscreteActions
from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful, in_memory
from backtrail.explorers.base import Decision
from backtrail.learners.part import Context
from backtrail.learners.results import UpdateResult
from backtrail.nn.device import to_host
from backtrail.nn.network import AnyArray
from backtrail.planning import graph_kernels as kernels
from backtrail.planning.graph import Edges, Graph
from backtrail.planning.graph_kernels import NONE, Rows
from backtrail.planning.planner import Planner, Situation, Trajectory, of_this_method
from backtrail.planning.record import EXPLORE, USUAL, Record
from backtrail.replay.replay import Outcome, Replay
from backtrail.replay.store import Spec

RECENT_STEPS = 2000  # that the share of repeated states is a running mean over
TURNOVER = 0.25  # the share of replay that is overwritten before the graph forgets those steps
RESTING_VALUES = 2_000_000  # states times actions that are kept while planning is off, to notice when states repeat
MOST_FEATURES = 64  # with more, hardly any state is near another
MOST_ACTIONS = 32  # that get links, whose time and memory grow with their number
FIRST_MEASURED = 200  # rows. The metric is measured again each time that their number has doubled.
RADIUS_AT = 5000  # rows, at which the radius is `planning.radius`. It shrinks as they grow.


class GraphPlans(Stateful):
    """The keys of the states that one actor last acted in, and of those before."""

    state_fields = ("keys", "plans")

    def __init__(self, lanes: int) -> None:
        self.keys = self.before = np.zeros(lanes, np.int64)
        self.points = np.zeros((lanes, 0), np.float32)
        self.novelty: np.ndarray | None = None  # of the last step's actions
        self.plans = 0  # steps at which the planner was at work


class GraphPlanner(Planner):
    """Value iteration on a graph of every remembered step, with equal and near states joined.

    A state is an observation or, for a recurrent agent, all of the episode so far. The plan is acted on only while its
    `record` is no worse than the network's. `planning` has the settings.
    """

    state_fields = ("repeats", "rows_added", "offline_steps", "record", "next_measured")

    def setup(self, context: Context) -> None:
        self.valuation, self.settings, self.clock = context.valuation, context.settings.planning, context.clock
        self.n_actions, self.by_history = DiscreteActions(context.action_space).n, context.network.state_size > 0
        self._own = Graph(self.n_actions)  # of replay's steps
        self.record, self.next_measured = Record(0), FIRST_MEASURED
        self._loaded: Graph | None = None
        self._loaded_leads, self._linked_by = True, np.array([self.settings.links, self.settings.radius])
        self.repeats = 1.0  # the share of recent steps that came to a known state
        self.rows_added = 0  # that the graph stands for
        self.offline_steps = 0  # of the clock's, those that have had their sweeps

    @property
    def graph(self) -> Graph:
        return self._loaded or self._own

    @property
    def is_active(self) -> bool:
        return self.repeats >= self.settings.min_repeats

    @property
    def plan_leads(self) -> bool:
        return not self.settings.trials or (self._loaded_leads if self._loaded else self.record.plan_leads)

    def store_columns(self) -> dict[str, Spec]:
        return {"state_key": ((), np.int64), "in_graph": ((), bool)}

    def attach(self, replay: Replay) -> None:
        store, settings = replay.store, self.settings
        features = sum(math.prod(column.shape) for column in store.obs)
        features *= features <= MOST_FEATURES and not self.by_history
        has_floats = any(np.dtype(column.dtype).kind == "f" for column in store.obs)
        links = settings.links * (has_floats and self.n_actions <= MOST_ACTIONS)
        self._store, self._own, self._loaded = store, Graph(self.n_actions, features, links), None
        self.record, self.next_measured = Record(store.lanes, EXPLORE if settings.explore else USUAL), FIRST_MEASURED
        self.repeats, self.rows_added, self.offline_steps = 1.0, 0, self.clock.offline_steps

    def new_plans(self, lanes: int) -> GraphPlans:
        return GraphPlans(lanes)

    def go_on(self, plans: GraphPlans, other: GraphPlans | None, has_acted: bool) -> None:
        if other is not None:
            plans.keys = other.before if has_acted else other.keys

    def values(self, situation: Situation) -> np.ndarray | None:
        obs, q, _, last_action, last_reward, mask, training, plans = situation
        keys, q = self._keys(obs, last_action, last_reward), np.ascontiguousarray(q, np.float32)
        self._loaded = None if training else self._loaded
        graph, points = self.graph, _points(obs, self.graph.features)
        if training:
            keys = self._train_on(keys, points, q)
        else:
            keys = kernels.chained(plans.keys * (last_action >= 0), keys) if self.by_history else keys
            keys = keys if mask is None else kernels.with_masks(graph.arrays, keys, ~mask)
        plans.before, plans.keys, plans.points, plans.novelty = plans.keys, keys, points, None
        if not (self._loaded or self.is_active):
            return situation.q
        plans.plans += len(keys)
        values, plans.novelty = self.graph.look_up(keys, points, q, self.settings.doubt)
        return values

    def share(self, situation: Situation) -> float | np.ndarray:
        if situation.training and self.record.way.any():
            return self.record.plans_share()
        return float(self.plan_leads)

    def lead(self, decision: Decision, plans: GraphPlans) -> Decision:
        is_usual = plans.novelty is None or not self.record.way.any()
        return decision if is_usual else self.record.played(decision, plans.novelty)  # type: ignore[arg-type]

    def on_outcome(self, outcome: Outcome) -> None:
        reward, ended, idle = outcome.raw_reward, outcome.ended, outcome.idle
        reward, ended = (reward, ended) if idle is None else (reward * ~idle, ended & ~idle)
        trials, explore = map(self.clock.value, (self.settings.trials, self.settings.explore))
        self.record.add(reward, ended, trials * self.is_active, explore * self.repeats, self._gamma)

    def on_rows(self, slots: np.ndarray, q: np.ndarray, embedding: AnyArray) -> None:
        obs = tuple(map(to_host, self._store.read(slots)))
        keys = self._keys(obs, *self._store.previous(slots))
        self._visit(slots, keys, _points(obs, self._own.features), np.ascontiguousarray(q, np.float32))

    def on_terminated(self, slots: np.ndarray) -> None:
        points, q = (np.zeros((len(slots), width), np.float32) for width in (self._own.features, self.n_actions))
        self._visit(slots, np.zeros(len(slots), np.int64), points, q)

    def on_first_scale(self, reward_scale: float) -> None:
        g = self._own.arrays
        for values in (
            (g.node_q,) if g.edge_reward.any() else (g.node_q, g.node_planned, g.node_joined, g.node_value[:, 0])
        ):
            values *= reward_scale

    def trajectories(self, plans: GraphPlans, lane: int) -> list[Trajectory]:
        if plans.novelty is None:
            return []
        return self.graph.trajectories(self.graph.node_at(plans.keys[lane], plans.points[lane]))

    def has_frames(self) -> bool:
        return self._loaded is None

    def statistics(self, plans: GraphPlans | None) -> list[tuple[str, float]]:
        return [
            ("n_plans", plans.plans if plans else 0),
            ("planning_states", self.graph.nodes),
            ("planning_repeats", self.repeats),
            ("planning_lead", self.record.lead),
        ]

    def saved_memory(self) -> dict[str, Any] | None:
        graph, most = self.graph, self.settings.saved_rows
        if not (graph.edges and (self._loaded or self.is_active)):
            return None
        if most is not None and graph.edges > most:
            graph = graph.of(graph.newest_edges(most), self._gamma)
        saved = graph.state_dict() | {"plan_leads": np.array(self.plan_leads), "linked_by": self._linked_by}
        return {name: torch.from_numpy(array.copy()) for name, array in saved.items()}

    def load_memory(self, saved: dict[str, Any] | None) -> None:
        self._loaded = None
        if saved := of_this_method(saved, "embedding" not in (saved or ())):
            self._loaded = Graph(self.n_actions)
            self._loaded.load_state_dict({name: tensor.numpy() for name, tensor in saved.items()})
            self._loaded_leads = bool(saved.get("plan_leads", True))
            if not np.array_equal(saved.get("linked_by", self._linked_by), self._linked_by):
                warnings.warn("planning.links and radius apply to new training, not to the saved graph.", stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"graph": self._own.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(super().state_dict() | state)
        self._own.load_state_dict(in_memory(state["graph"]))

    @property
    def _gamma(self) -> float:
        return float(self.clock.value(self.valuation.settings.gamma))

    def _rows(self) -> Rows:
        store = self._store
        columns = store.columns["state_key"], store.columns["in_graph"], store.columns["illegal"]
        return Rows(*columns, store.age, store.action, store.reward, store.terminal, store.terminated, store.newest)

    def _keys(self, obs: Arrays, last_action: np.ndarray, last_reward: np.ndarray) -> np.ndarray:
        """A 64-bit hash of each observation and, by history, of the action and the reward that led to it."""
        if self.by_history:
            obs = (*obs, np.stack([last_action, last_reward], 1, dtype=np.float32) + np.float32(0))  # −0 becomes 0
        keys = [0] * len(last_action)
        for leaf in obs:
            keys = list(map(xxh3_64_intdigest, np.ascontiguousarray(leaf).reshape(len(keys), -1), keys))  # type: ignore[arg-type]
        return np.array(keys, np.uint64).view(np.int64)

    def _train_on(self, keys: np.ndarray, points: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Take in replay's newest rows, and return their keys in the graph."""
        store, record, slots = self._store, self.record, self._store.newest_slots
        share = self._visit(slots, keys, points, q) / len(slots)
        memory = min(RECENT_STEPS, record.steps + len(slots)) if self.settings.trials else RECENT_STEPS
        self.repeats += (share - self.repeats) * min(len(slots) / memory, 1)
        was_reset = (store.age[slots] == 0) & (record.length > 1)  # without notice
        record.call_off_trials(was_reset if self.is_active else True)
        self._forget_overwritten()
        return store.columns["state_key"][slots]

    def _visit(self, slots: np.ndarray, keys: np.ndarray, points: np.ndarray, q: np.ndarray) -> float:
        graph, settings = self._own, self.settings
        graph.reserve(len(slots))
        self.rows_added += len(slots)
        how = self.by_history, self._gamma, settings.doubt, len(slots) * settings.backups * self.is_active
        known = kernels.visit(graph.arrays, graph.near, self._rows(), slots, keys, points, q, *how)
        if graph.links and self.rows_added >= self.next_measured:
            self.next_measured = 2 * self.rows_added
            graph.measure(settings.radius * min(max(RADIUS_AT / self.rows_added, 0.1), 10) ** 0.25)
            if settings.trials and graph.near.gain.any():  # a plan on near states is rough, so it must earn its lead
                self.record.plan_leads &= self.record.lead > 0
        return known

    def _forget_overwritten(self) -> None:
        store, graph = self._store, self._own
        most = store.size if self.is_active else min(store.size, max(RESTING_VALUES // self.n_actions, RECENT_STEPS))
        if self.rows_added <= (1 + TURNOVER) * most:
            return
        keys = store.columns["state_key"]
        slots = np.flatnonzero(store.has_action & store.columns["in_graph"])
        dropped, slots = np.split(slots[np.argsort(store.ids_of(slots))], [max(len(slots) - most, 0)])
        store.columns["in_graph"][dropped] = False
        target = np.where(store.terminal[slots], NONE, graph.find(keys[(slots + store.lanes) % store.size]))
        ids, ones = store.ids_of(slots), np.ones(len(slots))
        edges = Edges(graph.find(keys[slots]), store.action[slots], target, ones, store.reward[slots], ids)
        under_way = graph.find(keys[np.concatenate([store.newest, store.newest - store.lanes]) % store.size])
        self._own, self.rows_added = graph.of(edges, self._gamma, under_way), most
        self.next_measured = 0  # the states may have moved elsewhere

    def on_update(self, result: UpdateResult) -> None:
        if not self.is_active:
            return
        if self.clock.offline_steps > self.offline_steps:
            self._forget_overwritten()
            self._own.sweep((self.clock.offline_steps - self.offline_steps) * self.settings.backups, self._gamma)
            self.offline_steps = self.clock.offline_steps


def _points(obs: Arrays, features: int) -> np.ndarray:
    if not features:
        return np.zeros((len(obs[0]), 0), np.float32)
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in obs], 1, dtype=np.float32)
