"""The planner that keeps replay's steps in a graph, and acts on its values and its novelty."""

import math
from typing import Any

import numpy as np
import torch

from backtrail.base.actions import DiscreteActions
from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful
from backtrail.explorers.base import Decision
from backtrail.learners.part import Context
from backtrail.learners.results import UpdateResult
from backtrail.nn.device import to_host
from backtrail.planning import graph_kernels as kernels
from backtrail.planning.graph import Graph
from backtrail.planning.graph_kernels import NONE
from backtrail.planning.neighbours import Neighbours
from backtrail.planning.novelty import follow_novelty
from backtrail.planning.planner import Planner, Situation, Trajectory, ValuedRows, of_this_planner
from backtrail.planning.routes import Routes, keys_of
from backtrail.replay.batch import Batch
from backtrail.replay.replay import Replay

RECENT_STEPS = 2048  # that the share of repeated states is a running mean over
TURNOVER = 0.25  # the share of its steps that the graph takes in between two rounds of forgetting and measuring
KEPT_WHILE_OFF = 2_000_000  # steps times actions
MOST_FEATURES = 64  # with more, hardly any state is near another
MOST_ACTIONS = 32  # that get links, whose time and memory grow with their number
FULL_BACKUPS = 4000  # linked states. A backup through links is dear, so a larger graph gets fewer, down to a tenth.
FIRST_MEASURED = 200  # steps. The metric is measured again each time that their number has doubled.


class GraphPlans(Stateful):
    """The keys of the states that one actor last acted in, and of those before."""

    state_fields = ("keys", "plans")

    def __init__(self, lanes: int) -> None:
        self.keys = self.before = np.zeros(lanes, np.int64)
        self.points = np.zeros((lanes, 0), np.float32)
        self.novelty: np.ndarray | None = None  # of the last step's actions, if it was planned
        self.plans = 0  # steps at which the planner was at work

    def follow(self, other: "GraphPlans", has_acted: bool) -> None:
        """Look on from where another actor is. If that `has_acted`, its step is not yet observed."""
        self.keys = other.before if has_acted else other.keys


