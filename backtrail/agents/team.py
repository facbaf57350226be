"""What QMIX and MADDPG share: PFRL's protocol with dicts by agent name, and how they are built."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.agents import building
from backtrail.agents.arguments import Model, as_explorer
from backtrail.agents.building import Blueprint
from backtrail.agents.off_policy import OffPolicyAgent
from backtrail.base.errors import UsageError
from backtrail.base.seeding import derive_seed
from backtrail.base.spaces import TeamSpaces, modernise, readable
from backtrail.compat.pettingzoo import ACTING, GONE, TRUNCATED
from backtrail.envs.teams import TeamObservation
from backtrail.explorers import Explorer
from backtrail.learners.base import Learner
from backtrail.learners.gradient_step import OwnScheduler
from backtrail.learners.optimizers import OwnOptimizer
from backtrail.loops.off_policy import OffPolicyLoop
from backtrail.loops.parts import Parts
from backtrail.loops.team_actor import TeamActor
from backtrail.loops.team_layout import TeamLayout
from backtrail.nn.cores import Kind
from backtrail.nn.device import use_bf16
from backtrail.nn.network import Network
from backtrail.nn.seeding import SeededWeights
from backtrail.nn.units import Standardiser, Units
from backtrail.replay.replay import Outcome, Replay, Seen
from backtrail.replay.team_store import TeamStore


class TeamAgent(OffPolicyAgent):
    observation_space: TeamSpaces
    action_space: TeamSpaces

    def __init__(
        self,
        observation_space: Mapping[str, spaces.Space],
        action_space: Mapping[str, spaces.Space],
        *,
        preset: str = "quick",
        model: Model | None = None,
        explorer: object = None,
        optimizer: OwnOptimizer = None,
        lr_scheduler: OwnScheduler = None,
        **settings: object,
    ) -> None:
        parts = dict(model=model, explorer=explorer, optimizer=optimizer, lr_scheduler=lr_scheduler)
        super().__init__(observation_space, action_space, preset, parts | settings)

    def act(self, obs: object, action_mask: object = None, state: object = None) -> Any:
        """The actions of the agents that are still there, for a PettingZoo environment's `step`.

        `obs` and `action_mask` are dicts by agent name, and `state` is the environment's.
        """
        return self.batch_act([obs], *_listed(action_mask, state))[0]

    def observe(  # type: ignore[override]
        self, obs: object, reward: object, done: object, reset: object, action_mask: object = None, state: object = None
    ) -> None:
        """Takes the `obs`, `reward`, `done` and `reset` dicts of a PettingZoo `step`, and `action_mask` and `state`."""
        masks, states = _listed(action_mask, state)
        self.batch_observe([obs], [reward], [done], [reset], masks, state=states)

    def batch_act(self, batch_obs: object, action_mask: object = None, state: object = None) -> Any:
        """A `batch_obs` that is a list of dicts by agent name gives such a list back, and a dict of batches a dict.

        What `bt.make_env` returns carries its masks and states. Otherwise pass `action_mask` and `state`, as lists.
        """
        seen = self._team_seen(batch_obs, self._expected_status(), action_mask, state, self.t)
        actions = self._act(self._ready_actor(len(seen.obs[0])), seen)
        if isinstance(batch_obs, Mapping):
            return actions
        _, status = seen.obs
        rows = self.loop.codec.batcher.split(actions, len(status))
        return [{name: row[name] for name, its in zip(row, all_) if its == ACTING} for row, all_ in zip(rows, status)]

    def batch_observe(
        self,
        batch_obs: object,
        batch_reward: object,
        batch_done: object,
        batch_reset: object,
        action_mask: object = None,
        life_lost: object = None,
        *,
        idle: object = None,
        info: Mapping[str, Any] | None = None,
        state: object = None,
    ) -> None:
        """`batch_reward` is by agent. `batch_done` and `batch_reset` are by agent, or the whole team's.

        `batch_obs`, `action_mask` and `state` are as in `batch_act`, and `info` goes to your parts. A team has no
        `life_lost` and is never `idle`.
        """
        actor, team = self._waiting_actor(), self.loop.codec
        raw_reward = team.by_agent("batch_reward", batch_reward, np.float64, actor.lanes)
        reward = self._checked_reward(raw_reward)
        done, reset = (team.by_agent("batch_done", flags, bool, actor.lanes) for flags in (batch_done, batch_reset))
        if isinstance(batch_obs, TeamObservation):
            status = batch_obs.status
        else:
            status = np.where(done | (actor.status != ACTING), GONE, np.where(reset, TRUNCATED, ACTING)).astype(np.int8)
            actor.status = status
        ended, terminated = (status != ACTING).all(1) | reset.all(1), (status == GONE).all(1)
        if self.training:
            seen = self._team_seen(batch_obs, status, action_mask, state, self.t + actor.lanes)
            self.loop.observe(actor, Outcome(seen, raw_reward, reward, terminated, ended, terminated, None, info))
        else:
            actor.advance(reward)
        actor.reset(ended)

    @staticmethod
    def readable_spaces(agent: str, observations: Any, actions: Any) -> tuple[Any, Any]:
        if not (
            isinstance(observations, Mapping) and isinstance(actions, Mapping) and set(observations) == set(actions)
        ):
            raise UsageError(
                f"{agent} trains a team, and needs both spaces as dicts with the same agent names. These "
                "are a single-agent environment's: use DQN or REINFORCE, or a PettingZoo parallel environment."
            )
        both = ({name: modernise(side[name]) for name in observations} for side in (observations, actions))
        return readable(TeamSpaces(next(both), getattr(observations, "state", None))), TeamSpaces(next(both))

    def _expected_status(self) -> np.ndarray | None:
        return getattr(self.actor_in_use, "status", None)

    def _team_seen(self, batch_obs: object, status: np.ndarray | None, masks: object, states: object, t: int) -> Seen:
        team = self.loop.codec
        if isinstance(batch_obs, TeamObservation) and masks is not None:
            batch_obs = team.batcher.restricted(batch_obs, team.rows(masks))
        seen = team.encode(team.batched(batch_obs, status, masks, states), t)
        if self.training and seen.state is None:
            raise UsageError("This team learns from the global state. Pass state=env.state(), or set use_state=False.")
        return seen


def build_team(
    plan: Blueprint,
    make_network: Callable[[Any, TeamLayout, Kind], Network],
    make_learner: Callable[..., Learner],
    usual_explorer: Callable[[TeamLayout], Explorer],
) -> OffPolicyLoop:
    """`make_learner` gets every learner's first three arguments, the settings, a stream and the team's layout."""
    settings = plan.settings
    if plan.choices["model"] != "small" or settings.read_as == "image":
        raise UsageError(
            "A team has only its built-in networks, which read vectors. Leave model and read_as out, and set "
            "hidden_size."
        )
    team, parts = (
        TeamLayout(plan.observation_space, plan.action_space, settings.use_state, plan.is_wide),
        Parts(plan.parts(), settings.seed),
    )
    with SeededWeights(derive_seed(settings.seed, "weights")):
        network = make_network(settings, team, plan.core)
    inputs = dict(features=Standardiser((len(team.names), team.n_features)), state=Standardiser((team.n_state,)))
    network.units = Units(inputs if settings.normalize_observations else {}, settings.normalize_returns)
    network.bf16 = use_bf16(settings.precision, plan.device, worthwhile=False)
    building.place(network, plan)
    context, usual = building.context_of(plan, network, parts), usual_explorer(team)
    return OffPolicyLoop(
        settings=settings,
        clock=plan.clock,
        codec=team,
        parts=parts,
        learner=make_learner(*building.learner_basics(plan, context, parts), settings, parts.streams["sampler"], team),
        make_actor=functools.partial(TeamActor, network, plan.device, team=team),
        explorers=dict(
            training=as_explorer(plan.choices.get("explorer", usual), team.continuous), stochastic=usual, greedy=usual
        ),
        replay=Replay(
            *building.replay_basics(plan, network, parts, functools.partial(_store, settings.replay_capacity, team))
        ),
        sampler=building.sampler_of(parts, context),
    )


def _store(capacity: int, team: TeamLayout, lanes: int) -> TeamStore:
    return TeamStore(capacity, lanes, len(team.names), team.n_features, team.n_actions, team.n_state, team.dtype)


def _listed(*values: object) -> list[object]:
    return [None if value is None else [value] for value in values]
