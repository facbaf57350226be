"""What QMIX and MADDPG share: PFRL's protocol with dicts by agent name, replay, and the schedule of learning."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from backtrail.agents.actor import Actor
from backtrail.agents.base import Agent
from backtrail.agents.building import layered
from backtrail.agents.schedule import due, in_order
from backtrail.agents.team_layout import TeamInput, TeamLayout
from backtrail.base.errors import ProtocolError, UsageError
from backtrail.base.seeding import derive_seed, stream
from backtrail.base.spaces import TeamSpaces, modernise
from backtrail.compat.pettingzoo import ACTING, GONE, TRUNCATED
from backtrail.envs.teams import TeamObservation
from backtrail.explorers import Explorer
from backtrail.learners.stepper import Stepper
from backtrail.learners.target import frozen_copy, move_towards
from backtrail.nn.device import choose_device, seeded_torch, to_host
from backtrail.nn.network import Network
from backtrail.replay.samplers import UniformSampler
from backtrail.replay.team_store import TeamStore
from backtrail.replay.windows import Windows
from backtrail.settings.common import Family
from backtrail.settings.teams import TeamSettings


class TeamActor(Actor):
    """Its actions are flat vectors [lanes, N, K]. `status` remembers who has left, for a user's own loop."""

    state_fields = (*Actor.state_fields, "status")
    no_action = 0
    greedy = False

    def seat(self, layout: TeamLayout) -> "TeamActor":
        self.last_action = np.zeros((self.lanes, *layout.exists.shape), np.float32)
        self.last_reward = np.zeros((self.lanes, len(layout.names)), np.float32)
        self.status = np.full(self.last_reward.shape, ACTING, np.int8)
        return self

    def reset(self, ended: np.ndarray) -> None:
        super().reset(ended)
        self.status[ended] = ACTING


