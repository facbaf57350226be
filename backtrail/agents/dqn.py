"""DQN and its named variants. They are one agent, and differ only in their defaults."""

import functools
import math
from collections import deque
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces

from backtrail.agents.actor import Actor
from backtrail.agents.base import Agent, Outcome
from backtrail.agents.building import as_explorer, build_network, implied_by, layered, layout_for
from backtrail.agents.calibration import calibrate
from backtrail.agents.q_replay import QReplay
from backtrail.agents.schedule import due, in_order
from backtrail.base.errors import UsageError
from backtrail.base.observations import Arrays
from backtrail.base.seeding import stream
from backtrail.explorers import ConstantEpsilonGreedy, Explorer, Greedy
from backtrail.explorers.discrete import EpsilonGreedy, best_legal
from backtrail.learners.q import Lesson, QLearner
from backtrail.learners.stepper import Stepper
from backtrail.learners.target import move_towards
from backtrail.learners.unroll import outputs_along
from backtrail.nn.device import choose_device, to_host, upload
from backtrail.ops.td import unrescale
from backtrail.planning.memory import Keys, Memory
from backtrail.planning.planner import Planner
from backtrail.replay.store import Steps
from backtrail.settings.q import QSettings, q_preset

STOCHASTIC_EPSILON = 0.01
ROWS_AT_ONCE = 256  # transitions that may share a pass of the target network


