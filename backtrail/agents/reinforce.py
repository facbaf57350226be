"""REINFORCE, with reward-to-go and a baseline."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces

from backtrail.agents.actor import Actor, Decision
from backtrail.agents.base import Agent
from backtrail.agents.building import Model, build_network, implied_by, layered, layout_for, settings_in, use_dense_path
from backtrail.agents.calibration import calibrate
from backtrail.agents.policy_actor import PolicyActor, PolicyReader, action_scale
from backtrail.agents.rollout import Rollout
from backtrail.agents.statistics import Statistics
from backtrail.base.actions import DiscreteActions
from backtrail.base.errors import UsageError
from backtrail.base.observations import Arrays
from backtrail.base.seeding import derive_seed
from backtrail.base.spaces import is_atari_screen
from backtrail.explorers import Boltzmann, Explorer, Greedy
from backtrail.learners.base import UpdateResult, with_gradients
from backtrail.learners.gradient_step import GradientStep, OwnScheduler
from backtrail.learners.optimizers import OwnOptimizer
from backtrail.learners.reinforce import PolicyExtras, PolicyLearner
from backtrail.nn.device import choose_device, upload
from backtrail.nn.heads import LinearHead
from backtrail.nn.network import AnyArray
from backtrail.nn.seeding import SeededWeights
from backtrail.replay.replay import Outcome, Seen
from backtrail.settings.common import PARTS
from backtrail.settings.policy import PolicySettings, policy_preset


class REINFORCE(Agent):
    """The Monte Carlo policy gradient, for a discrete or a Box `action_space`. It takes every one of its `settings`.

    It updates once every environment has finished its share of episodes begun under the current weights.
    `observation_space`, `preset`, `model`, `optimizer` and `lr_scheduler` are as for `DQN`. The network's output is
    the logits, or the mean action on a scale where a bounded Box runs from −1 to 1. Your own may also return a
    categorical or Gaussian `torch.distributions` object over the environment's actions, as PFRL's policy heads do.
    """

    name = "reinforce"
    settings_type = PolicySettings
    state_fields: ClassVar[dict[str, str]] = dict(
        Agent.state_fields, extras="_extras", rollout="_rollout", expected="_expected"
    )
    settings: PolicySettings

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        preset: str = "quick",
        model: Model | None = None,
        optimizer: OwnOptimizer = None,
        lr_scheduler: OwnScheduler = None,
        **settings: object,
    ) -> None:
        arguments = dict(model=model, optimizer=optimizer, lr_scheduler=lr_scheduler, **settings)
        super().__init__(observation_space, action_space, preset, arguments)

    def get_statistics(self) -> list[tuple[str, float]]:
        counters = [("cumulative_steps", self.t), ("n_updates", self._gradient_step.count)]
        means = self._statistics.means
        return [*means(["average_loss", "average_entropy"]), *counters, *means(["grad_norm"])]

    def end_episodes(self) -> None:
        if self._rollout is not None and self._actor is not None:
            everywhere, self._actor.action = np.ones(self._actor.lanes, bool), None
            self._rollout.abandon(everywhere)
            self._actor.reset(everywhere)

    def _build(self, arguments: dict[str, Any]) -> None:
        space, model, given = self.action_space, arguments.get("model"), settings_in(arguments)
        if not (DiscreteActions.suits(space) or isinstance(space, spaces.Box)):
            raise UsageError(f"REINFORCE needs Discrete or Box actions, not {space}. Flatten them in a wrapper.")
        if "explorer" in arguments:
            raise UsageError("REINFORCE explores by sampling its policy. Leave explorer out, and see beta.")
        if refused := [kind for kind in PARTS if kind in arguments]:
            raise UsageError(f"{refused[0]} is a part of the agents that learn from replay, and not REINFORCE's.")
        self.actions = DiscreteActions(space) if DiscreteActions.suits(space) else None
        size = self.actions.n if self.actions else math.prod(space.shape)
        is_atari = self.family == "screen" and is_atari_screen(self.observation_space)
        given |= implied_by(model, given)
        layers = policy_preset(self.preset, self.family, self.actions is None, given.get("recurrent") is True)
        usual, chosen = layered(PolicySettings(), layers)
        usual = usual.updated(
            {"read_as": "auto"} | ({} if is_atari else dict(clip_rewards=False, life_loss_terminal=False))
        )
        self.settings = settings = usual.overridden(given)
        self.model_given, self.device = chosen["model"] if model is None else model, choose_device(settings.device)
        self.layout = layout_for(self.observation_space, self.model_given, settings.read_as)
        reader = PolicyReader(space, size)
        self.network = build_network(
            *(self.layout, self.model_given, settings, self.device, lambda width, _: LinearHead(width, size), reader),
            previous_actions=size if self.actions else 0,
        )
        use_dense_path(self.network, self.layout, settings)
        with SeededWeights(derive_seed(settings.seed, "baseline")):
            spreads = 0 if self.actions or reader.has_spread else size
            self._extras = PolicyExtras(self.network.embedding_size, settings.baseline == "learned", spreads)
        own = arguments.get("optimizer"), arguments.get("lr_scheduler")
        self._gradient_step = GradientStep(
            self.model, self._extras.to(self.device).parameters(), settings, self._clock, *own
        )
        self._learner = PolicyLearner(self.network, self._extras, settings, self._clock, self.device)
        self._rollout: Rollout | None = None
        self._chosen_from: tuple[Arrays, dict[str, np.ndarray]] = (), {}  # by the last training actions
        self._expected: list[np.ndarray] = []  # the observations that they led to
        self._statistics = Statistics(dict.fromkeys(("average_loss", "average_entropy", "grad_norm"), 1))

    def _new_actor(self, lanes: int, rng: np.random.Generator, explorer: Explorer | None, policy: str) -> Actor:
        usual = Greedy() if policy == "greedy" else Boltzmann()
        extras = None if self.actions else self._extras
        return PolicyActor(self.network, self.device, lanes, rng, explorer or usual, policy, extras=extras)

    def _allocate(self, lanes: int) -> None:
        self._rollout = Rollout(lanes, math.ceil(self.settings.episodes_per_update / (lanes * self._group.size)))

    def _train_act(self, actor: Actor, seen: Seen) -> Decision:
        assert isinstance(actor, PolicyActor)
        if self._rollout is not None and self._expected:
            # An observation other than the last step's means that the environment was reset without notice.
            moved = np.any([(x != y).reshape(actor.lanes, -1).any(1) for x, y in zip(seen.obs, self._expected)], 0)
            if moved.any():
                self._rollout.abandon(moved)
                actor.reset(moved)
        decision = actor.act(seen.obs, seen.mask, self.t)
        legal = np.ones(decision.values.shape, bool) if seen.mask is None else seen.mask
        self._chosen_from = (
            tuple(x.copy() for x in seen.obs),
            {"legal": legal, "baseline": self._baseline(actor.embedding)},
        )
        return decision

    def _baseline(self, embedding: AnyArray) -> np.ndarray:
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
        rollout, (obs, step) = self._rollout, self._chosen_from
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
            bootstrap[lanes] = self._baseline(actor.look(tuple(x[lanes] for x in outcome.seen.obs), lanes)[1])
        rollout.add(obs, dict(step, reward=outcome.reward, terminal=outcome.terminal, bootstrap=bootstrap), ended)
        self._expected = [x.copy() for x in outcome.seen.obs]
        if self._group.all(rollout.is_complete):
            self._update(rollout, self.t + steps)

    def _update(self, rollout: Rollout, t: int) -> None:
        episodes = rollout.take()
        rows = episodes.rows[episodes.valid]
        if calibrate([self.network], rows, lambda some: [x[some] for x in episodes.obs], self._group, self.device):
            return  # that changed the policy, so these episodes are no longer its own
        loss, entropy = with_gradients(self._learner.backward, episodes, self._group)
        norm = float(self._gradient_step(t, None if math.isfinite(loss) else math.nan))
        result = UpdateResult(t, episodes, loss, norm, {"average_loss": loss, "average_entropy": entropy})
        self._report(result, lambda: np.arange(len(rollout.age)))

    def _saved_modules(self) -> dict[str, torch.nn.Module]:
        return {"model": self.model, "policy_extras": self._extras}
