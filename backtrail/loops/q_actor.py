"""A Q-agent's actor."""

from typing import Any, ClassVar

import numpy as np

from backtrail.base.observations import Arrays
from backtrail.explorers.base import Decision
from backtrail.learners.head import ActionValues, Valuation
from backtrail.loops.actor import Actor
from backtrail.loops.codec import Codec
from backtrail.nn.device import to_host
from backtrail.nn.network import AnyArray
from backtrail.planning.advisor import Advisor
from backtrail.planning.planner import Situation, Trajectory
from backtrail.replay.replay import Replay


class QActor(Actor):
    """`plans` is what the planner keeps for this actor alone."""

    state_fields: ClassVar[dict[str, str]] = Actor.state_fields | {"plans": "plans"}

    def __init__(self, *arguments: Any, valuation: Valuation, advisor: Advisor | None) -> None:
        super().__init__(*arguments)
        self.valuation = valuation
        self.advisor = advisor if advisor and (self.policy == "training" or advisor.in_evaluation) else None
        self.plans = self.advisor.planner.new_plans(self.lanes) if self.advisor else None

    def planned(self, obs: Arrays, q: np.ndarray, embedding: AnyArray, mask: Any) -> tuple[np.ndarray, Any]:
        """The values to act on, and the planner's own if it has any."""
        if self.advisor is None:
            return q, None
        last, training = (self.last_action, self.last_reward), self.policy == "training"
        return self.advisor.mixed(Situation(obs, q, embedding, *last, mask, training, self.plans))

    def follow(self, other: "QActor") -> None:
        super().follow(other)
        if self.advisor and other.advisor:
            self.advisor.planner.go_on(self.plans, other.plans, other.action is not None)

    def trajectories(self, lane: int, replay: Replay, codec: Codec) -> list[Trajectory]:
        """The remembered steps behind one environment's last decision, with their observations if replay has them."""
        planner, found = self.advisor and self.advisor.planner, []
        for way in planner.trajectories(self.plans, lane) if planner else ():
            store = replay.store if replay.lanes and planner and planner.has_frames() else None
            if store is not None and (way.ids >= store.oldest_id(store.history)[way.ids % store.lanes]).all():
                way = way._replace(observations=codec.nested(store.read(way.ids % store.size)))
            found.append(way._replace(actions=codec.to_env(way.actions)))
        return found

    def _decide(self, obs: Arrays, output: AnyArray, embedding: AnyArray, mask: np.ndarray | None, t: int) -> Decision:
        q = self.valuation.host_q(output, mask)
        scores = q if self.valuation.settings.cvar == 1 else to_host(ActionValues(self.valuation, output).scores)
        values, planned = self.planned(obs, scores, embedding, mask)
        return Decision(None, q, values, mask, planned, output)

    def _led(self, decision: Decision) -> Decision:
        return (
            self.advisor.planner.lead(decision, self.plans) if self.advisor and self.policy == "training" else decision
        )