class TeamAgent(Agent):
    statistic_names: ClassVar[tuple[str, ...]]
    state_fields = (
        *("t", "_network", "_target", "_stepper", "_actor", "_store", "_windows", "_sampler"),
        *("_learning", "_syncs", "_recent"),
    )
    settings: TeamSettings
    observation_space: Any
    action_space: Any
    _actor: Any
    _eval_actor: Any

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
        if model not in (None, "small"):
            raise UsageError(
                f"{type(self).__name__} has only its built-in networks. Leave model out, and set hidden_size."
            )
        blank, layers, given = self._resolve(settings)
        chosen, parts = layered(blank, layers)
        self.settings = chosen.overridden(given)
        self.settings.check()
        self.device, self._model_given = choose_device(self.settings.device), "small"
        self._team = TeamLayout(self.observation_space, self.action_space, self.settings.use_state)
        with seeded_torch(derive_seed(self.settings.seed, "weights")):
            self._network = self._build().to(self.device)
        self._target = frozen_copy(self._network)
        self.explorer = explorer or parts.get("explorer") or self._usual_explorer()
        self._stepper = Stepper(self.model, [], self.settings.lr, self.settings.optimization, optimizer, lr_scheduler)
        self._store: Any = None
        self._windows: Any = None
        self._sampler: Any = None
        self._learning, self._syncs = False, 0
        self._recent: deque[list[float]] = deque(maxlen=100)

    def _checked_spaces(self, observations: Any, actions: Any) -> tuple[Any, Any, Family]:
        if not (
            isinstance(observations, Mapping) and isinstance(actions, Mapping) and set(observations) == set(actions)
        ):
            raise UsageError(
                f"{type(self).__name__} trains a team, and needs both spaces as dicts with the same agent names. These "
                "are a single-agent environment's: use DQN or REINFORCE, or a PettingZoo parallel environment."
            )
        both = ({name: modernise(side[name]) for name in observations} for side in (observations, actions))
        return TeamSpaces(next(both), getattr(observations, "state", None)), TeamSpaces(next(both)), "team"

    @property
    def explorer(self) -> Any:
        return getattr(self._explorer, "explorer", self._explorer)

    @explorer.setter
    def explorer(self, explorer: Any) -> None:
        self._explorer = self._as_explorer(explorer)
        if self._actor is not None:
            self._actor.explorer = self._explorer

    @property
    def target_model(self) -> torch.nn.Module:
        return self._target

    def act(self, obs: Any, action_mask: Any = None, state: Any = None) -> Any:
        """The actions of the agents that are still there, for a PettingZoo environment's `step`."""
        return self.batch_act([obs], *_listed(action_mask, state))[0]

    def observe(  # type: ignore[override]
        self, obs: Any, reward: Any, done: Any, reset: Any, action_mask: Any = None, state: Any = None
    ) -> None:
        """Takes the dicts that a PettingZoo environment's `step` returns."""
        masks, states = _listed(action_mask, state)
        self.batch_observe([obs], [reward], [done], [reset], masks, state=states)

    def batch_act(self, batch_obs: Any, action_mask: Any = None, state: Any = None) -> Any:
        """A list of dicts by agent name gives such a list back, and a dict of batches such a dict.

        What `bt.make_env` returns carries its masks and states. Otherwise pass them, as lists.
        """
        actor: Any = self._actor if self.training else self._eval_actor
        seen = self._team.encode(self._team.batched(batch_obs, actor and actor.status, action_mask, state), self.t)
        actor = self._current_actor(len(seen.legal))
        if self.training:
            self._require_state(seen)
            actor.reset(self._store.arrive(seen.obs))
            self._note(seen)
            if self._network.state_size:
                self._windows.record_state(to_host(actor.state))
        elif actor.action is not None:  # evaluation may leave out batch_observe
            actor.advance(np.zeros_like(actor.last_reward))
        acting = seen.obs[1] == ACTING
        legal = np.where(acting[..., None], seen.legal, self._team.exists)
        runs: Any = self._team.choices[:, None]  # [G, 1, N, K]
        for _, lane, agent in np.argwhere(runs.any(-1) & ~(runs & legal).any(-1)):
            raise UsageError(
                f"The action mask of agent {self._team.names[agent]!r} in environment {lane} is all false, so no "
                "action is legal. Terminate the agent there, or allow an action that does nothing."
            )
        actor.action = self._pick(actor, to_host(actor.consider(seen.obs)[0]), legal) * acting[..., None]
        actions = self._team.decode(actor.action)
        if isinstance(batch_obs, Mapping):
            return actions
        rows = self._team.batcher.split(actions, actor.lanes)
        return [{name: row[name] for name, flag in zip(row, flags) if flag} for row, flags in zip(rows, acting)]

    def batch_observe(
        self,
        batch_obs: Any,
        batch_reward: Any,
        batch_done: Any,
        batch_reset: Any,
        action_mask: Any = None,
        life_lost: Any = None,
        *,
        idle: Any = None,
        state: Any = None,
    ) -> None:
        """Rewards are by agent. Termination and truncation are by agent, or the whole team's."""
        actor, team = self._actor if self.training else self._eval_actor, self._team
        if actor is None or actor.action is None:
            raise ProtocolError("batch_observe was called without a batch_act before it. Call them in turn.")
        reward = self._checked_reward(team.by_agent("batch_reward", batch_reward, np.float64, actor.lanes))
        done, reset = (team.by_agent("batch_done", flags, bool, actor.lanes) for flags in (batch_done, batch_reset))
        if isinstance(batch_obs, TeamObservation):
            status = batch_obs.status
        else:
            status = np.where(done | (actor.status != ACTING), GONE, np.where(reset, TRUNCATED, ACTING)).astype(np.int8)
            actor.status = status
        ended = (status != ACTING).all(1) | reset.all(1)
        if self.training:
            seen = team.encode(team.batched(batch_obs, status, action_mask, state), self.t + actor.lanes)
            self._require_state(seen)
            self._learn(steps := actor.lanes * self._group.size)
            self._store.add(actor.action, reward, (status == GONE).all(1), ended, seen.obs)
            self._note(seen)
            self.t += steps
        actor.advance(reward)
        actor.reset(ended)

    def sync_target_network(self) -> None:
        move_towards(self._target, self._network, self.settings.soft_update_tau)
        self._syncs += 1

    def get_statistics(self) -> list[tuple[str, Any]]:
        means = np.mean(self._recent, 0).tolist() if self._recent else [math.nan] * len(self.statistic_names)
        return [
            *zip(self.statistic_names, means),
            ("cumulative_steps", self.t),
            ("n_updates", self._stepper.count),
            ("rlen", len(self._store) if self._store is not None else 0),
            ("n_target_updates", self._syncs),
        ]

    # What a kind of team supplies.

    def _resolve(self, given: dict[str, Any]) -> tuple[Any, list[dict[str, Any]], dict[str, Any]]:
        """Its blank settings, the preset's layers, and the user's settings as those take them."""
        raise NotImplementedError

    def _build(self) -> Network:
        raise NotImplementedError

    def _usual_explorer(self) -> Explorer:
        """The stochastic policy's."""
        raise NotImplementedError

    def _pick(self, actor: TeamActor, output: np.ndarray, legal: np.ndarray) -> np.ndarray:
        """Flat actions [lanes, N, K] from the network's output."""
        raise NotImplementedError

    def _backward(self, starts: np.ndarray) -> dict[str, Tensor]:
        """Leave the gradients for these windows, and return the statistics, all but `grad_norm`."""
        raise NotImplementedError

    # Shared by both.

    def _choices(
        self, explorer: Explorer, rng: np.random.Generator, values: np.ndarray, legal: np.ndarray
    ) -> np.ndarray:
        """One-hot runs for every choice of every agent, and zeros elsewhere."""
        action, lanes = np.zeros(values.shape, np.float32), np.arange(len(values))
        for agent, layout in enumerate(self._team.actions):
            for run in layout.choices:
                picked = explorer.select_actions(self.t, values[:, agent, run], rng, legal[:, agent, run])
                action[lanes, agent, run.start + picked] = 1
        return action

    def _new_actor(self, lanes: int, rng: np.random.Generator, explorer: Explorer | None, policy: str) -> Actor:
        chosen = explorer or (self._explorer if policy == "training" else self._usual_explorer())
        actor = TeamActor(self._network, self.device, lanes, rng, chosen).seat(self._team)
        actor.greedy = policy == "greedy" and explorer is None
        return actor

    def _require_state(self, seen: TeamInput) -> None:
        if seen.state is None:
            raise UsageError("This team learns from the global state. Pass state=env.state(), or set use_state=False.")

    def _note(self, seen: TeamInput) -> None:
        columns, slots = self._store.columns, self._store.newest_slots
        columns["legal"][slots], columns["state"][slots] = seen.legal, seen.state

    def _allocate(self, lanes: int) -> None:
        settings, team, state_size = self.settings, self._team, self._network.state_size
        self._store = self._windows = self._sampler = None  # so that the old and the new are never in memory together
        store = TeamStore(
            settings.replay_capacity, lanes, len(team.names), team.n_features, team.n_actions, team.n_state
        )
        shape = (settings.sequence_length, settings.sequence_length, settings.burn_in, state_size) if state_size else ()
        self._store, self._windows = store, Windows(store, settings.n_step, *shape)
        self._windows.require_room(settings.replay_capacity)
        self._sampler = UniformSampler(self._windows, stream(settings.seed, "sampler", self._group.rank))

    def _end_episodes(self) -> None:
        if self._actor is not None:
            self._actor.action, self._store.open[:] = None, False
            self._actor.reset(np.ones(self._actor.lanes, bool))

    def _learn(self, steps: int) -> None:
        updates, syncs = due(self.settings, self.t, steps, self._group.size)
        if updates:
            self._sampler.refresh()
            if not self._learning and self._store.steps * self._group.size >= self.settings.replay_start_size:
                self._learning = self._group.all(not self._sampler.is_empty())
        in_order(updates, syncs, self._update, self.sync_target_network)

    def _update(self, times: range) -> None:
        for t in times if self._learning else ():
            starts = self._sampler.sample(self.settings.minibatch_size).starts
            self._network.set_training(True)
            found = self._backward(starts)
            found["grad_norm"] = torch.nn.utils.get_total_norm(
                [p.grad for p in self.model.parameters() if p.grad is not None]
            )
            values = torch.stack([found[name].detach() for name in self.statistic_names]).tolist()
            if not math.isfinite(sum(values)):
                raise self._non_finite_loss(sum(values), starts % self._store.lanes)
            self._recent.append(values)
            self._stepper.step(t, values[self.statistic_names.index("grad_norm")])

    def _saved_parts(self) -> dict[str, Any]:
        return {"model": self.model, "target_model": self.target_model}

    def _loaded(self, found: set[str], memory: dict[str, Any] | None) -> None:
        if "target_model" not in found:
            move_towards(self._target, self._network)


def _listed(*values: Any) -> list[Any]:
    return [None if value is None else [value] for value in values]
