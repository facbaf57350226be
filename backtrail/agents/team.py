"""What QMIX and MADDPG share: PFRL's protocol with dicts by agent name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.agents.building import Model, layered, settings_in
from backtrail.agents.off_policy import OffPolicyAgent
from backtrail.agents.team_actor import TeamActor
from backtrail.agents.team_layout import TeamLayout
from backtrail.base.errors import UsageError
from backtrail.base.seeding import derive_seed
from backtrail.base.spaces import TeamSpaces, modernise, readable
from backtrail.compat.pettingzoo import ACTING, GONE, TRUNCATED
from backtrail.envs.teams import TeamObservation
from backtrail.explorers import Explorer
from backtrail.learners.gradient_step import OwnScheduler
from backtrail.learners.optimizers import OwnOptimizer
from backtrail.nn.device import choose_device, use_bf16
from backtrail.nn.network import Network
from backtrail.nn.seeding import SeededWeights
from backtrail.replay.replay import Outcome, Seen
from backtrail.replay.team_store import TeamStore
from backtrail.settings.common import AgentSettings, Family
from backtrail.settings.teams import Layer, TeamSettings


class TeamAgent(OffPolicyAgent):
    part_kinds = ("sampler", "auxiliary", "periodic", "reward", "columns")
    settings: TeamSettings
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
        actions = self._for_env(self._act(seen))
        if isinstance(batch_obs, Mapping):
            return actions
        _, status = seen.obs
        rows = self._team.batcher.split(actions, len(status))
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
        actor, team = self._waiting_actor(), self._team
        assert isinstance(actor, TeamActor)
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
            self._observe(actor, Outcome(seen, raw_reward, reward, terminated, ended, terminated, None, info))
        else:
            actor.advance(reward)
        actor.reset(ended)

    def end_episodes(self) -> None:
        super().end_episodes()
        if self._actor is not None:
            self._actor.reset(np.ones(self._actor.lanes, bool))

    # What a kind of team supplies.

    def _resolve(self, given: dict[str, Any]) -> tuple[list[Layer], dict[str, Any]]:
        """The preset's layers, and the user's settings as those take them."""
        raise NotImplementedError

    def _make_network(self) -> Network:
        raise NotImplementedError

    def _usual_explorer(self) -> Explorer:
        """The stochastic policy's."""
        raise NotImplementedError

    def _explorers(self, explorer: Explorer) -> tuple[Explorer, Explorer]:
        """The explorers of choices and of Boxes, of which this is one."""
        return explorer, explorer

    # Shared by both.

    def _checked_spaces(self, observations: Any, actions: Any) -> tuple[Any, Any]:
        if not (
            isinstance(observations, Mapping) and isinstance(actions, Mapping) and set(observations) == set(actions)
        ):
            raise UsageError(
                f"{type(self).__name__} trains a team, and needs both spaces as dicts with the same agent names. These "
                "are a single-agent environment's: use DQN or REINFORCE, or a PettingZoo parallel environment."
            )
        both = ({name: modernise(side[name]) for name in observations} for side in (observations, actions))
        return readable(TeamSpaces(next(both), getattr(observations, "state", None))), TeamSpaces(next(both))

    def _family_for(self, settings: AgentSettings) -> Family:
        return "team"

    def _build(self, arguments: dict[str, Any]) -> None:
        if arguments.get("model", "small") != "small" or arguments.get("read_as") == "image":
            raise UsageError(
                f"{type(self).__name__} has only its built-in networks, which read vectors. Leave model and read_as "
                "out, and set hidden_size."
            )
        layers, given = self._resolve(settings_in(arguments))
        usual, chosen = layered(self.settings_type(), layers)
        self.settings = settings = usual.overridden(given)  # type: ignore[assignment]
        self.settings.check()
        self.device, self.model_given = choose_device(settings.device), "small"
        self._team = TeamLayout(self.observation_space, self.action_space, self.settings.use_state)
        with SeededWeights(derive_seed(settings.seed, "weights")):
            self.network = self._make_network()
        self.network.to(self.device).bf16 = use_bf16(settings.precision, self.device, worthwhile=False)
        self._explorer = self._as_explorer(
            arguments.get("explorer") or chosen.get("explorer") or self._usual_explorer()
        )
        self._assemble(self._read_parts(arguments, chosen), arguments, prioritized=False)

    def _make_store(self, lanes: int) -> TeamStore:
        team = self._team
        return TeamStore(
            self.settings.replay_capacity, lanes, len(team.names), team.n_features, team.n_actions, team.n_state
        )

    def _new_actor(self, lanes: int, rng: np.random.Generator, explorer: Explorer | None, policy: str) -> TeamActor:
        chosen = explorer or (self._explorer if policy == "training" else self._usual_explorer())
        return TeamActor(
            self.network, self.device, lanes, rng, chosen, policy, team=self._team, explorers=self._explorers
        )

    def _expected_status(self) -> np.ndarray | None:
        return getattr(self._actor_in_use, "status", None)

    def _team_seen(self, batch_obs: object, status: np.ndarray | None, masks: object, states: object, t: int) -> Seen:
        seen = self._team.encode(self._team.batched(batch_obs, status, masks, states), t)
        if self.training and seen.state is None:
            raise UsageError("This team learns from the global state. Pass state=env.state(), or set use_state=False.")
        return seen

    def _nested(self, obs: tuple[Any, ...]) -> Any:
        features, _ = obs
        return features

    def _for_env(self, action: np.ndarray) -> Any:
        return self._team.decode(action)


def _listed(*values: object) -> list[object]:
    return [None if value is None else [value] for value in values]
