"""REINFORCE, with reward-to-go and a baseline."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from backtrail.agents.actor import Actor
from backtrail.agents.base import Agent, Outcome
from backtrail.agents.building import build_network, implied_by, layered, layout_for
from backtrail.agents.calibration import calibrate
from backtrail.agents.rollout import Rollout
from backtrail.base.errors import UsageError
from backtrail.base.observations import Arrays
from backtrail.base.seeding import derive_seed
from backtrail.explorers import Boltzmann, Explorer, Greedy
from backtrail.learners.reinforce import PolicyExtras, PolicyLearner
from backtrail.learners.stepper import Stepper
from backtrail.nn.device import choose_device, seeded_torch, to_host, upload
from backtrail.settings.policy import PolicySettings, policy_preset


class _GaussianPolicy(Explorer):
    """Samples round the network's output with the learned spread or, with no `extras`, takes the mode."""

    continuous = True

    def __init__(self, extras: PolicyExtras | None) -> None:
        self.extras = extras

    def select_actions(
        self, t: int, values: np.ndarray, rng: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        if self.extras is None or self.extras.log_std is None:
            return values
        return values + self.extras.log_std.detach().exp().cpu().numpy() * rng.standard_normal(values.shape, np.float32)


class REINFORCE(Agent):
    """The Monte Carlo policy gradient, for Discrete or Box actions. Every keyword of `PolicySettings` is accepted.

    It updates once every environment has finished its share of episodes begun under the current weights.
    `model`, `optimizer` and `lr_scheduler` are as for `DQN`. The network's output is the logits, or the mean
    action, on a scale where a bounded Box runs from −1 to 1.
    """

    name = "reinforce"
    state_fields = ("t", "_network", "_extras", "_stepper", "_actor", "_rollout", "_expected", "_statistics")
    settings: PolicySettings

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        preset: str = "quick",
        model: Any = None,
        optimizer: Any = None,
        lr_scheduler: Any = None,
        **settings: Any,
    ) -> None:
        arguments = dict(model=model, optimizer=optimizer, lr_scheduler=lr_scheduler, **settings)
        super().__init__(observation_space, action_space, preset, arguments)
        actions = self.action_space
        if not isinstance(actions, spaces.Discrete | spaces.Box):
            raise UsageError(f"REINFORCE needs Discrete or Box actions, not {actions}. Flatten them in a wrapper.")
        self._continuous = isinstance(actions, spaces.Box)
        size = int(actions.n) if isinstance(actions, spaces.Discrete) else math.prod(actions.shape)
        layers = [*policy_preset(preset, self._family, self._continuous), settings, implied_by(model, settings)]
        self.settings, parts = layered(PolicySettings(), layers)
        if "explorer" in parts:
            raise UsageError("REINFORCE explores by sampling its policy. Leave explorer out, and see beta.")
        self._model_given = parts["model"] if model is None else model
        self.device = choose_device(self.settings.device)
        self._layout = layout_for(self.observation_space, self._model_given)
        previous = 0 if self._continuous else size
        self._network = build_network(
            self._layout, self._model_given, size, self.settings, self.device, previous_actions=previous
        )
        with seeded_torch(derive_seed(self.settings.seed, "baseline")):
            learned = self.settings.baseline == "learned"
            self._extras = PolicyExtras(self._network.embedding_size, learned, size * self._continuous).to(self.device)
        self._stepper = Stepper(
            self.model, self._extras.parameters(), self.settings.lr, self.settings.optimization, optimizer, lr_scheduler
        )
        self._learner = PolicyLearner(self._network, self._extras, self.settings, self.device)
        self._rollout: Rollout | None = None
        self._seen: tuple[Arrays, dict[str, np.ndarray]] = (), {}  # what the last training actions were chosen from
        self._expected: list[np.ndarray] = []  # the observations that they led to
        self._statistics = dict.fromkeys(("average_loss", "average_entropy"), math.nan)

    def get_statistics(self) -> list[tuple[str, Any]]:
        return [*self._statistics.items(), ("cumulative_steps", self.t), ("n_updates", self._stepper.count)]

    def _new_actor(self, lanes: int, rng: np.random.Generator, explorer: Explorer | None, policy: str) -> Actor:
        if explorer is None and self._continuous:
            explorer = _GaussianPolicy(None if policy == "greedy" else self._extras)
        return Actor(
            self._network, self.device, lanes, rng, explorer or (Greedy() if policy == "greedy" else Boltzmann())
        )

    def _allocate(self, lanes: int) -> None:
        self._rollout = Rollout(lanes, math.ceil(self.settings.episodes_per_update / (lanes * self._group.size)))

    def _choose(self, actor: Actor, obs: Arrays, mask: np.ndarray | None) -> np.ndarray:
        if self.training and self._rollout is not None and self._expected:
            # An observation other than the last step's means that the environment was reset without notice.
            moved = np.any([(x != y).reshape(actor.lanes, -1).any(1) for x, y in zip(obs, self._expected)], 0)
            if moved.any():
                self._rollout.abandon(moved)
                actor.reset(moved)
        output, embedding = actor.consider(obs)
        if self.training:
            legal = np.ones(output.shape, bool) if mask is None else mask
            self._seen = tuple(x.copy() for x in obs), {"legal": legal, "baseline": self._baseline(embedding)}
        elif not actor.explorer.continuous:
            actor.decision = to_host(output), None, mask
        return actor.explorer.select_actions(self.t, to_host(output), actor.rng, mask)

    def _baseline(self, embedding: Any) -> np.ndarray:
        with torch.no_grad():
            return self._extras.baseline(upload(embedding, self.device)).cpu().numpy()

    def _for_env(self, action: np.ndarray) -> np.ndarray:
        space = self.action_space
        if not isinstance(space, spaces.Box):
            return super()._for_env(action)
        centre, reach = action_scale(space)
        action = np.clip(centre + reach * action.reshape(-1, *space.shape), space.low, space.high)
        return (action if np.dtype(space.dtype).kind == "f" else np.rint(action)).astype(space.dtype)

    def _record(self, actor: Actor, outcome: Outcome, steps: int) -> None:
        rollout, (obs, step) = self._rollout, self._seen
        assert rollout is not None and actor.action is not None
        idle = np.zeros(actor.lanes, bool) if outcome.idle is None else outcome.idle
        rollout.begin(actor.state.cpu().numpy(), ~idle)
        step |= dict(
            action=actor.action, previous_action=actor.last_action.copy(), previous_reward=actor.last_reward.copy()
        )
        actor.advance(outcome.reward)
        ended = outcome.ended | idle | (rollout.age + 1 >= self.settings.max_rollout_steps)
        bootstrap = np.zeros(actor.lanes, np.float32)
        lanes = np.flatnonzero(ended & ~outcome.terminated & rollout.recording)
        if len(lanes) and self._extras.head is not None:
            bootstrap[lanes] = self._baseline(actor.look(tuple(x[lanes] for x in outcome.obs), lanes)[1])
        rollout.add(obs, dict(step, reward=outcome.reward, terminal=outcome.terminal, bootstrap=bootstrap), ended)
        self._expected = [x.copy() for x in outcome.obs]
        if self._group.all(rollout.is_complete):
            self._update(rollout, self.t + steps)

    def _update(self, rollout: Rollout, t: int) -> None:
        episodes = rollout.take()
        rows = episodes.rows[episodes.valid]
        if calibrate([self._network], rows, lambda some: [x[some] for x in episodes.obs], self._group, self.device):
            return  # that changed the policy, so these episodes are no longer its own
        loss, entropy = self._learner.backward(episodes, self._group)
        if not math.isfinite(loss):
            raise self._non_finite_loss(loss, np.arange(len(rollout.age)))
        self._stepper.step(t)
        self._statistics = {"average_loss": loss, "average_entropy": entropy}

    def _end_episodes(self) -> None:
        if self._rollout is not None and self._actor is not None:
            everywhere = np.ones(self._actor.lanes, bool)
            self._rollout.abandon(everywhere)
            self._actor.reset(everywhere)

    def _saved_parts(self) -> dict[str, Any]:
        return {"model": self.model, "policy_extras": self._extras}


def action_scale(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half-width of each dimension that is bounded on both sides; 0 and 1 for the others."""
    bounded = (np.abs(space.low) < 1e6) & (np.abs(space.high) < 1e6)
    low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
    return (high + low) / 2, (high - low) / 2
