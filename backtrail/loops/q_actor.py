"""A Q-agent's actor."""

from typing import Any, ClassVar

import numpy as np

from backtrail.base.observations import Arrays
from backtrail.explorers.base import Decision
from backtrail.learners.head import ActionValues, Valuation
from backtrail.loops.actor import Actor
from backtrail.nn.device import to_host
from backtrail.nn.network import AnyArray
from backtrail.planning.planner import Planner, Situation, Trajectory, checked
from backtrail.schedules import Clock


class QActor(Actor):
    """`plans` is what the planner keeps for this actor alone."""

    state_fields: ClassVar[dict[str, str]] = Actor.state_fields | {"plans": "plans"}

    def __init__(self, *arguments: Any, valuation: Valuation, clock: Clock) -> None:
        super().__init__(*arguments)
        self.valuation, self.clock = valuation, clock
        self.planner: Planner | None = None
        self.plans: Any = None

    def plan_with(self, planner: Planner) -> None:
        self.planner, self.plans = planner, planner.new_plans(self.lanes)

    def planned(self, obs: Arrays, q: np.ndarray, embedding: AnyArray, mask: Any) -> tuple[np.ndarray, Any]:
        """The values to act on, `(1 − memory_weight)·Q + memory_weight·planned`, and the planned ones or None."""
        if self.planner is None:
            return q, None
        training = self.policy == "training"
        situation = Situation(obs, q, embedding, self.last_action, self.last_reward, mask, training, self.plans)
        planned = checked(self.planner, self.planner.values(situation), q.shape)
        if planned is None:
            return q, None
        weight = self.clock.value(self.valuation.settings.memory_weight)
        if weight in (0, 1):
            return planned if weight else q, planned
        return np.where(planned == q, q, (1 - weight) * q + weight * planned), planned

    def follow(self, other: "QActor") -> None:
        super().follow(other)
        if hasattr(self.plans, "follow") and other.plans is not None:
            self.plans.follow(other.plans, has_acted=other.action is not None)

    def trajectories(self, lane: int) -> list[Trajectory]:
        """The remembered steps behind one environment's last decision."""
        return self.planner.trajectories(self.plans, lane) if self.planner else []

    def _decide(self, obs: Arrays, output: AnyArray, embedding: AnyArray, mask: np.ndarray | None, t: int) -> Decision:
        q = self.valuation.host_q(output, mask)
        scores = q if self.valuation.settings.cvar == 1 else to_host(ActionValues(self.valuation, output).scores)
        values, planned = self.planned(obs, scores, embedding, mask)
        return Decision(None, q, values, mask, planned, output)

    def _led(self, decision: Decision) -> Decision:
        return self.planner.lead(decision, self.plans) if self.planner and self.policy == "training" else decision
