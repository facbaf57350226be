"""What a Q-agent offers beside the protocol."""

import contextlib
from collections.abc import Iterator

import numpy as np

from backtrail.agents.off_policy import OffPolicyAgent
from backtrail.base.errors import ProtocolError, UsageError
from backtrail.envs.normalisers import reward_unit
from backtrail.explorers.legal import best_legal
from backtrail.learners.head import Distribution, Valuation
from backtrail.learners.q import QLearner
from backtrail.nn.device import to_host
from backtrail.planning.planner import Explanation


class QAgent(OffPolicyAgent):
    learner: QLearner

    @property
    def valuation(self) -> Valuation:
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
        found = [
            way._replace(
                actions=self.loop.codec.to_env(way.actions),
                rewards=way.rewards * unit,
                values=way.values * unit,
                observations=self.observations_at(way.ids),
            )
            for way in actor.trajectories(env_index)  # type: ignore[attr-defined]
        ]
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
        before = self.loop.plans_in_evaluation, self._decider
        self.loop.plans_in_evaluation = False
        try:
            yield
        finally:
            self.loop.plans_in_evaluation, self._decider = before
