"""DQN (Mnih et al. 2015), which learns `Q(s, a) ← r + γ·max Q′(s′, ·)` from replay, with Q′ a target network.

Its defaults are in settings/q_presets.py, and its update is `QLearner.loss` in learners/q.py.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.agents.arguments import Model, OnePart, SomeParts
from backtrail.agents.off_policy import OffPolicyAgent
from backtrail.agents.q_building import build_q
from backtrail.base.errors import ProtocolError, UsageError
from backtrail.base.seeding import stream
from backtrail.envs.normalisers import reward_unit
from backtrail.explorers.legal import best_legal
from backtrail.learners.gradient_step import OwnScheduler
from backtrail.learners.head import Distribution
from backtrail.learners.optimizers import OwnOptimizer
from backtrail.nn.device import to_host
from backtrail.planning.planner import Explanation
from backtrail.settings.common import PRESETS, SCREEN_PRESETS
from backtrail.settings.q import QSettings
from backtrail.settings.q_presets import resolve_q


class DQN(OffPolicyAgent):
    """Deep Q-learning for an `observation_space` and a discrete `action_space`. It takes every one of the `settings`.

    What is not given follows from `preset` and the spaces. `model` is "small", "pooled", "pooled84", "nature",
    "impala", your own `torch.nn.Module`, or `bt.nn.Torso(module)`. `explorer`, `optimizer` and `lr_scheduler` replace
    the built-in ones. `head`, `target`, `sampler`, `reward` and `planner` each take a part, and `augment`, `auxiliary`,
    `periodic`, `columns` and `relabel` a list of them: instances, or text such as "Quantile(32)".
    """

    name, presets, settings_type = "dqn", (*PRESETS, *SCREEN_PRESETS), QSettings
    resolve, build = staticmethod(resolve_q), staticmethod(build_q)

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
        relabel: SomeParts = None,
        planner: OnePart = None,
        **settings: object,
    ) -> None:
        parts: dict[str, object] = dict(model=model, explorer=explorer, optimizer=optimizer, lr_scheduler=lr_scheduler)
        parts |= dict(head=head, target=target, sampler=sampler, reward=reward, planner=planner)
        parts |= dict(augment=augment, auxiliary=auxiliary, periodic=periodic, columns=columns, relabel=relabel)
        super().__init__(observation_space, action_space, preset, parts | settings)

    @property
    def valuation(self) -> Any:
        return self.learner.valuation

    def q_values(self, batch_obs: object, planned: bool = False, action_mask: object = None) -> np.ndarray:
        """Action values [B, A] of `batch_obs`: expected returns in reward units, with no noise. Nothing advances.

        A recurrent agent uses its current states if it is acting in B environments, and otherwise starts afresh.
        With `planned`, EVA plans from these observations and mixes the result in. Give the `action_mask` if your
        environment has one: advantage learning's gaps are measured from the best legal action.
        """
        obs, mask, _ = self.loop.codec.seen(batch_obs, action_mask, self.t)
        actor = self._onlooker(len(obs[0]))
        output, embedding, _ = actor.look(obs)
        q = to_host(self.valuation.q(output, mask))
        return (actor.planned(obs, q, embedding, mask)[0] if planned else q) * reward_unit(self)

    def return_distribution(self, batch_obs: object) -> Distribution:
        """Each action's returns at `batch_obs`: NumPy `atoms` in reward units and their `probs`, both [B, A, N].

        Recurrent states are as in `q_values`. A scalar head has one atom.
        """
        obs, mask, _ = self.loop.codec.seen(batch_obs, None, self.t)
        returns = self.valuation.distribution(self._onlooker(len(obs[0])).look(obs)[0], mask)
        return returns._replace(atoms=returns.atoms * reward_unit(self))

    def explain(self, env_index: int = 0) -> Explanation:
        """The last `batch_act`'s decision for the environment `env_index`, and the remembered steps behind it.

        Training goes on changing the planner's memory, so ask before the next `batch_observe`.
        """
        decision, actor = self.last_decision, self._decider
        if decision is None or actor is None:
            raise ProtocolError("There is no decision to explain yet. Call act or batch_act first.")
        if not isinstance(env_index, int | np.integer) or not 0 <= env_index < actor.lanes:
            raise UsageError(f"env_index must be a whole number from 0 to {actor.lanes - 1}, not {env_index!r}.")
        unit = reward_unit(self)
        network_values, values = decision.network_values[env_index] * unit, decision.values[env_index] * unit
        planned = None if decision.planned_values is None else decision.planned_values[env_index] * unit
        found = actor.trajectories(env_index, self.replay, self.loop.codec)  # type: ignore[attr-defined]
        found = [one._replace(rewards=one.rewards * unit, values=one.values * unit) for one in found]
        action, best = (
            int(decision.action[env_index]),
            self.loop.codec.to_env(best_legal(decision.values, decision.mask)),
        )
        explores = decision.explores is not None and decision.explores[env_index]
        reason = "explore" if explores else "reward" if action == best[env_index] else "random"
        return Explanation(action, network_values, planned, values, found, reason)

    @contextlib.contextmanager
    def without_planning(self) -> Iterator[None]:
        """An `eval_mode` that is entered inside this acts on the network's values alone.

        Afterwards `last_decision` is what it was before.
        """
        advisor = self.loop.notes.advisor
        with advisor.left_out_of_evaluation() if advisor else contextlib.nullcontext():
            decider = self._decider
            try:
                yield
            finally:
                self._decider = decider

    def _onlooker(self, lanes: int) -> Any:
        """A greedy actor that stands where the one in use does."""
        fresh, actor = self.loop.new_actor(lanes, stream(0), None, "greedy"), self._actor_in_use
        if actor is not None and actor.lanes == lanes:
            fresh.follow(actor)
        return fresh
