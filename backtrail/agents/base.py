"""PFRL's agent protocol, and the checks on what comes through it."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from backtrail.agents import saving
from backtrail.agents.actor import Actor
from backtrail.agents.building import as_explorer, family_of, require_choice, require_preset
from backtrail.base.errors import NonFiniteError, ProtocolError, UsageError
from backtrail.base.group import Group
from backtrail.base.observations import Arrays, ObservationLayout
from backtrail.base.seeding import stream
from backtrail.base.spaces import modernise
from backtrail.base.state import Stateful
from backtrail.explorers import Explorer
from backtrail.learners.stepper import Stepper
from backtrail.nn.network import Network
from backtrail.settings.common import AgentSettings, Family


class Outcome(NamedTuple):
    """One step of all environments, checked. All but `obs` and `mask` are [lanes]."""

    obs: Arrays
    mask: np.ndarray | None
    reward: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    terminal: np.ndarray  # terminated, or a life lost where that counts
    idle: np.ndarray | None


class Agent(Stateful):
    """Settings can be read as attributes: `agent.gamma` is `agent.settings.gamma`."""

    name: ClassVar[str]
    settings: AgentSettings
    device: torch.device
    _layout: ObservationLayout
    _network: Network
    _stepper: Stepper

    def __init__(self, observation_space: Any, action_space: Any, preset: str, arguments: dict[str, Any]) -> None:
        vars(self).clear()  # resuming may make an agent again, with the settings that its run was started with
        require_preset(preset)
        self.observation_space, self.action_space, self._family = self._checked_spaces(observation_space, action_space)
        self.preset, self.training, self.t = preset, True, 0
        self._arguments = {name: value for name, value in arguments.items() if value is not None}
        self._model_given: Any = None
        self._group = Group()
        self._actor: Actor | None = None
        self._eval_actor: Actor | None = None
        self._eval_plan: tuple[Explorer | None, str, np.random.Generator] | None = None
        self._evaluations = 0

    def __getattr__(self, name: str) -> Any:
        if name in getattr(vars(self).get("settings"), "__dataclass_fields__", ()):
            return getattr(self.settings, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "device" and name in getattr(vars(self).get("settings"), "__dataclass_fields__", ()):
            raise UsageError(f"{name} is fixed once an agent is made. Pass {name}= to the agent or to bt.load.")
        object.__setattr__(self, name, value)

    @property
    def model(self) -> torch.nn.Module:
        return self._network.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._stepper.optimizer

    def act(self, obs: Any, action_mask: Any = None) -> Any:
        action = self.batch_act([obs], None if action_mask is None else [action_mask])[0]
        return int(action) if action.ndim == 0 and action.dtype.kind == "i" else action

    def observe(
        self, obs: Any, reward: float, done: bool, reset: bool, action_mask: Any = None, life_lost: bool = False
    ) -> None:
        self.batch_observe(
            [obs], [reward], [done], [reset], None if action_mask is None else [action_mask], [life_lost]
        )

    def batch_act(self, batch_obs: Any, action_mask: Any = None) -> np.ndarray:
        """An action for each environment. `action_mask` [B, A] is true for the legal ones."""
        obs = self._layout.encode(batch_obs, self.t)
        mask = self._checked_mask(action_mask, batch_obs, len(obs[0]))
        actor = self._current_actor(len(obs[0]))
        if actor.action is not None and not self.training:  # evaluation may leave out batch_observe
            actor.advance(np.zeros(actor.lanes))
        actor.action = self._choose(actor, obs, mask)
        return self._for_env(actor.action)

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
    ) -> None:
        """What the last actions led to. Where an episode ended, `batch_obs` is its true last observation.

        `batch_done` is termination and `batch_reset` truncation. `action_mask` belongs to `batch_obs`.
        `idle` marks environments that spent this step on resetting: nothing is learned from them.
        """
        actor = self._actor if self.training else self._eval_actor
        if actor is None or actor.action is None:
            raise ProtocolError("batch_observe was called without a batch_act before it. Call them in turn.")
        reward = self._checked_reward(_flat("batch_reward", batch_reward, np.float64, actor.lanes))
        terminated = _flat("batch_done", batch_done, bool, actor.lanes)
        ended = terminated | _flat("batch_reset", batch_reset, bool, actor.lanes)
        idle = None if idle is None else _flat("idle", idle, bool, actor.lanes)
        if self.training:
            obs = self._layout.encode(batch_obs, self.t + actor.lanes)
            _flat("batch_obs", np.empty(len(obs[0])), float, actor.lanes)
            terminal = terminated
            if life_lost is not None and self.settings.life_loss_terminal:
                terminal = terminated | _flat("life_lost", life_lost, bool, actor.lanes)
            mask = self._checked_mask(action_mask, batch_obs, actor.lanes)
            steps = (actor.lanes - (0 if idle is None else int(idle.sum()))) * self._group.size
            self._record(actor, Outcome(obs, mask, reward, terminated, ended, terminal, idle), steps)
            self.t += steps
        else:
            actor.advance(reward)
        actor.reset(ended if idle is None else ended | idle)

    @contextlib.contextmanager
    def eval_mode(self, policy: str = "greedy", explorer: Any = None, seed: int | None = None) -> Iterator[None]:
        """Act without learning, through a fresh actor. Giving an `explorer` makes the policy stochastic."""
        require_choice("policy", policy, ("greedy", "stochastic"))
        if explorer is not None:
            explorer = copy.deepcopy(self._as_explorer(explorer))
        self._evaluations += 1
        rng = stream(self.settings.seed, "evaluation", self._evaluations) if seed is None else stream(seed, "policy")
        before = self.training, self._eval_actor, self._eval_plan
        self.training, self._eval_actor, self._eval_plan = False, None, (explorer, policy, rng)
        try:
            yield
        finally:
            self.training, self._eval_actor, self._eval_plan = before

    def get_statistics(self) -> list[tuple[str, Any]]:
        raise NotImplementedError

    def save(self, dirname: str | os.PathLike) -> None:
        """Write the weights, the optimiser and the settings. Replay is left to a run's checkpoints."""
        saving.save(self, dirname)

    def load(self, dirname: str | os.PathLike) -> None:
        """Take the weights from a folder that `save`, or a PFRL agent's, wrote. The settings stay this agent's."""
        saving.load_into(self, dirname)

    def learn_ahead(self) -> None:
        """Optional, between `batch_act` and `batch_observe`: do now the learning that `batch_observe` would do.

        The result is the same. It lets learning overlap with an environment that steps in the background.
        """

    def state_dict(self) -> dict[str, Any]:
        """Everything that training needs to go on as if it had never stopped. It shares the agent's memory."""
        return {"lanes": self._actor and self._actor.lanes, **super().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._actor = None
        if state["lanes"]:
            self._prepare(state["lanes"])
        super().load_state_dict(state)

    # What a kind of agent supplies.

    def _checked_spaces(self, observations: Any, actions: Any) -> tuple[Any, Any, Family]:
        if isinstance(observations, dict):
            raise UsageError(
                f"{type(self).__name__} is a single agent, but these are the spaces of a team of {len(observations)}. "
                "Use QMIX or MADDPG."
            )
        return modernise(observations), modernise(actions), family_of(modernise(observations))

    def _as_explorer(self, explorer: Any) -> Explorer:
        return as_explorer(explorer, isinstance(self.action_space, spaces.Box))

    def _choose(self, actor: Actor, obs: Arrays, mask: np.ndarray | None) -> np.ndarray:
        raise NotImplementedError

    def _record(self, actor: Actor, outcome: Outcome, steps: int) -> None:
        """Learn from a step of training, and advance the actor."""
        raise NotImplementedError

    def _new_actor(self, lanes: int, rng: np.random.Generator, explorer: Explorer | None, policy: str) -> Actor:
        """`policy` is greedy, stochastic or training."""
        raise NotImplementedError

    def _allocate(self, lanes: int) -> None:
        """Make room for the training data of this many environments."""
        raise NotImplementedError

    def _end_episodes(self) -> None:
        """The training environments are about to be reset: count the episodes under way as truncated."""
        raise NotImplementedError

    def _saved_parts(self) -> dict[str, Any]:
        """File names, without .pt, and the modules that they hold."""
        return {"model": self.model}

    def _saved_memory(self) -> dict[str, Any] | None:
        return None

    def _loaded(self, found: set[str], memory: dict[str, Any] | None) -> None:
        """The parts named in `found` have just been loaded."""

    def _for_env(self, action: np.ndarray) -> np.ndarray:
        return action + self.action_space.start

    # Shared by all.

    def _prepare(self, lanes: int) -> Actor:
        if self._actor is None:
            self._allocate(lanes)
            self._actor = self._new_actor(
                lanes, stream(self.settings.seed, "actor", self._group.rank), None, "training"
            )
        if self._actor.lanes != lanes:
            raise ProtocolError(
                f"This agent has trained on a batch size of {self._actor.lanes} environments, and now got {lanes}. "
                "It keeps each one's history, so keep the batch size, act inside eval_mode(), or save and bt.load it."
            )
        return self._actor

    def _current_actor(self, lanes: int) -> Actor:
        if self.training:
            return self._prepare(lanes)
        actor = self._eval_actor
        if actor is not None and actor.lanes != lanes and self._network.state_size and actor.state.any():
            raise ProtocolError(
                f"The batch size changed from {actor.lanes} to {lanes} in the middle of recurrent episodes. "
                "Enter eval_mode() again for a new batch size."
            )
        if actor is None or actor.lanes != lanes:
            explorer, policy, rng = self._eval_plan or (None, "greedy", stream(self.settings.seed, "evaluation"))
            actor = self._eval_actor = self._new_actor(lanes, rng, explorer, policy)
        return actor

    def _join(self, group: Group) -> None:
        self._group = self._stepper.group = group

    def _checked_mask(self, mask: Any, batch_obs: Any, lanes: int) -> np.ndarray | None:
        mask = self._layout.mask_in(batch_obs) if mask is None else mask
        if mask is None:
            return None
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(f"An action mask needs Discrete actions, not {self.action_space}. Leave it out.")
        mask, expected = np.array(mask, bool), (lanes, int(self.action_space.n))
        if mask.shape != expected:
            raise UsageError(f"action_mask has shape {mask.shape}, where {expected} is needed: a flag for each action.")
        return mask

    def _checked_reward(self, reward: np.ndarray) -> np.ndarray:
        finite = np.abs(reward) <= np.finfo(np.float32).max
        if not finite.all():
            env = int(np.argwhere(~finite)[0, 0])
            raise NonFiniteError(
                f"Environment {env} gave a non-finite reward ({reward[env]}) at step {self.t + len(reward)}. "
                "Fix the environment's reward."
            )
        return np.sign(reward) if self.settings.clip_rewards else reward

    def _non_finite_loss(self, loss: float, envs: np.ndarray) -> NonFiniteError:
        self._stepper.clear()
        which = ", ".join(map(str, np.unique(envs)[:8])) or "none in particular"
        return NonFiniteError(
            f"The loss is non-finite ({loss}) at step {self.t}, on data from environment {which}. "
            "Lower lr, scale the rewards and observations down, or check your model."
        )


def _flat(name: str, values: Any, dtype: Any, lanes: int) -> np.ndarray:
    array = np.asarray(values, dtype)
    if array.size != lanes:
        raise ProtocolError(
            f"{name} has {array.size} entries, but the batch size of the batch_act before it was {lanes}. "
            "Give one for each environment."
        )
    return array.reshape(lanes)