class DQN(Agent):
    """Deep Q-learning. Every keyword of `QSettings` is accepted, and every combination of them works.

    `model` is "small", "nature", "impala", your own `torch.nn.Module`, or `bt.nn.Torso(module)`. `optimizer` and
    `lr_scheduler` replace the built-in ones. What is not given follows from `preset` and the spaces.
    """

    name = "dqn"
    defaults: ClassVar[dict[str, Any]] = {}
    state_fields = (
        *("t", "_network", "_target", "_stepper", "_actor", "_replay", "_learning", "_syncs"),
        *("_losses", "_q_means", "_changes"),
    )
    settings: QSettings

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        preset: str = "quick",
        model: Any = None,
        explorer: Any = None,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        **settings: Any,
    ) -> None:
        parts = dict(model=model, explorer=explorer, optimizer=optimizer, lr_scheduler=lr_scheduler)
        super().__init__(observation_space, action_space, preset, {**parts, **settings})
        if not isinstance(self.action_space, spaces.Discrete):
            kind = "is continuous. Use REINFORCE" if isinstance(self.action_space, spaces.Box) else "is not. Flatten it"
            raise UsageError(f"{type(self).__name__} needs a Discrete action space, and {self.action_space} {kind}.")
        self._n_actions = int(self.action_space.n)
        self.settings, parts = self._resolve(model, settings)
        self.explorer = parts["explorer"] if explorer is None else explorer
        self._model_given = parts["model"] if model is None else model
        self.device = choose_device(self.settings.device)
        self._layout = layout_for(self.observation_space, self._model_given)
        recurrence = self.settings.recurrence
        self._network = build_network(
            *(self._layout, self._model_given, self._n_actions, self.settings, self.device),
            dueling=self.settings.dueling,
            previous_actions=self._n_actions if recurrence.previous_inputs else 0,
            skip=recurrence.skip,
        )
        self._stepper = Stepper(self.model, [], self.settings.lr, self.settings.optimization, optimizer, lr_scheduler)
        self._learner = QLearner(self._network, self.settings, self.device)
        self._target = self._learner.target
        self._keys = self._search_keys()
        self._replay: QReplay | None = None
        self._loaded_memory: Memory | None = None  # planned on from `load` until training has a replay of its own
        self._lessons: list[Lesson] = []
        self._learning = self._learned_ahead = False
        self._syncs = 0
        self._losses: deque[float] = deque(maxlen=100)
        self._q_means: deque[float] = deque(maxlen=100)
        self._changes: deque[float] = deque(maxlen=1000)

    def _resolve(self, model: Any, given: dict[str, Any]) -> tuple[QSettings, dict[str, Any]]:
        given = {**self.defaults, **given}
        given |= implied_by(model, given)
        layers = q_preset(self.preset, self._family, given.get("recurrent") is True, given.get("double") is True)
        if isinstance(model, torch.nn.Module):
            layers.append({"dueling": False, "value_rescaling": False})  # its outputs are plain action values
            if hasattr(model, "max_episode_steps"):  # it wants whole episodes, as an encoder-decoder does
                layers.append(dict(sequence_length=model.max_episode_steps, burn_in=0, recurrence={"period": None}))
        preset, parts = layered(QSettings(), layers)
        settings = preset.overridden(given)
        if settings.recurrence.period == preset.recurrence.period and settings.period > settings.sequence_length:
            settings = settings.updated({"recurrence": {"period": None}})
        settings.check()
        return settings, parts

    def _search_keys(self) -> Keys | None:
        if not self.settings.memory_weight:
            return None
        if self._network.readout is None:
            raise UsageError(
                "EVA needs the action values to follow from one last layer, and your model's do not. "
                "Pass its body as model=bt.nn.Torso(module), or give it a `head`."
            )
        return Keys(self._network.embedding_size, self.settings.planning.key_size)

    @property
    def explorer(self) -> Any:
        return getattr(self._explorer, "explorer", self._explorer)

    @explorer.setter
    def explorer(self, explorer: Any) -> None:
        self._explorer = as_explorer(explorer)
        if self._actor is not None:
            self._actor.explorer = self._explorer

    @property
    def target_model(self) -> torch.nn.Module:
        return self._target.model

    def q_values(self, batch_obs: Any, planned: bool = False) -> np.ndarray:
        """Action values [B, A] in reward units. Nothing advances.

        A recurrent agent uses its current states if it is acting in B environments, and otherwise starts afresh.
        With `planned`, EVA plans from these observations and mixes the result in.
        """
        obs = self._layout.encode(batch_obs, self.t)
        fresh = self._new_actor(len(obs[0]), stream(0), None, "greedy")
        actor = self._actor if self.training else self._eval_actor
        output, embedding, _ = (actor if actor is not None and actor.lanes == fresh.lanes else fresh).look(obs)
        q = self._in_reward_units(output)
        return self._planned(fresh, q, embedding) if planned else q

    def sync_target_network(self) -> None:
        move_towards(self._target, self._network, self.settings.soft_update_tau)
        self._syncs += 1

    def get_statistics(self) -> list[tuple[str, Any]]:
        statistics = [
            ("average_q", _mean(self._q_means)),
            ("average_loss", _mean(self._losses)),
            ("cumulative_steps", self.t),
            ("n_updates", self._stepper.count),
            ("rlen", len(self._replay.store) if self._replay else 0),
            ("n_target_updates", self._syncs),
        ]
        if isinstance(self._explorer, EpsilonGreedy):
            epsilons = self._explorer.epsilons(self.t, self._actor.lanes if self._actor else 1)
            statistics.append(("epsilon", float(np.mean(epsilons))))
        if self._keys is not None:
            plans = self._actor.planner.plans if self._actor and self._actor.planner else 0
            statistics += [("n_plans", plans), ("planning_changed_action", _mean(self._changes))]
        return statistics

    def learn_ahead(self) -> None:
        if self.training and self._actor is not None and self._actor.action is not None:
            self._learn(self._actor.lanes * self._group.size)

    def state_dict(self) -> dict[str, Any]:
        self._absorb_lessons()
        return super().state_dict()

    # Acting.

    def _new_actor(self, lanes: int, rng: np.random.Generator, explorer: Explorer | None, policy: str) -> Actor:
        usual = {
            "greedy": Greedy(),
            "stochastic": ConstantEpsilonGreedy(STOCHASTIC_EPSILON),
            "training": self._explorer,
        }
        actor = Actor(self._network, self.device, lanes, rng, explorer or usual[policy])
        if self._keys is not None:
            settings = self.settings
            actor.planner = Planner(
                settings.planning, settings.gamma, self._keys, self._values_along, lanes, self._n_actions
            )
            if policy != "training":
                self._note_open_rows()
        return actor

    def _choose(self, actor: Actor, obs: Arrays, mask: np.ndarray | None) -> np.ndarray:
        replay = self._replay if self.training else None
        if replay is None:
            output, embedding = actor.consider(obs)
            q = self._in_reward_units(output)
            actor.decision = q, self._planned(actor, q, embedding), mask
            return actor.explorer.select_actions(self.t, actor.decision[1], actor.rng, mask)
        self._absorb_lessons()
        self._arrive(replay, actor, obs, mask)
        output, embedding = actor.consider(obs)
        q = values = self._in_reward_units(output)
        slots = replay.store.newest_slots
        if replay.memory is not None and actor.planner is not None:
            keys = replay.memory.write(slots, embedding)
            values = actor.planner.adjust(q, keys, replay.memory, self.settings.memory_weight)
            self._changes.append(float((best_legal(values, mask) != best_legal(q, mask)).mean()))
        action = actor.explorer.select_actions(self.t, values, actor.rng, mask)
        replay.note_values(slots, q, action)
        return action

    def _arrive(self, replay: QReplay, actor: Actor, obs: Arrays, mask: np.ndarray | None) -> None:
        store = replay.store
        was_open, last_slots = store.open.copy(), store.newest_slots
        begins = store.arrive(obs)
        if begins.any():
            self._note_last_rows(begins & was_open, last_slots)
            actor.reset(begins)
        if mask is not None or replay.masked:
            replay.note_mask(mask, begins if mask is None else slice(None))
        if self._network.state_size:
            replay.windows.record_state(actor.state.cpu().numpy())

    def _in_reward_units(self, output: Any) -> np.ndarray:
        return to_host(unrescale(torch.as_tensor(output)) if self.settings.value_rescaling else output)

    # Planning.

    @property
    def _memory(self) -> Memory | None:
        return self._loaded_memory or (self._replay.memory if self._replay else None)

    def _planned(self, actor: Actor, q: np.ndarray, embedding: Any) -> np.ndarray:
        memory = self._memory
        if actor.planner is None or memory is None:
            return q
        return actor.planner.adjust(q, memory.keys(embedding), memory, self.settings.memory_weight)

    def _values_along(self, memory: Memory, starts: np.ndarray, steps: Steps) -> np.ndarray:
        readout, replay = self._network.readout, self._replay
        assert readout is not None
        with torch.no_grad():
            q = readout(upload(memory.embeddings(steps.slots), self.device))
        if self.settings.planning.values == "fresh" and replay is not None and memory is replay.memory:
            windows, lanes = replay.windows, replay.store.lanes
            # The oldest rows have lost the frames or the stored state that would be needed.
            whole = np.flatnonzero(
                starts >= windows.floor()[starts % lanes] + (windows.period - 1) * lanes * replay.store.wrapped
            )
            for part in np.array_split(whole, math.ceil(len(whole) / 16)) if len(whole) else ():
                q[:, part] = outputs_along(windows, starts[part], len(steps.valid), self._network, self.device)
        return self._in_reward_units(q)

    def _note_last_rows(self, which: np.ndarray, slots: np.ndarray) -> None:
        """Rows that are bootstrapped from, but were never acted on, need an embedding and a value all the same."""
        replay, actor = self._replay, self._actor
        if replay is None or actor is None or not (replay.memory or replay.notes_values) or not which.any():
            return
        lanes = np.flatnonzero(which)
        output, embedding, _ = actor.look(replay.store.read(slots[lanes]), lanes)
        replay.note_values(slots[lanes], self._in_reward_units(output))
        if replay.memory is not None:
            replay.memory.write(slots[lanes], embedding)

    def _note_open_rows(self) -> None:
        """Training overwrites these notes with the same values when it next acts, so it cannot tell."""
        if self._replay is not None and self._actor is not None and self._actor.action is None:
            self._note_last_rows(self._replay.store.open, self._replay.store.newest_slots)

    # Learning.

    def _allocate(self, lanes: int) -> None:
        self._replay = self._loaded_memory = None  # so that the old and the new are never in memory together
        rng = stream(self.settings.seed, "sampler", self._group.rank)
        self._replay = QReplay(
            self.settings, self._layout, lanes, self._n_actions, self._network.state_size, self._keys, rng, self.device
        )

    def _record(self, actor: Actor, outcome: Outcome, steps: int) -> None:
        replay, action = self._replay, actor.action
        assert replay is not None and action is not None
        self._learn(steps)
        self._learned_ahead, self._loaded_memory = False, None
        replay.store.add(action, outcome.reward, outcome.terminal, outcome.ended, outcome.obs, outcome.idle)
        replay.note_mask(outcome.mask)
        actor.advance(outcome.reward)
        self._note_last_rows(outcome.ended & ~outcome.terminated, replay.store.newest_slots)

    def _end_episodes(self) -> None:
        if self._replay is not None and self._actor is not None:
            self._actor.action, self._learned_ahead = None, False
            self._note_open_rows()
            self._replay.store.open[:] = False

    def _learn(self, steps: int) -> None:
        """The updates and target syncs that fall in the next `steps` steps, from what replay held before them."""
        replay, settings = self._replay, self.settings
        if self._learned_ahead or replay is None:
            return
        self._learned_ahead = True
        updates, syncs = due(settings, self.t, steps, self._group.size)
        if updates:
            replay.sampler.refresh()
            self._learning = self._learning or self._start_learning(replay)
        in_order(updates, syncs, functools.partial(self._update, replay), self.sync_target_network)

    def _start_learning(self, replay: QReplay) -> bool:
        store = replay.store
        if store.steps * self._group.size < self.settings.replay_start_size:
            return False
        if not self._group.all(not replay.sampler.is_empty()):
            return False
        calibrate([self._network, self._target], np.flatnonzero(store.acted), store.read, self._group, self.device)
        return True

    def _update(self, replay: QReplay, times: range) -> None:
        """The updates at these steps. Uniform transitions are drawn several minibatches at a time."""
        settings = self.settings
        at_once = 1 if settings.prioritized or settings.recurrent else max(ROWS_AT_ONCE // settings.minibatch_size, 1)
        for first in range(0, len(times) if self._learning else 0, at_once):
            some = times[first : first + at_once]
            batches = self._learner.batches(replay.windows, *replay.sample(len(some)), replay.masked)
            for t, batch in zip(some, batches):
                self._lessons.append(lesson := self._learner.backward(replay.windows, batch))
                if self.device.type == "cpu":  # a GPU's results are fetched when acting has to wait for it anyway
                    self._absorb_lessons()
                self._stepper.step(t, lesson.gradient_norm)

    def _absorb_lessons(self) -> None:
        while self._lessons and self._replay is not None:
            lesson = self._lessons.pop(0)
            loss, batch = float(lesson.loss.result()), lesson.batch
            if not math.isfinite(loss):
                at_fault = ~(np.abs(lesson.error.result()) < 1e19).all(0)  # beyond this, a square overflows
                raise self._non_finite_loss(loss, batch.starts[at_fault] % self._replay.store.lanes)
            q = self._in_reward_units(lesson.q.result()[batch.targets.valid])
            self._losses.append(loss)
            self._q_means.append(float(q.sum()) / len(q))
            self._replay.absorb(lesson)

    # Saving.

    def _saved_parts(self) -> dict[str, Any]:
        return {"model": self.model, "target_model": self.target_model}

    def _saved_memory(self) -> dict[str, Any] | None:
        self._absorb_lessons()
        self._note_open_rows()
        memory = self._memory
        return memory.to_saved(self.settings.planning.saved_rows) if memory and memory.store.steps else None

    def _loaded(self, found: set[str], memory: dict[str, Any] | None) -> None:
        if "target_model" not in found:
            move_towards(self._target, self._network)
        self._loaded_memory = Memory.from_saved(memory, self._keys) if memory and self._keys else None


class DoubleDQN(DQN):
    """DQN with `double=True` (van Hasselt et al. 2016)."""

    name = "double-dqn"
    defaults: ClassVar[dict[str, Any]] = {"double": True}


class RecurrentDQN(DQN):
    """Double DQN with `recurrent=True`, trained as R2D2 is (Kapturowski et al. 2019)."""

    name = "recurrent-dqn"
    defaults: ClassVar[dict[str, Any]] = {"double": True, "recurrent": True}


class EVA(DQN):
    """DQN with `memory_weight=0.4`: it acts on values adjusted by planning in replay (Hansen et al. 2018)."""

    name = "eva"
    defaults: ClassVar[dict[str, Any]] = {"memory_weight": 0.4}


def _mean(values: deque[float]) -> float:
    return sum(values) / len(values) if values else math.nan
