"""PFRL's own agents, in Backtrail's training loop and evaluation."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from backtrail.agents.arguments import as_explorer
from backtrail.agents.base import Agent
from backtrail.agents.dqn import STOCHASTIC_EPSILON
from backtrail.agents.team import TeamAgent
from backtrail.base.errors import UsageError
from backtrail.base.seeding import derive_seed, stream
from backtrail.base.spaces import TeamSpaces, signature
from backtrail.compat.pfrl import global_numpy_stream
from backtrail.envs.base import Envs
from backtrail.envs.make import spaces_in
from backtrail.envs.normalisers import Statistics
from backtrail.explorers import ConstantEpsilonGreedy
from backtrail.explorers.discrete import EpsilonGreedy


def require_agent(agent: Any) -> None:
    if isinstance(agent, type) or not all(hasattr(agent, name) for name in ("act", "observe", "eval_mode")):
        raise UsageError(f"{agent!r} is not an agent. Make one first: bt.agents.DQN(*bt.spaces_of(env)).")


def is_batched(agent: Any) -> bool:
    return hasattr(agent, "batch_act")


def fitted_to(agent: Any, envs: Envs) -> Any:
    """The agent as the loop calls it, once it is known to fit these environments."""
    if isinstance(agent, TeamAgent) != bool(envs.agent_names):
        kinds = "a single agent", f"a team of {len(envs.agent_names)}", "QMIX or MADDPG"
        kinds = kinds if envs.agent_names else ("a team", "a single-agent one", "DQN or REINFORCE")
        raise UsageError("{} is {}, but the environment is {}. Use {}.".format(type(agent).__name__, *kinds))
    if not isinstance(agent, Agent):
        return ForeignAgent(agent, envs)
    offered = list(spaces_in(envs))
    if isinstance(agent, TeamAgent) and agent.observation_space.state is None:  # it can do without
        offered[0] = TeamSpaces(offered[0])
    for name, theirs in zip(("observation_space", "action_space"), offered):
        ours = getattr(agent, name)
        if signature(ours) != signature(theirs):
            raise UsageError(
                f"The agent's {name} is {_brief(ours)}, but the environment's is {_brief(theirs)}. "
                "Make the agent from bt.spaces_of(env), with the same env_kwargs, wrappers, frame_stack and colour."
            )
    return agent


def _brief(space: Any) -> str:
    if isinstance(space, TeamSpaces):
        parts = [*space.items(), *([] if space.state is None else [("state", space.state)])]
        return ", ".join(f"{name}: {_brief(part)}" for name, part in parts)
    return f"a Box of shape {space.shape}" if isinstance(space, spaces.Box) else " ".join(str(space).split())


class ForeignAgent:
    """PFRL's agents know nothing of masks or lives, and keep the observations that they are handed."""

    def __init__(self, agent: Any, envs: Envs) -> None:
        if envs.may_idle:
            raise UsageError(
                "PFRL's agents would learn from this vector environment's reset steps. Give its id instead."
            )
        if envs.num_envs > 1 and not is_batched(agent):
            raise UsageError(f"{type(agent).__name__} has no batch_act, so it needs n_envs=1.")
        self.agent, self._space, self._actions = agent, envs.observation_space, envs.single_action_space
        self._noise: tuple[EpsilonGreedy, np.random.Generator] | None = None
        self._seen: tuple[Any, list[Any]] = (None, [])

    @property
    def env_statistics(self) -> Statistics:
        return getattr(self.agent, "env_statistics", {})

    @env_statistics.setter
    def env_statistics(self, statistics: Statistics) -> None:
        self.agent.env_statistics = statistics

    def _rows(self, batch: Any) -> list[Any]:
        if batch is not self._seen[0]:  # one step's next observation is the next step's: replay holds it once
            self._seen = batch, [_float32(row) for row in iterate(self._space, batch)]
        return self._seen[1]

    def batch_act(self, batch_obs: Any, action_mask: Any = None) -> np.ndarray:
        rows = self._rows(batch_obs)
        actions = np.array(self.agent.batch_act(rows) if is_batched(self.agent) else [self.agent.act(rows[0])])
        if self._noise is not None and isinstance(self._actions, spaces.Discrete):
            explorer, rng = self._noise
            return explorer.select_actions(0, np.eye(self._actions.n)[actions], rng)
        return actions

    def batch_observe(self, batch_obs: Any, reward: Any, done: Any, reset: Any, *unused: Any, **more: Any) -> None:
        rows = self._rows(batch_obs)
        if is_batched(self.agent):
            self.agent.batch_observe(rows, reward.tolist(), done.tolist(), reset.tolist())
        else:
            self.agent.observe(rows[0], float(reward[0]), bool(done[0]), bool(reset[0]))

    @contextlib.contextmanager
    def eval_mode(self, policy: str, explorer: Any, seed: int) -> Iterator[None]:
        """A policy-gradient agent samples or takes the mode. A Q-agent's greedy action gets ε-greedy noise."""
        samples = hasattr(self.agent, "act_deterministically")
        if explorer is not None or (policy == "stochastic" and not samples):
            explorer = as_explorer(explorer or ConstantEpsilonGreedy(STOCHASTIC_EPSILON))
            if not isinstance(explorer, EpsilonGreedy):
                raise UsageError("A PFRL agent gives actions, not values, so evaluate it with an ε-greedy explorer.")
            self._noise = copy.deepcopy(explorer), stream(seed, "policy")
        if samples:
            before, self.agent.act_deterministically = (
                self.agent.act_deterministically,
                policy == "greedy" or bool(explorer),
            )
        try:
            with self.agent.eval_mode(), global_numpy_stream(derive_seed(seed, "pfrl")):
                yield
        finally:
            self._noise = None
            if samples:
                self.agent.act_deterministically = before

    def learn_ahead(self) -> None:
        """It learns in batch_observe."""

    def end_episodes(self) -> None:
        """Its replay learns of an episode's end only through batch_observe."""

    def get_statistics(self) -> list[tuple[str, Any]]:
        return self.agent.get_statistics()

    def save(self, dirname: os.PathLike) -> None:
        self.agent.save(str(dirname))


def _float32(row: Any) -> Any:
    if isinstance(row, np.ndarray):
        return row.astype(np.float32 if row.dtype == np.float64 else row.dtype)
    return row
