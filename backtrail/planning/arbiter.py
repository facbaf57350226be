"""The planner that lets another lead only while that plays no worse than the network."""

from typing import Any, ClassVar

import numpy as np

from backtrail.base.errors import UsageError
from backtrail.base.state import StateOf
from backtrail.explorers.base import Decision
from backtrail.explorers.legal import best_legal
from backtrail.learners.part import Context
from backtrail.planning.planner import Planner, Situation, Trajectory, ValuedRows, checked
from backtrail.planning.trials import EXPLORE, NETWORK, PLAN, USUAL, Trials
from backtrail.replay.replay import Replay
from backtrail.schedules import Schedule
from backtrail.settings.planning import TRIALS, Planning


class Arbiter(Planner):
    """Wraps any `planner`, and decides by greedy trials whether the agent acts on its plan or on the network.

    `trials` is their share of the training steps. The planner's `lead` chooses the actions of the share `explore`
    of the other steps, and of fewer as its plan falls behind. The plan leads until the trials say otherwise.
    """

    state_fields: ClassVar[tuple[str, ...]] = ("record", "slots", "inner")

    def __init__(self, planner: Planner, trials: float | Schedule = TRIALS, explore: float | Schedule = 1.0) -> None:
        if not isinstance(planner, Planner):
            raise UsageError(f"Arbiter wraps an instance of bt.parts.Planner, not {planner!r}.")
        checked = Planning(trials=trials, explore=explore)
        self.planner, self.trials, self.explore, self.record = planner, checked.trials, checked.explore, Trials()
        self.slots: np.ndarray | None = None  # of the rows that were last acted on, if the planner had values there
        for name in ("on_step", "on_update"):
            if hasattr(planner, name):
                setattr(self, name, getattr(planner, name))

    def __repr__(self) -> str:
        return f"Arbiter({type(self.planner).__name__}, trials={self.trials}, explore={self.explore})"

    def setup(self, context: Context) -> None:
        self.context = context
        self.planner.setup(context)
        self.inner, self.loss = StateOf(self.planner), self.planner.loss

    def attach(self, replay: Replay) -> None:
        self.store, self.slots = replay.store, None
        self.record.begin(replay.lanes, EXPLORE if self.explore else USUAL)
        if hasattr(self.planner, "attach"):
            self.planner.attach(replay)

    @property
    def plan_leads(self) -> bool:
        verdict = self.record.verdict
        return not self.trials or (self._leads_untried() if verdict is None else verdict)

    def values(self, situation: Situation) -> np.ndarray | None:
        if not situation.training:
            return self._planned(situation) if self.plan_leads else None
        if self.slots is not None:
            self._score_last_step(self.slots)
        planned = self._planned(situation)
        if planned is None:
            if self.slots is not None:
                self.record.call_off()
            self.slots = None
            return None
        self.slots, way = self.store.newest_slots, self.record.way
        follows_plan = way != NETWORK if self.plan_leads else way == PLAN
        return np.where(follows_plan[:, None], planned, situation.q)

    def lead(self, decision: Decision, plans: Any) -> Decision:
        way = self.record.way
        if self.slots is None or (way == USUAL).all():
            return decision
        led, is_led = self.planner.lead(decision, plans), way == EXPLORE
        action = np.where(way == USUAL, decision.action, best_legal(decision.values, decision.mask))
        explores = None if led.explores is None else led.explores & is_led
        return decision._replace(action=np.where(is_led, led.action, action), explores=explores)

    def on_rows(self, rows: ValuedRows) -> None:
        self.planner.on_rows(rows)

    def new_plans(self, lanes: int) -> Any:
        return self.planner.new_plans(lanes)

    def trajectories(self, plans: Any, lane: int) -> list[Trajectory]:
        return self.planner.trajectories(plans, lane)

    def statistics(self, plans: Any) -> list[tuple[str, float]]:
        return [*self.planner.statistics(plans), ("planning_lead", self.record.lead)]

    @property
    def memory(self) -> dict[str, Any] | None:
        memory = self.planner.memory
        return memory and {**memory, "plan_leads": self.plan_leads}

    @memory.setter
    def memory(self, saved: dict[str, Any] | None) -> None:
        self.planner.memory = saved
        if saved and "plan_leads" in saved:
            self.record.verdict = bool(saved["plan_leads"])

    def _planned(self, situation: Situation) -> np.ndarray | None:
        return checked(self.planner, self.planner.values(situation), situation.q.shape)

    def _leads_untried(self) -> bool:
        return True

    def _exploring_share(self) -> float:
        return self.context.clock.value(self.explore)

    def _score_last_step(self, slots: np.ndarray) -> None:
        """An environment that spent that step on resetting has no action there."""
        store, clock = self.store, self.context.clock
        stepped = store.has_action[slots]
        self.record.add(
            reward=store.raw_reward[slots] * stepped,
            ended=stepped & (store.age[store.newest_slots] == 0),
            trials=clock.value(self.trials),
            explore=self._exploring_share(),
            gamma=clock.value(self.context.settings.gamma),
        )
