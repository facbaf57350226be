"""PFRL's agent protocol, and the checks on what comes through it."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from backtrail.agents.actor import Actor, Decision
from backtrail.agents.building import as_explorer, require_choice
from backtrail.agents.persistent import Persistent
from backtrail.base.actions import DiscreteActions
from backtrail.base.errors import NonFiniteError, ProtocolError, UsageError
from backtrail.base.observations import ObservationLayout
from backtrail.base.seeding import stream
from backtrail.explorers import Explorer
from backtrail.learners.base import UpdateResult
from backtrail.replay.replay import Outcome, Seen

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _Evaluation(NamedTuple):
    rng: np.random.Generator
    explorer: Explorer | None
    policy: str


class Agent(Persistent):
    """Settings can be read as attributes: `agent.gamma` is `agent.settings.gamma`."""

    layout: ObservationLayout
    actions: DiscreteActions | None = None  # None for a Box, and for a team

    def __init__(self, observation_space: Any, action_space: Any, preset: str, arguments: dict[str, Any]) -> None:
        self.training = True
        self.update_hooks: list[Callable[[Agent, UpdateResult], object]] = []
        self._eval_actor: Actor | None = None
        self._evaluation: _Evaluation | None = None
        self._evaluations = 0
        self._decision: Decision | None = None
        self._decider: Actor | None = None  # who made it
        super().__init__(observation_space, action_space, preset, arguments)

    @property
    def last_decision(self) -> Decision | None:
        """How the last `batch_act` chose, in training or in evaluation. None before the first."""
        return self._decision and self._decision._replace(action=self._for_env(self._decision.action))

    def act(self, obs: object, action_mask: ArrayLike | None = None) -> Any:
        """`batch_act` for one environment: an action for its `obs`, among those that `action_mask` allows."""
        action = self.batch_act([obs], None if action_mask is None else [action_mask])[0]
        return int(action) if action.ndim == 0 and action.dtype.kind == "i" else action

    def observe(
        self,
        obs: object,
        reward: float,
        done: bool,
        reset: bool,
        action_mask: ArrayLike | None = None,
        life_lost: bool = False,
    ) -> None:
        """`batch_observe` for one environment: its `obs`, `reward`, `done`, `reset`, `action_mask` and `life_lost`."""
        self.batch_observe(
            [obs], [reward], [done], [reset], None if action_mask is None else [action_mask], [life_lost]
        )

    def batch_act(self, batch_obs: object, action_mask: Sequence[ArrayLike] | np.ndarray | None = None) -> np.ndarray:
        """An action for each observation in `batch_obs`. `action_mask` [B, A] is true for the legal ones."""
        return self._for_env(self._act(self._seen(batch_obs, action_mask, self.t)))

    def batch_observe(
        self,
        batch_obs: object,
        batch_reward: ArrayLike,
        batch_done: ArrayLike,
        batch_reset: ArrayLike,
        action_mask: Sequence[ArrayLike] | np.ndarray | None = None,
        life_lost: ArrayLike | None = None,
        *,
        idle: ArrayLike | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """What the last actions led to. Where an episode ended, `batch_obs` is its true last observation.

        `batch_reward` is what they paid, `batch_done` termination and `batch_reset` truncation. `action_mask` belongs
        to `batch_obs`. `life_lost` counts with `life_loss_terminal`. `idle` marks environments that spent this step on
        resetting: nothing is learned from them. `info` is passed to your `reward` and `columns` parts.
        """
        actor = self._waiting_actor()
        raw_reward = _flat("batch_reward", batch_reward, np.float64, actor.lanes)
        reward = self._checked_reward(raw_reward)
        terminal = terminated = _flat("batch_done", batch_done, bool, actor.lanes)
        ended = terminated | _flat("batch_reset", batch_reset, bool, actor.lanes)
        idle = None if idle is None else _flat("idle", idle, bool, actor.lanes)
        if self.training:
            seen = self._seen(batch_obs, action_mask, self.t + actor.lanes, actor.lanes)
            if life_lost is not None and self.settings.life_loss_terminal:
                terminal = terminated | _flat("life_lost", life_lost, bool, actor.lanes)
            self._observe(actor, Outcome(seen, raw_reward, reward, terminated, ended, terminal, idle, info))
        else:
            actor.advance(reward)
        actor.reset(ended if idle is None else ended | idle)

    @contextlib.contextmanager
    def eval_mode(self, policy: str = "greedy", explorer: object = None, seed: int | None = None) -> Iterator[None]:
        """Act without learning, through a fresh actor, by the "greedy" or the "stochastic" `policy`.

        Giving an `explorer` makes the policy stochastic. `seed` is that of its draws.
        """
        require_choice("policy", policy, ("greedy", "stochastic"))
        if explorer is not None:
            explorer, policy = copy.deepcopy(self._as_explorer(explorer)), "stochastic"
        self._evaluations += 1
        rng = stream(self.settings.seed, "evaluation", self._evaluations) if seed is None else stream(seed, "policy")
        before = self.training, self._eval_actor, self._evaluation
        self.training, self._eval_actor, self._evaluation = False, None, _Evaluation(rng, explorer, policy)
        try:
            yield
        finally:
            self.training, self._eval_actor, self._evaluation = before

    def get_statistics(self) -> list[tuple[str, float]]:
        """Names and values, as they are logged."""
        raise NotImplementedError

    def learn_ahead(self) -> None:
        """Optional, between `batch_act` and `batch_observe`: do now the learning that `batch_observe` would do.

        The result is the same. It lets learning overlap with an environment that steps in the background.
        """

    def end_episodes(self) -> None:
        """Call this if you reset the training environments in mid-step. The episodes under way count as truncated."""
        raise NotImplementedError

    # What a kind of agent supplies.

    def _train_act(self, actor: Actor, seen: Seen) -> Decision:
        raise NotImplementedError

    def _record(self, actor: Actor, outcome: Outcome, steps: int) -> None:
        """Learn from a step of training, and advance the actor."""
        raise NotImplementedError

    def _as_explorer(self, explorer: object) -> Explorer:
        return as_explorer(explorer, isinstance(self.action_space, spaces.Box))

    def _for_env(self, action: np.ndarray) -> Any:
        assert self.actions is not None
        return self.actions.to_env(action)

    # Shared by all.

    @property
    def _actor_in_use(self) -> Actor | None:
        return self._actor if self.training else self._eval_actor

    def _act(self, seen: Seen) -> np.ndarray:
        lanes = len(seen.obs[0])
        actor = self._training_actor(lanes) if self.training else self._evaluating_actor(lanes)
        if not self.training:
            actor.advance(np.zeros_like(actor.last_reward))  # evaluation may leave out batch_observe
            self._decision = actor.act(seen.obs, seen.mask, self.t)
        elif actor.action is None:
            self.require_parts()
            self._decision = self._train_act(actor, seen)
        else:
            raise ProtocolError(
                "The agent was asked to act twice with no batch_observe or observe between. Call them in turn. To act "
                "without learning, use `with agent.eval_mode():`; to drop the last actions, agent.end_episodes()."
            )
        self._decider = actor
        return self._decision.action

    def _observe(self, actor: Actor, outcome: Outcome) -> None:
        steps = (actor.lanes - (0 if outcome.idle is None else int(outcome.idle.sum()))) * self._group.size
        self._record(actor, outcome, steps)
        self._clock.steps += steps

    def _waiting_actor(self) -> Actor:
        actor = self._actor_in_use
        if actor is None or actor.action is None:
            raise ProtocolError(
                "batch_observe was called without a batch_act before it. Call them, or act and observe, in turn."
            )
        return actor

    def _evaluating_actor(self, lanes: int) -> Actor:
        actor = self._eval_actor
        if actor is not None and actor.lanes != lanes and self.network.state_size and actor.state.any():
            raise ProtocolError(
                f"The batch size changed from {actor.lanes} to {lanes} in the middle of recurrent episodes. "
                "Enter eval_mode() again for a new batch size."
            )
        if actor is None or actor.lanes != lanes or actor.network is not self.network:
            evaluation = self._evaluation or _Evaluation(stream(self.settings.seed, "evaluation"), None, "greedy")
            actor = self._eval_actor = self._new_actor(lanes, *evaluation)
        return actor

    def _seen(self, batch_obs: object, mask: object, t: int, lanes: int | None = None) -> Seen:
        obs = self.layout.encode(batch_obs, t)
        if lanes not in (None, len(obs[0])):
            raise _wrong_count("batch_obs", len(obs[0]), lanes)
        mask = self.layout.mask_in(batch_obs) if mask is None else mask
        if mask is None:
            return Seen(obs, None)
        if self.actions is None:
            raise UsageError(f"An action mask needs Discrete actions, not {self.action_space}. Leave it out.")
        return Seen(obs, self.actions.mask(mask, len(obs[0])))

    def _checked_reward(self, reward: np.ndarray) -> np.ndarray:
        if not np.abs(reward).max() <= _FLOAT32_MAX:
            env = int(np.argwhere(~(np.abs(reward) <= _FLOAT32_MAX))[0, 0])
            raise NonFiniteError(
                f"Environment {env} gave a non-finite reward ({reward[env]}) at step {self.t + len(reward)}. "
                "Fix the environment's reward."
            )
        return np.sign(reward) if self.settings.clip_rewards else reward

    def _report(self, result: UpdateResult, envs_at_fault: Callable[[], np.ndarray]) -> None:
        """Log an update and show it to the hooks, or refuse it if it was not finite."""
        if not math.isfinite(result.loss + result.grad_norm):
            which = ", ".join(map(str, np.unique(envs_at_fault())[:8])) or "none in particular"
            raise NonFiniteError(
                f"The loss is non-finite ({result.loss}, with a gradient of norm {result.grad_norm}) at step {self.t}, "
                f"on data from environment {which}. Lower lr, scale the rewards and observations down, or check your "
                "model."
            )
        result.statistics["grad_norm"] = result.grad_norm
        self._statistics.add(result.statistics)
        for hook in self.update_hooks:
            hook(self, result)


def _flat(name: str, values: ArrayLike, dtype: type, lanes: int) -> np.ndarray:
    array: np.ndarray = np.asarray(values, dtype)
    if array.size != lanes:
        raise _wrong_count(name, array.size, lanes)
    return array.reshape(lanes)


def _wrong_count(name: str, count: int, lanes: int | None) -> ProtocolError:
    return ProtocolError(
        f"{name} has {count} entries, but the batch size of the batch_act before it was {lanes}. "
        "Give one for each environment."
    )
