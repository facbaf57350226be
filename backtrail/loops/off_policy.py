"""The loop of every agent that learns from replay."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import nn

from backtrail.base.errors import UsageError
from backtrail.explorers.base import Decision
from backtrail.explorers.discrete import EpsilonGreedy
from backtrail.learners.base import CUT_SHARE, with_gradients
from backtrail.learners.q import QLearner
from backtrail.learners.results import UpdateResult
from backtrail.loops.actor import Actor
from backtrail.loops.base import C, Loop, due
from backtrail.loops.calibration import RECENT, SCENERY_INTERVAL, ReplayUnits, add_sceneries, measure_background
from backtrail.loops.valuing import ActingValues, value_episode, value_newest_rows
from backtrail.parts import Planner, Step
from backtrail.replay.replay import Outcome, Replay, Seen
from backtrail.settings.common import ReplaySettings


@dataclasses.dataclass(eq=False, kw_only=True)
class OffPolicyLoop(Loop[C]):
    """`sampler(replay, count)` gives the ids and weights of a minibatch."""

    settings: ReplaySettings
    replay: Replay
    sampler: Any
    acting_values: ActingValues | None = None

    # Replay comes before the parts, because a part may start afresh when it hears of a new store.
    state_fields: ClassVar[dict[str, str]] = {
        name: name
        for name in (
            "replay",
            *Loop.state_fields,
            "target_network",
            "units",
            "learning",
            "target_updates",
            "paid_ahead",
        )
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.target_network, self.units = self.learner.target_network, ReplayUnits(self.network)
        self.planner: Planner | None = next(iter(self.parts.of("planner")), None)
        self.plans_in_evaluation = True
        self._row_listeners = [part for part in (self.acting_values, self.planner) if part is not None]
        self.replay.listeners += [x for x in (self.sampler, self.units, *self._row_listeners) if hasattr(x, "attach")]
        self.replay.on_written = self._value_episode
        self.on_update += [x.on_update for x in self.parts.of("planner") if hasattr(x, "on_update")]
        self.sync: Callable[[], object] = self.sync_target
        self.learning, self.target_updates = False, 0  # `learning` says that replay has held enough steps
        self._results: list[UpdateResult] = []  # that have not been fetched from the device
        self.paid_ahead = 0.0  # updates. One on a tape of twice the usual length counts as two.
        self._has_learned = False  # in the step under way

    def act(self, actor: Actor, seen: Seen) -> Decision:
        self._apply_results()
        replay = self.replay
        replay.begin_step(seen)
        if self.network.state_size:
            replay.windows.record_state(actor.state.cpu().numpy())
        decision = actor.act(seen.obs, seen.mask, self.clock.steps)
        replay.mid_step = True
        if self.acting_values:
            self.acting_values.write(replay.store.newest_slots, decision.network_values, decision.action)
        if self.planner:
            changed = 0 if decision.planned_values is None else np.count_nonzero(decision.changed)
            self.statistics.add({"planning_changed_action": int(changed) / actor.lanes})
        return decision

    def record(self, actor: Actor, outcome: Outcome, steps: int) -> None:
        """The updates of a step use replay as it was before that step, so they may come early."""
        replay, slots, action = self.replay, self.replay.store.newest_slots, actor.action
        assert action is not None
        if not self._has_learned:
            self._learn(steps, due(self.clock.t, steps, self._update_interval))
        if self.parts.read_steps:
            obs, next_obs = map(self.codec.nested, (replay.store.read(slots), outcome.seen.obs))
            shown = self.codec.shown(actor.decision)
            step = Step(obs, action, outcome.reward, next_obs, outcome.terminated, outcome.ended, shown, outcome.info)
            reward, columns = self.parts.of_step(step)
            replay.require_columns(columns, len(action))
            outcome = outcome._replace(reward=reward, columns=columns)
        replay.end_step(action, outcome)
        self._has_learned = False
        if self.units.is_due(self.clock.t + steps, outcome.reward, self.group):
            self._measure_units(self.clock.t + steps)
        if self.learning and due(self.clock.t, steps, SCENERY_INTERVAL):
            self._add_sceneries(replay.store.newest - RECENT // replay.lanes * replay.lanes)
        actor.advance(outcome.reward)
        self._value_newest_rows(actor, outcome.ended)
        replay.add_waiting(self.parts.relabelled(replay, outcome))
        self._apply_results()

    def learn_ahead(self) -> None:
        if self.actor is not None and self.actor.action is not None and not self._has_learned:
            self._has_learned, steps = True, self.actor.lanes * self.group.size
            self._learn(steps, due(self.clock.t, steps, self._update_interval))

    def learn_offline(self, updates: int) -> None:
        self.replay.add_waiting(now=True)
        if not self.group.all(len(self.replay.starts()) > 0):
            raise UsageError("Replay holds nothing to learn from yet. Call agent.replay.add_episodes, or act, first.")
        self._start_learning()
        interval, count = self._update_interval, self.gradient_step.count
        for k in range(count, count + updates):
            steps = math.ceil((k + 1) * interval - 1e-6) - math.ceil(k * interval - 1e-6)
            self.paid_ahead = 0.0
            self._learn(steps, due(self.clock.t, steps, interval)[:1] or [self.clock.t + steps], ready=True)
            self.clock.offline_steps += steps
        self._apply_results()

    def sync_target(self) -> None:
        self.learner.sync_target(self.settings.soft_update_tau)
        self.target_updates += 1

    def end_episodes(self) -> None:
        if self.actor is not None:
            self.actor.action, self._has_learned, self.replay.mid_step = None, False, False
            self._cut_episodes(self.actor, np.ones(self.actor.lanes, bool))
            self.replay.add_waiting()

    def end_changed_episodes(self, actor: Actor, seen: Seen) -> None:
        self._apply_results()
        self._cut_episodes(actor, self.replay.store.changed(seen.obs))

    def new_actor(self, lanes: int, rng: np.random.Generator, explorer: Any, policy: str) -> Actor:
        actor = super().new_actor(lanes, rng, explorer, policy)
        if self.planner and (policy == "training" or self.plans_in_evaluation):
            self._value_open_rows()
            actor.plan_with(self.planner)  # type: ignore[attr-defined]
        return actor

    def allocate(self, lanes: int) -> None:
        self.replay.prepare(lanes)

    def logged(self) -> list[tuple[str, float]]:
        names, first = [*self.learner.statistic_names, *self.learner.auxiliary], self.learner.first_statistics
        explorer, epsilon = self.explorers["training"], []
        if isinstance(explorer, EpsilonGreedy):
            lanes = self.actor.lanes if self.actor else 1
            epsilon = [("epsilon", float(np.mean(explorer.epsilons(self.clock.steps, lanes))))]
        planning = []
        if self.planner:
            planning = self.planner.statistics(getattr(self.actor, "plans", None))
            planning = [*planning, *self.statistics.means(["planning_changed_action"])]
        return [
            *self.statistics.means(names[:first]),
            ("cumulative_steps", self.clock.steps),
            ("n_updates", self.gradient_step.count),
            ("rlen", len(self.replay)),
            ("n_target_updates", self.target_updates),
            *epsilon,
            *planning,
            *self.statistics.means([*names[first:], *[CUT_SHARE] * bool(self.network.state_size)]),
        ]

    def saved_modules(self) -> dict[str, nn.Module]:
        return super().saved_modules() | {"target_model": self.target_network.model}

    def saved_extras(self) -> dict[str, Any]:
        self._apply_results()
        self._value_open_rows()
        memory = self.planner and self.planner.memory
        return super().saved_extras() | ({"memory": memory} if memory else {})

    def load_extras(self, files: Mapping[str, Any]) -> None:
        if "target_model" not in files:
            self.learner.sync_target()
        super().load_extras(files)
        if self.planner:
            self.planner.memory = files.get("memory")

    def state_dict(self) -> dict[str, Any]:
        self._apply_results()
        return super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._results, self._has_learned, self.replay.lanes = [], False, 0
        self.network.units.loaded_gap_share = None
        super().load_state_dict({"paid_ahead": 0.0, **state})

    @property
    def _update_interval(self) -> float:
        return self.settings.update_interval * self.group.size

    def _learn(self, steps: int, updates: list[int], ready: bool = False) -> None:
        """The `updates` and the tasks of the next `steps`. Tasks come before the update of their step, as in PFRL."""
        if updates:
            self.replay.index.refresh()
            if not (ready or self.learning) and self._has_enough_steps():
                self._start_learning()
                self.learning = True
        ready = ready or self.learning
        periodic = self.parts.of("periodic") if ready else []
        intervals = [self.settings.target_update_interval, *(getattr(part, "interval", 1) for part in periodic)]
        updates = updates if ready else []
        for when, task in sorted(
            [(t, i) for i, every in enumerate(intervals) for t in due(self.clock.t, steps, every)]
        ):
            before = bisect.bisect_left(updates, when)
            self._update(updates[:before])
            updates = updates[before:]
            if task == 0:
                self.sync()
            else:
                self._apply_results()
                self.replay.index.refresh()
                self._run_periodic(periodic[task - 1], self.replay)
        self._update(updates)

    def _update(self, times: list[int]) -> None:
        for t in times:
            if self.paid_ahead >= 1:
                self.paid_ahead -= 1
                continue
            batch = self.replay.drawn_by(self.sampler, self.settings.minibatch_size, t)
            if self.network.state_size:
                self.statistics.add({CUT_SHARE: float(np.mean(batch.store.age[batch.starts % batch.store.size] > 0))})
            if usual := self.replay.windows.tape_length:
                self.paid_ahead += max(self.group.gather(batch.length)) / usual - 1
            self._results.append(result := with_gradients(self.learner.update, batch))
            if on_gpu := self.device.type != "cpu":  # it works on this update while the next is prepared
                result.send()
            self._apply_results(keep=on_gpu)

    def _apply_results(self, keep: int = 0) -> None:
        while len(self._results) > keep:
            result = self._results.pop(0)
            result.fetch()
            if hasattr(self.sampler, "update") and math.isfinite(result.loss + result.grad_norm):
                self.sampler.update(result.batch, result.priority)
            self._report(result, _envs_at_fault)

    def _has_enough_steps(self) -> bool:
        enough = self.replay.store.steps * self.group.size >= self.settings.replay_start_size
        return (enough or self.group.size > 1) and self.group.all(enough and not self.replay.index.is_empty())

    def _start_learning(self) -> None:
        store, self.network.units.loaded_gap_share = self.replay.store, None
        self._measure_units(self.clock.t)
        networks, is_new = [self.network, self.target_network], not self.gradient_step.count
        measure_background(networks, np.flatnonzero(store.has_action), store.read, self.group, is_new)
        self._add_sceneries(store.oldest_id())

    def _add_sceneries(self, first: np.ndarray) -> None:
        if self.settings.lr != 0:
            store, networks = self.replay.store, [self.network, self.target_network]
            ids = self.replay.windows.between(np.maximum(first, store.oldest_id()), store.newest)
            add_sceneries(networks, ids % store.size, store.read, self.group)

    def _measure_units(self, t: int) -> None:
        if self.settings.lr != 0:  # else learning is off, and nothing may change the network
            self.units.measure(self.replay, t, self.group)

    def _cut_episodes(self, actor: Actor, which: np.ndarray) -> None:
        store = self.replay.store
        under_way = which & store.awaiting_action
        store.awaiting_action &= ~which
        self._value_newest_rows(actor, under_way)
        actor.reset(which)

    def _value_open_rows(self) -> None:
        """A plan may end on a row that awaits an action. Acting there writes the same, so training is not changed."""
        if self.planner and self.actor is not None and self.actor.action is None:
            self._value_newest_rows(self.actor, self.replay.store.awaiting_action)

    def _value_newest_rows(self, actor: Actor, which: np.ndarray) -> None:
        if self._row_listeners and np.count_nonzero(which):
            assert isinstance(self.learner, QLearner)
            rows = value_newest_rows(self.replay, actor, self.learner.valuation, np.flatnonzero(which))
            for listener in self._row_listeners:
                listener.on_rows(rows)

    def _value_episode(self, ids: np.ndarray) -> None:
        if self._row_listeners or self.network.state_size:
            value_episode(self.replay, self.learner, ids, self._row_listeners)


def _envs_at_fault(result: UpdateResult) -> np.ndarray:
    at_fault = ~(np.abs(result.td_error) < 1e19)  # beyond this, a square overflows
    return result.batch.slots(slice(result.batch.length))[at_fault] % result.batch.store.lanes