class GraphValues(Planner):
    """Value iteration on the graph, a little at each step. A state is an observation or, with recurrence, a history.

    Planning is off while too few steps come to known states. Replay's column "state_key" has each row's key, or 0.
    """

    state_fields = (
        "graph",
        "routes",
        "repeats",
        "steps",
        "steps_off",
        "next_tidied",
        "offline_steps",
        "has_reward_scale",
    )

    def setup(self, context: Context) -> None:
        self.context, self.settings, self.clock = context, context.settings.planning, context.clock
        self.n_actions, self.by_history = DiscreteActions(context.action_space).n, context.network.state_size > 0
        self.graph, self.is_attached = self._new_graph(features=0), False
        self.routes = Routes("state_key")
        self.repeats = 1.0  # the share of recent steps that came to a known state
        self.steps = self.steps_off = 0  # that the graph has taken in, and that planning has been off for
        self.next_tidied = FIRST_MEASURED
        self.offline_steps = 0  # of the clock's, those that have had their backups
        self.has_reward_scale = False

    @property
    def is_on(self) -> bool:
        return self.repeats >= self.settings.min_repeats

    @property
    def has_long_been_off(self) -> bool:
        return self.steps_off >= RECENT_STEPS

    def attach(self, replay: Replay) -> None:
        """A loaded graph stays. Steps of an earlier store go, since those that replay keeps are added again."""
        store = replay.store
        store.add_column("state_key", ((), np.int64))
        self.routes.attach(store)
        if self.is_attached:
            self.graph.keep(self.graph.step_ids < 0)
        else:
            self._age_steps()
        if not self.graph.edges:
            features = sum(math.prod(column.shape) for column in store.obs)
            self.graph = self._new_graph(features * (features <= MOST_FEATURES and not self.by_history))
            self.repeats, self.steps, self.steps_off, self.next_tidied = 1.0, 0, 0, FIRST_MEASURED
        has_floats = any(np.dtype(column.dtype).kind == "f" for column in store.obs)
        self.graph.neighbours.links = self.settings.links * (has_floats and self.n_actions <= MOST_ACTIONS)
        self.store, self.is_attached, self.offline_steps = store, True, self.clock.offline_steps

    def new_plans(self, lanes: int) -> GraphPlans:
        return GraphPlans(lanes)

    def values(self, situation: Situation) -> np.ndarray | None:
        plans, lanes = situation.plans, len(situation.q)
        plans.novelty = None
        if situation.training and not self.is_on:
            self.steps_off += lanes
        if not self._is_listening:
            if situation.training:
                self.store.columns["state_key"][self.store.newest_slots] = 0
            return None
        keys = self._keys(situation.obs, situation.last_action, situation.last_reward)
        points, q = self._points(situation.obs), np.ascontiguousarray(situation.q, np.float32)
        if situation.training:
            keys, known = self._add_rows(self.store.newest_slots, keys, points, q)
            self.repeats += (known / lanes - self.repeats) * min(lanes / min(self.steps, RECENT_STEPS), 1)
        else:
            keys = self._keys_in_graph(keys, situation)
        plans.before, plans.keys, plans.points = plans.keys, keys, points
        if not self.is_on:
            return None
        self.steps_off, plans.plans = 0, plans.plans + lanes
        values, plans.novelty = self.graph.look_up(keys, points, q)
        return values

    def lead(self, decision: Decision, plans: GraphPlans) -> Decision:
        return decision if plans.novelty is None else follow_novelty(decision, plans.novelty)

    def on_rows(self, rows: ValuedRows) -> None:
        store, slots = self.store, rows.slots
        lane = slots[0] % store.lanes
        if store.awaiting_action[lane] and slots[0] == store.newest_slots[lane]:  # they are added when acted on
            return
        if not self._is_listening:
            store.columns["state_key"][slots] = 0
            return
        obs = tuple(map(to_host, store.read(slots)))
        keys = self._keys(obs, *store.previous(slots))
        self._add_rows(slots, keys, self._points(obs), np.ascontiguousarray(rows.q, np.float32))

    def on_update(self, result: UpdateResult) -> None:
        """Updates from replay alone count as steps, and bring their backups."""
        steps, self.offline_steps = self.clock.offline_steps - self.offline_steps, self.clock.offline_steps
        if steps:
            self._back_up(steps)

    def best_actions(self, batch: Batch) -> np.ndarray:
        """[T, B, A]: the plan's at the trained steps. None is marked where remembered steps do not say which."""
        slots = batch.steps.slots[: batch.length]
        return self.graph.best_actions(self.store.columns["state_key"][slots.ravel()]).reshape(*slots.shape, -1)

    def trajectories(self, plans: GraphPlans, lane: int) -> list[Trajectory]:
        return [] if plans.novelty is None else self.graph.trajectories(plans.keys[lane], plans.points[lane])

    def statistics(self, plans: GraphPlans | None) -> list[tuple[str, float]]:
        return [
            ("n_plans", plans.plans if plans else 0),
            ("planning_states", self.graph.nodes),
            ("planning_repeats", self.repeats),
        ]

    @property
    def memory(self) -> dict[str, Any] | None:
        graph, most = self.graph, self.settings.saved_rows
        if not (graph.edges and self.is_on):
            return None
        if most is not None and graph.edges > most:
            graph = graph.newest(most, self._gamma)
        saved = graph.state_dict() | {"linked_by": self._linked_by}
        return {name: torch.from_numpy(array.copy()) for name, array in saved.items()}

    @memory.setter
    def memory(self, saved: dict[str, Any] | None) -> None:
        saved = of_this_planner(saved, "embedding" not in (saved or ()))
        if not saved:
            self.graph.keep(np.zeros(self.graph.edges, bool))
            return
        self.graph.load_state_dict(saved)
        self.repeats, self.steps_off, self.has_reward_scale = 1.0, 0, bool(self.context.network.units.reward_count)
        self.steps = max(int(self.graph.arrays.edge_count.sum()), RECENT_STEPS)
        if self.graph.neighbours.are_linked and not np.array_equal(saved["linked_by"], self._linked_by):
            self.graph.measure()
        if self.is_attached:
            self._age_steps()

    @property
    def _gamma(self) -> float:
        return float(self.clock.value(self.context.settings.gamma))

    @property
    def _linked_by(self) -> np.ndarray:
        return np.array([self.settings.links, self.settings.radius])

    @property
    def _is_listening(self) -> bool:
        """While planning is off, the graph takes in a few more steps each time that the wait has doubled."""
        return self.steps_off - (1 << self.steps_off.bit_length() >> 1) < RECENT_STEPS

    @property
    def _steps_kept(self) -> int:
        most = self.graph.neighbours.steps_kept(self.store.size)
        return min(most, max(KEPT_WHILE_OFF // self.n_actions, RECENT_STEPS)) if self.has_long_been_off else most

    def _new_graph(self, features: int) -> Graph:
        settings = self.settings
        return Graph(Neighbours(self.n_actions, features, settings.links, settings.radius), settings.doubt)

    def _age_steps(self) -> None:
        """Steps of another replay get ids below 0. They are then the oldest, and are forgotten in their turn."""
        ids = self.graph.step_ids
        ids -= ids.max(initial=-1) + 1

    def _keys(self, obs: Arrays, last_action: np.ndarray, last_reward: np.ndarray) -> np.ndarray:
        """A 64-bit hash of each observation and, by history, of the action and the reward that led to it."""
        if self.by_history:
            obs = (*obs, np.stack([last_action, last_reward], 1, dtype=np.float32) + np.float32(0))  # −0 becomes 0
        return keys_of(obs)

    def _keys_in_graph(self, keys: np.ndarray, situation: Situation) -> np.ndarray:
        """Outside training, the actor's own plans have the histories so far."""
        if self.by_history:
            histories, lanes = situation.plans.keys.copy(), np.arange(len(keys))
            kernels.chain(histories, lanes, np.where(situation.last_action >= 0, lanes, NONE), keys)
            keys = histories
        return keys if situation.mask is None else kernels.with_masks(self.graph.arrays, keys, ~situation.mask)

    def _points(self, obs: Arrays) -> np.ndarray:
        if not self.graph.neighbours.features:
            return np.zeros((len(obs[0]), 0), np.float32)
        return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in obs], 1, dtype=np.float32)

    def _add_rows(
        self, slots: np.ndarray, keys: np.ndarray, points: np.ndarray, q: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Take in these rows and the steps that led to them. Returns their keys, and how many were known states."""
        store, graph, gamma, units = self.store, self.graph, self._gamma, self.context.network.units
        if units.reward_count and not self.has_reward_scale:
            self.has_reward_scale = True
            graph.rescale_guesses(units.reward_scale)
        column, before, follows = store.columns["state_key"], (slots - store.lanes) % store.size, store.age[slots] > 0
        if self.by_history:
            kernels.chain(column, slots, np.where(follows, before, NONE), keys)
            keys = column[slots]
        is_state = ~(follows & store.terminated[before])
        nodes, illegal = np.full(len(slots), NONE), store.columns["illegal"][slots]
        chosen = slice(None) if is_state.all() else is_state
        nodes[chosen], known = graph.add_states(keys[chosen], points[chosen], q[chosen], illegal[chosen], gamma)
        column[slots] = keys = graph.arrays.node_key[nodes] * is_state
        graph.add_steps(
            source=graph.find(column[before] * follows),
            action=store.action[before],
            reward=store.reward[before],
            target=np.where(store.terminal[before], NONE, nodes),
            ids=store.ids_of(before),
            gamma=gamma,
        )
        self.routes.mark(before[follows & (store.reward[before] > 0)])
        self._back_up(len(slots))
        self.steps += len(slots)
        if self.steps >= self.next_tidied:
            self._tidy()
        return keys, known

    def _back_up(self, steps: int) -> None:
        graph = self.graph
        share = min(max(FULL_BACKUPS / max(graph.nodes, 1), 0.1), 1) if graph.neighbours.are_linked else 1
        graph.sweep(math.ceil(steps * self.settings.backups * share) * self.is_on, self._gamma)

    def _tidy(self) -> None:
        """Forget the outcomes that replay no longer has, and measure the metric again."""
        store, graph = self.store, self.graph
        most = self._steps_kept
        is_recent = graph.step_ids > store.newest[graph.step_ids % store.lanes] - most
        if not is_recent.all():
            under_way = np.concatenate([store.newest, store.newest - store.lanes]) % store.size
            graph.keep(is_recent, also=graph.find(store.columns["state_key"][under_way]))
        graph.measure()
        most = self._steps_kept
        self.next_tidied = max(min(2 * self.steps, most), self.steps + min(self.steps, int(TURNOVER * most)))
