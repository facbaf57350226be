"""The one loop of acting, recording and updating, for every agent that learns from replay."""

import bisect
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from backtrail.agents.actor import Actor, Decision
from backtrail.agents.base import Agent
from backtrail.agents.parts import Parts, checked_sample, read_parts
from backtrail.agents.statistics import Statistics
from backtrail.base.checks import require_fit
from backtrail.base.errors import UsageError
from backtrail.base.seeding import stream
from backtrail.explorers import Explorer
from backtrail.explorers.discrete import EpsilonGreedy
from backtrail.learners.base import Learner, UpdateResult, with_gradients
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.part import Context
from backtrail.parts import Prioritized, Step, Uniform
from backtrail.replay.batch import Horizon
from backtrail.replay.replay import Outcome, Replay, Seen
from backtrail.replay.store import Store
from backtrail.replay.windows import Windows
from backtrail.schedules import Schedule
from backtrail.settings.common import PARTS, ReplaySettings

RECENT_UPDATES = 100  # that a statistic is the mean of


class OffPolicyAgent(Agent):
    state_fields: ClassVar[dict[str, str]] = dict(
        Agent.state_fields,
        target_network="_target_network",
        replay="replay",
        learning="_learning",
        target_updates="_target_updates",
        parts="_parts",
        learner_rng="_learner_rng",
    )
    settings: ReplaySettings
    replay: Replay
    learner: Learner
    _learning: bool  # whether replay has held enough steps
    _batches_at_once = 1  # that are drawn from the sampler in one call

    @property
    def explorer(self) -> object:
        """The explorer of training. It may be replaced."""
        return getattr(self._explorer, "explorer", self._explorer)

    @explorer.setter
    def explorer(self, explorer: object) -> None:
        self._explorer: Explorer = self._as_explorer(explorer)
        self._missing.pop("explorer", None)
        if self._actor is not None:
            self._actor.explorer = self._explorer

    @property
    def target_model(self) -> torch.nn.Module:
        """The target network's copy of `model`."""
        return self.learner.target_network.model

    def learn(self, updates: int) -> None:
        """Make so many `updates` from replay alone, however few steps it holds.

        Each counts as `update_interval` steps for schedules, target syncs and periodic parts. `agent.t` stays.
        """
        if not isinstance(updates, int | np.integer) or updates < 0:
            raise UsageError(f"updates must be a whole number of at least 0, not {updates!r}.")
        self.require_parts()
        if not self._group.all(len(self.replay.starts()) > 0):
            raise UsageError("Replay holds nothing to learn from yet. Call agent.replay.add_episodes, or act, first.")
        self._start_learning()
        steps = self.settings.update_interval * self._group.size
        for _ in range(updates):
            self._learn(steps, ready=True)
            self._clock.offline_steps += steps
        self._apply_update_results()

    def learn_ahead(self) -> None:
        if self.training and self._actor is not None and self._actor.action is not None:
            self._learn_once(self._actor.lanes * self._group.size)

    def sync_target_network(self) -> None:
        """Move the target network by `soft_update_tau` now."""
        self.learner.sync_target(self.settings.soft_update_tau)
        self._target_updates += 1

    def end_episodes(self) -> None:
        if self._actor is not None:
            self._actor.action, self._has_learned, self.replay.mid_step = None, False, False
            self._note_open_rows()
            self.replay.store.awaiting_action[:] = False

    def get_statistics(self) -> list[tuple[str, float]]:
        names = [*self.learner.statistic_names, *self.learner.auxiliary]
        return [
            *self._statistics.means(names[: self.learner.first_statistics]),
            ("cumulative_steps", self.t),
            ("n_updates", self._gradient_step.count),
            ("rlen", len(self.replay)),
            ("n_target_updates", self._target_updates),
            *self._acting_statistics(),
            *self._statistics.means(names[self.learner.first_statistics :]),
        ]

    def state_dict(self) -> dict[str, Any]:
        self._apply_update_results()
        return super().state_dict()

    def description(self) -> dict[str, Any]:
        found = super().description()
        kinds = {kind: text for kind, text in self._parts.description().items() if kind in self.part_kinds}
        return found | {"explorer": self._described_explorer(self.explorer), "parts": kinds | found["parts"]}

    # Acting and recording.

    def _train_act(self, actor: Actor, seen: Seen) -> Decision:
        self._apply_update_results()
        replay = self.replay
        was_open, last_slots = replay.store.awaiting_action.copy(), replay.store.newest_slots
        begins = replay.begin_step(seen)
        if np.count_nonzero(begins):
            self._note_last_rows(begins & was_open, last_slots)
            actor.reset(begins)
        if self.network.state_size:
            replay.windows.record_state(actor.state.cpu().numpy())
        decision = actor.act(seen.obs, seen.mask, self.t)
        replay.mid_step = True
        return decision

    def _record(self, actor: Actor, outcome: Outcome, steps: int) -> None:
        replay, action = self.replay, actor.action
        assert action is not None
        self._learn_once(steps)
        replay.end_step(action, self._with_parts(action, outcome) if self._reads_steps else outcome)
        self._has_learned = False
        actor.advance(outcome.reward)
        if np.count_nonzero(outcome.ended):
            self._note_last_rows(outcome.ended & ~outcome.terminated, replay.store.newest_slots)

    def _with_parts(self, action: np.ndarray, outcome: Outcome) -> Outcome:
        """The outcome with the `reward` part's reward, and the user's columns."""
        obs, next_obs = map(self._nested, (self.replay.store.read(self.replay.store.newest_slots), outcome.seen.obs))
        step = Step(
            obs, action, outcome.reward, next_obs, outcome.terminated, outcome.ended, self.last_decision, outcome.info
        )
        columns = self._parts.columns_of(step)
        self.replay.require_columns(columns, len(action))
        return outcome._replace(reward=self._parts.reward_of(step), columns=columns)

    # Updating.

    def _learn_once(self, steps: int) -> None:
        """The updates of a step use replay as it was before that step, so they may come early."""
        if not self._has_learned:
            self._has_learned = True
            self._learn(steps)

    def _learn(self, steps: int, ready: bool = False) -> None:
        """All that falls due in the next `steps` steps. Tasks come before the update of the same step, as in PFRL."""
        t = self._clock.t
        updates = _due(t, steps, self.settings.update_interval * self._group.size)
        if updates:
            self.replay.index.refresh()
            if not (ready or self._learning) and self._has_enough_steps():
                self._start_learning()
                self._learning = True
        ready = ready or self._learning
        tasks = self._tasks if ready else self._tasks[:1]
        due = [(at, order) for order, (every, _) in enumerate(tasks) for at in _due(t, steps, every)]
        for when, order in sorted(due):
            before = bisect.bisect_left(updates, when)
            if ready:
                self._update(updates[:before])
            updates, (_, task) = updates[before:], tasks[order]
            task()
        if ready:
            self._update(updates)

    def _has_enough_steps(self) -> bool:
        enough = self.replay.store.steps * self._group.size >= self.settings.replay_start_size
        return (enough or self._group.size > 1) and self._group.all(enough and not self.replay.index.is_empty())

    def _update(self, times: range) -> None:
        size = self.settings.minibatch_size
        for first in range(0, len(times), self._batches_at_once):
            some = times[first : first + self._batches_at_once]
            drawn = self.replay.batch(*self._sample(len(some) * size), some[0])
            for batch in drawn.split(some) if len(some) > 1 else [drawn]:
                self._results.append(with_gradients(self.learner.update, batch))
                if self.device.type == "cpu":  # a GPU's results are fetched when acting has to wait for it anyway
                    self._apply_update_results()

    def _sample(self, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        drawn = self._sampler(self.replay, count)
        return drawn if type(self._sampler) in (Uniform, Prioritized) else checked_sample(drawn, self.replay, count)

    def _apply_update_results(self) -> None:
        while self._results:
            result = self._results.pop(0)
            result.fetch()
            self._report(result, functools.partial(_envs_at_fault, result))
            if hasattr(self._sampler, "update"):
                self._sampler.update(result.batch, result.priority)
            self._on_update(result)

    def _run_periodic(self, part: Callable[[Learner, Replay], object]) -> None:
        self._apply_update_results()
        self.replay.index.refresh()
        with_gradients(part, self.learner, self.replay)
        if self._group.size > 1:  # it may have gone by this rank's own data or stream
            self._share_weights()
            self._gradient_step.load_optimizer(self._group.gather(self.optimizer.state_dict())[0], keep_settings=False)

    # Making it.

    part_kinds: ClassVar[tuple[str, ...]] = tuple(PARTS)

    def _read_parts(self, arguments: Mapping[str, Any], preset: Mapping[str, Any]) -> dict[str, list[Any]]:
        if refused := [kind for kind in PARTS if kind in arguments and kind not in self.part_kinds]:
            raise UsageError(
                f"{type(self).__name__} takes no {refused[0]}. Its parts are {', '.join(self.part_kinds)}."
            )
        return {kind: read_parts(kind, arguments.get(kind, preset.get(kind))) for kind in self.part_kinds}

    def _assemble(self, parts: dict[str, list[Any]], arguments: Mapping[str, Any], prioritized: bool) -> None:
        """Once there are settings and a network: the parts, the optimiser, the learner and replay."""
        settings, network = self.settings, self.network
        self._parts = Parts(parts, settings.seed)
        self._missing |= {
            part.description: part for part in self._parts.missing() if part not in self._missing.values()
        }
        context = functools.partial(
            Context, settings, self.observation_space, self.action_space, network, network.embedding_size, self.device
        )
        self._parts.setup(lambda rng: context(rng, self._clock))
        self._sampler_rng, self._learner_rng = (stream(settings.seed, name, 0) for name in ("sampler", "learner"))
        self._sampler: Any = next(iter(parts["sampler"]), None)
        if self._sampler is None:
            self._sampler = Prioritized() if prioritized else Uniform()
            self._sampler.setup(context(self._sampler_rng, self._clock))
        own = arguments.get("optimizer"), arguments.get("lr_scheduler")
        self._gradient_step = GradientStep(self.model, self._parts.parameters(), settings, self._clock, *own)
        self.learner = self._make_learner()
        self._target_network = self.learner.target_network
        listeners = [self._sampler] if hasattr(self._sampler, "attach") else []
        self.replay = self._make_replay(self._make_windows, self._horizon, self._sampler_rng, self.device, listeners)
        self._reads_steps = bool(parts["reward"] or self._parts.column_functions())
        self._tasks: list[tuple[int, Callable[[], object]]] = [(settings.target_update_interval, self._sync)]
        self._tasks += [
            (getattr(part, "interval", 1), functools.partial(self._run_periodic, part)) for part in parts["periodic"]
        ]
        lengths = dict.fromkeys([*self.learner.statistic_names, *self.learner.auxiliary], RECENT_UPDATES)
        self._statistics = Statistics(lengths | {"dormant_share": 3, "planning_changed_action": 1000})
        self._learning, self._target_updates = False, 0
        self._forget_steps()

    def _sync(self) -> None:
        """Looked up at each call, as PFRL's users replace that method on a live agent."""
        self.sync_target_network()

    def _horizon(self) -> Horizon:
        return Horizon(self._clock.value(self.settings.gamma), round(self._clock.value(self.settings.n_step)))

    def _make_windows(self, lanes: int) -> Windows:
        settings, n_step, state_size = self.settings, self.settings.n_step, self.network.state_size
        if isinstance(n_step, Schedule):
            n_step = round(max(n_step.start, n_step.end))
        elif callable(n_step):
            n_step = 1 if "n_step" in self._missing else round(n_step(0))
        shape = (settings.sequence_length, settings.period, settings.burn_in, state_size) if state_size else ()
        windows = Windows(self._make_store(lanes), max(n_step, self._parts.steps()), *shape)
        windows.require_room(settings.replay_capacity)
        row = 4 * sum(column.last[0].size for column in windows.store.obs) + 8 * self.network.embedding_size + 32
        require_fit(settings.minibatch_size * (windows.length + 1) * row, "A minibatch", "Lower minibatch_size.")
        return windows

    def _allocate(self, lanes: int) -> None:
        self.replay.prepare(lanes)

    def _acting_statistics(self) -> list[tuple[str, float]]:
        if not isinstance(self._explorer, EpsilonGreedy):
            return []
        return [("epsilon", float(np.mean(self._explorer.epsilons(self.t, self.n_envs or 1))))]

    # Saving it.

    def _saved_modules(self) -> dict[str, torch.nn.Module]:
        return {"model": self.model, "target_model": self.target_model}

    def _shared_modules(self) -> list[torch.nn.Module]:
        return [*super()._shared_modules(), *self._parts.modules().values()]

    def _extra_files(self) -> dict[str, Any]:
        self._apply_update_results()
        return {"parts": weights} if (weights := self._parts.weights()) else {}

    def _loaded(self, files: Mapping[str, Any]) -> None:
        if "target_model" not in files:
            self.learner.sync_target()
        self._parts.load_state_dict(files.get("parts", {}))

    def _forget_steps(self) -> None:
        super()._forget_steps()
        self._results: list[UpdateResult] = []
        self._has_learned, self.replay.lanes = False, 0

    def _reseed(self, rank: int) -> None:
        self._parts.join(rank)
        for name, rng in (("sampler", self._sampler_rng), ("learner", self._learner_rng)):
            rng.bit_generator.state = stream(self.settings.seed, name, rank).bit_generator.state

    # What a kind of agent supplies.

    def _make_learner(self) -> Learner:
        raise NotImplementedError

    def _make_store(self, lanes: int) -> Store:
        raise NotImplementedError

    def _make_replay(self, *arguments: Any) -> Replay:
        return Replay(*arguments)

    def _nested(self, obs: tuple[Any, ...]) -> Any:
        """Stored observations as the user's parts get them."""
        raise NotImplementedError

    def _start_learning(self) -> None:
        """Called before the first update."""

    def _on_update(self, result: UpdateResult) -> None:
        """Called after each."""

    def _note_last_rows(self, which: np.ndarray, slots: np.ndarray) -> None:
        """These lanes' rows will be bootstrapped from, but not acted on."""

    def _note_open_rows(self) -> None:
        """Value the rows that await an action now. Acting on them writes the same, so training is not changed."""
        if self._actor is not None and self._actor.action is None:
            self._note_last_rows(self.replay.store.awaiting_action, self.replay.store.newest_slots)


def _due(t: int, steps: int, interval: int) -> range:
    """The multiples of `interval` among the next `steps` step counts."""
    return range((t // interval + 1) * interval, t + steps + 1, interval)


def _envs_at_fault(result: UpdateResult) -> np.ndarray:
    at_fault = ~(np.abs(result.td_error) < 1e19).all(0)  # beyond this, a square overflows
    return result.batch.starts[at_fault] % result.batch.store.lanes
