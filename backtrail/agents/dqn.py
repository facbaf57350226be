"""DQN, which turns its settings into the parts of an off-policy agent."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces

from backtrail.agents.actor import Actor, Decision
from backtrail.agents.building import Model, build_network, layout_for, use_dense_path
from backtrail.agents.calibration import calibrate
from backtrail.agents.off_policy import OffPolicyAgent
from backtrail.agents.parts import OnePart, SomeParts
from backtrail.agents.q_actor import Notes, QActor
from backtrail.agents.q_settings import resolve
from backtrail.base.actions import DiscreteActions
from backtrail.base.errors import ProtocolError, UsageError
from backtrail.base.seeding import stream
from backtrail.explorers import ConstantEpsilonGreedy, Explorer, Greedy
from backtrail.learners.augmentation import NO_AUGMENTATION, Augmentation
from backtrail.learners.base import UpdateResult
from backtrail.learners.gradient_step import OwnScheduler
from backtrail.learners.head import Distribution, Head, Valuation
from backtrail.learners.optimizers import OwnOptimizer
from backtrail.learners.q import QLearner
from backtrail.nn.device import choose_device, to_host
from backtrail.nn.network import AnyArray
from backtrail.nn.noise import Noise
from backtrail.parts import ImplicitQuantile, NStep, Scalar, Step
from backtrail.planning.planner import Explanation, Planner, Trajectory
from backtrail.planning.taught import Taught
from backtrail.planning.trajectory_planner import TrajectoryPlanner
from backtrail.planning.value_errors import ValueErrors
from backtrail.replay.episodes import StoredEpisode
from backtrail.replay.episodic import EpisodicReplay
from backtrail.replay.replay import Outcome, Seen
from backtrail.replay.store import Spec, Store
from backtrail.settings.common import PRESETS, SCREEN_PRESETS
from backtrail.settings.q import QSettings, planning_method, usual_planning_method

STOCHASTIC_EPSILON = 0.01
ROWS_AT_ONCE = 256  # uniform transitions that are drawn in one call


class DQN(OffPolicyAgent):
    """Deep Q-learning for an `observation_space` and a discrete `action_space`. It takes every one of the `settings`.

    What is not given follows from `preset` and the spaces. `model` is "small", "pooled", "nature", "impala", your own
    `torch.nn.Module`, or `bt.nn.Torso(module)`. `explorer`, `optimizer` and `lr_scheduler` replace the built-in ones.
    `head`, `target`, `sampler` and `reward` each take a part, and `augment`, `auxiliary`, `periodic` and `columns`
    a list of them: instances, or text such as "Quantile(32)".
    """

    name = "dqn"
    settings_type = QSettings
    defaults: ClassVar[dict[str, Any]] = {}
    presets = (*PRESETS, *SCREEN_PRESETS)
    recipe: ClassVar[str | None] = None  # names further layers of the presets
    settings: QSettings
    replay: EpisodicReplay
    actions: DiscreteActions
    _evaluates_with_planner: bool

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        preset: str = "quick",
        model: Model | None = None,
        explorer: object = None,
        optimizer: OwnOptimizer = None,
        lr_scheduler: OwnScheduler = None,
        head: OnePart = None,
        target: OnePart = None,
        sampler: OnePart = None,
        augment: SomeParts = None,
        auxiliary: SomeParts = None,
        periodic: SomeParts = None,
        reward: OnePart = None,
        columns: SomeParts = None,
        **settings: object,
    ) -> None:
        parts: dict[str, object] = dict(model=model, explorer=explorer, optimizer=optimizer, lr_scheduler=lr_scheduler)
        parts |= dict(head=head, target=target, sampler=sampler, reward=reward)
        parts |= dict(augment=augment, auxiliary=auxiliary, periodic=periodic, columns=columns)
        super().__init__(observation_space, action_space, preset, parts | settings)

    def q_values(self, batch_obs: object, planned: bool = False) -> np.ndarray:
        """Action values [B, A] of `batch_obs`: means, in reward units, with no noise. Nothing advances.

        A recurrent agent uses its current states if it is acting in B environments, and otherwise starts afresh.
        With `planned`, EVA plans from these observations and mixes the result in.
        """
        fresh, output, embedding = self._look(batch_obs)
        q = to_host(self.valuation.q(output))
        return fresh.planned(self.layout.encode(batch_obs, self.t), q, embedding)[0] if planned else q

    def explain(self, env_index: int = 0) -> Explanation:
        """The last `batch_act`'s decision for the environment `env_index`, and the remembered steps behind it.

        Training goes on changing the planner's memory, so ask before the next `batch_observe`.
        """
        decision, actor = self.last_decision, self._decider
        if decision is None or not isinstance(actor, QActor):
            raise ProtocolError("There is no decision to explain yet. Call act or batch_act first.")
        if not isinstance(env_index, int | np.integer) or not 0 <= env_index < actor.lanes:
            raise UsageError(f"env_index must be a whole number from 0 to {actor.lanes - 1}, not {env_index!r}.")
        found = self._planner.trajectories(actor.plans, env_index) if self._planner and actor.plans else []
        network_values, values = decision.network_values[env_index], decision.values[env_index]
        planned = None if decision.planned_values is None else decision.planned_values[env_index]
        return Explanation(int(decision.action[env_index]), network_values, planned, values, [*map(self._shown, found)])

    @contextlib.contextmanager
    def without_planning(self) -> Iterator[None]:
        """An `eval_mode` that is entered inside this acts on the network's values alone.

        Afterwards `last_decision` is what it was before.
        """
        before = self._evaluates_with_planner, self._decision, self._decider
        self._evaluates_with_planner = False
        try:
            yield
        finally:
            self._evaluates_with_planner, self._decision, self._decider = before

    def return_distribution(self, batch_obs: object) -> Distribution:
        """Each action's returns at `batch_obs`: NumPy `atoms` in reward units and their `probs`, both [B, A, N].

        Recurrent states are as in `q_values`. A scalar head has one atom.
        """
        return self.valuation.distribution(self._look(batch_obs)[1])

    def _look(self, batch_obs: object) -> tuple[QActor, AnyArray, AnyArray]:
        obs = self.layout.encode(batch_obs, self.t)
        fresh, actor = self._new_actor(len(obs[0]), stream(0), None, "greedy"), self._actor_in_use
        actor = actor if isinstance(actor, QActor) and actor.lanes == fresh.lanes else fresh
        output, embedding, _ = actor.look(obs)
        fresh.last_action, fresh.last_reward = actor.last_action, actor.last_reward
        if self._planner and fresh.plans:
            self._planner.go_on(fresh.plans, actor.plans, actor.action is not None)
        return fresh, output, embedding

    def _shown(self, trajectory: Trajectory) -> Trajectory:
        """With the environment's own actions, and its observations if replay has them."""
        trajectory, ids = trajectory._replace(actions=self._for_env(trajectory.actions)), trajectory.ids
        if not (self._planner and self._planner.has_frames()):
            return trajectory
        store = self.replay.store
        if (ids < store.oldest_id(store.history)[ids % store.lanes]).any():
            return trajectory
        return trajectory._replace(observations=self._nested(store.read(ids % store.size)))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return (
            state | {"planner": self._planner.state_dict(), "errors": self._errors.state_dict()}
            if self._planner
            else state
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self._planner and "planner" in state:
            self._planner.load_state_dict(state["planner"])
            self._errors.load_state_dict(state["errors"])

    def end_episodes(self) -> None:
        super().end_episodes()
        self._errors.cut()

    def _build(self, arguments: dict[str, Any]) -> None:
        if not DiscreteActions.suits(self.action_space):
            kind = "is continuous. Use REINFORCE" if isinstance(self.action_space, spaces.Box) else "is not. Flatten it"
            raise UsageError(f"{type(self).__name__} needs a Discrete action space, and {self.action_space} {kind}.")
        self.actions = DiscreteActions(self.action_space)
        defaults = dict(self.defaults)
        if defaults.get("memory_weight") and planning_method(arguments, usual_planning_method(self.preset)) == "graph":
            defaults["memory_weight"] = 1.0  # it changes only the values that it has evidence for
        settings, self.model_given, explorer, parts = resolve(
            defaults | arguments, self.preset, self.recipe, self.family, self.observation_space
        )
        self.settings, self._explorer = settings, self._as_explorer(explorer)
        self.device = choose_device(settings.device)
        self.layout = layout_for(self.observation_space, self.model_given, settings.read_as)
        if parts["augment"] and not self.layout.has_images:
            raise UsageError(f"augment changes pixels, but the observation is {self.layout}. Leave it out.")
        (head,), n_actions = parts["head"], self.actions.n
        has_own_hidden = isinstance(head, ImplicitQuantile) and head.hidden_size > 0
        self.network = build_network(
            *(self.layout, self.model_given, settings, self.device),
            lambda size, noise: head.layer(size, n_actions, settings.dueling, noise),
            functools.partial(_read, head, n_actions),
            previous_actions=n_actions if settings.recurrence.previous_inputs else 0,
            skip=settings.recurrence.skip,
            noisy_sigma=settings.noisy_sigma if settings.noisy else None,
            bare_features=has_own_hidden and self.model_given == "nature" and not settings.recurrent,
        )
        if type(head) is Scalar:
            use_dense_path(self.network, self.layout, settings)
        else:
            self.network.has_modes |= type(head).__module__.partition(".")[0] != "backtrail"
        self.valuation = Valuation(head, settings)
        self._planner, self._errors = self._make_planner() if settings.memory_weight else None, ValueErrors()
        self._evaluates_with_planner = True
        self._notes = Notes(self.network, self.valuation, self._planner, settings.notes_acting_values)
        plain = not (settings.prioritized or settings.recurrent or parts["sampler"])
        self._batches_at_once = max(ROWS_AT_ONCE // settings.minibatch_size, 1) if plain else 1
        self._assemble(parts, arguments, settings.prioritized)
        self.replay.listeners += [self._planner] if self._planner else []

    def _make_planner(self) -> Planner:
        valuation, n_actions = self.valuation, self.actions.n
        if self.settings.planning.method == "trajectories":
            return TrajectoryPlanner(self.settings, self.network, valuation.q, n_actions, self._clock, self.device)
        from backtrail.planning.graph_planner import GraphPlanner  # numba takes a while to import

        return GraphPlanner(valuation, n_actions, self.network.state_size > 0, self._clock)

    def _make_learner(self) -> QLearner:
        (target,) = self._parts.of("target")
        is_plain = type(self.valuation.head) is Scalar and type(target) is NStep
        teacher = self._planner.teacher() if self._planner else None
        target = Taught(target, teacher, self.valuation) if teacher else target
        return QLearner(
            *(self.network, self._gradient_step, self._parts.auxiliary(), self.valuation, target),
            *(self._augmentation, self._learner_rng, is_plain, teacher),
        )

    def _augmentation(self, count: int) -> Augmentation:
        parts = self._parts.with_streams("augment")
        return Augmentation(parts, self.layout.leaves, count, self.device) if parts else NO_AUGMENTATION

    def _make_replay(self, *arguments: Any) -> EpisodicReplay:
        settings = self.settings
        own = self.layout, self.actions, settings.replay_capacity, settings.life_loss_terminal
        return EpisodicReplay(*arguments, *own, self._reward_of_episode, self._notes.of_episode)  # type: ignore[call-arg]

    def _make_store(self, lanes: int) -> Store:
        settings = self.settings
        columns: dict[str, Spec] = {
            "illegal": ((self.actions.n,), bool),
            **(self._planner.columns() if self._planner else {}),
        }
        if self._notes.keeps_values:
            columns |= {"q_taken": ((), np.float32), "q_best": ((), np.float32)}
        leaves = [(leaf.shape, leaf.dtype) for leaf in self.layout.leaves]
        device = self.device if settings.replay_on_device else None
        store = Store(settings.replay_capacity, lanes, leaves, columns, frame_stack=settings.frame_stack, device=device)
        store.clip_previous_reward = settings.clip_rewards
        return store

    def _new_actor(self, lanes: int, rng: np.random.Generator, explorer: Explorer | None, policy: str) -> QActor:
        usual = dict(greedy=Greedy(), stochastic=ConstantEpsilonGreedy(STOCHASTIC_EPSILON), training=self._explorer)
        planner = self._planner if policy == "training" or self._evaluates_with_planner else None
        if planner and planner.reads_open_rows and policy != "training":
            self._note_open_rows()
        own: dict[str, Any] = dict(valuation=self.valuation, planner=planner, clock=self._clock)
        return QActor(self.network, self.device, lanes, rng, explorer or usual[policy], policy, **own)

    def _train_act(self, actor: Actor, seen: Seen) -> Decision:
        decision = super()._train_act(actor, seen)
        self._notes.of_decision(self.replay, decision)
        if self._planner:
            changed = 0 if decision.values is decision.network_values else int(np.count_nonzero(decision.changed))
            self._statistics.add({"planning_changed_action": changed / actor.lanes})
            planned = decision.network_values if decision.planned_values is None else decision.planned_values
            self._errors.predict(decision.network_values, planned, decision.action)
        return decision

    def _record(self, actor: Actor, outcome: Outcome, steps: int) -> None:
        store = self.replay.store
        if not self._planner:
            return super()._record(actor, outcome, steps)
        slots = store.newest_slots
        super()._record(actor, outcome, steps)
        self._errors.observe(store.reward[slots], outcome.terminal, outcome.ended, outcome.idle)
        if outcome.terminated.any():
            terminated = outcome.terminated if outcome.idle is None else outcome.terminated & ~outcome.idle
            self._planner.on_terminated(store.newest_slots[terminated])

    def _acting_statistics(self) -> list[tuple[str, float]]:
        if not self._planner:
            return super()._acting_statistics()
        return [
            *super()._acting_statistics(),
            *self._planner.statistics(self._actor.plans if isinstance(self._actor, QActor) else None),
            *self._statistics.means(["planning_changed_action"]),
            *self._errors.means(self._clock.value(self.settings.gamma)),
        ]

    def _nested(self, obs: tuple[Any, ...]) -> Any:
        return self.layout.nest([to_host(x) for x in obs])

    def _reward_of_episode(self, episode: StoredEpisode) -> np.ndarray:
        obs, next_obs = (self._nested(tuple(x[rows] for x in episode.obs)) for rows in (slice(-1), slice(1, None)))
        ended = np.arange(len(episode.action)) == len(episode.action) - 1
        reward = self._checked_reward(episode.raw_reward)
        return self._parts.reward_of(Step(obs, episode.action, reward, next_obs, episode.terminated, ended))

    def _start_learning(self) -> None:
        store = self.replay.store
        networks = [self.network, self.learner.target_network]
        calibrate(networks, np.flatnonzero(store.has_action), store.read, self._group, self.device)

    def _on_update(self, result: UpdateResult) -> None:
        if self._planner:
            self._planner.on_update(result)

    def _note_last_rows(self, which: np.ndarray, slots: np.ndarray) -> None:
        assert self._actor is not None
        self._notes.of_last_rows(self.replay, self._actor, which, slots)

    def _extra_files(self) -> dict[str, Any]:
        files = super()._extra_files()
        if self._planner and self._planner.reads_open_rows:
            self._note_open_rows()
        memory = self._planner.saved_memory() if self._planner else None
        return files if memory is None else files | {"memory": memory}

    def _loaded(self, files: Mapping[str, Any]) -> None:
        super()._loaded(files)
        if not self._planner:
            return
        memory = files.get("memory")
        if memory and ("embedding" in memory) != isinstance(self._planner, TrajectoryPlanner):
            warnings.warn("The saved memory is another planning.method's, so planning starts afresh.", stacklevel=2)
            memory = None
        self._planner.load_memory(memory)


def _read(head: Head, n_actions: int, returned: object, noise: Noise) -> torch.Tensor:
    return head.read(returned, n_actions, noise)
