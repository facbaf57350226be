"""EVA's default planner: the graph's values and novelty, under an arbiter."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from backtrail.explorers.base import Decision
from backtrail.learners.part import Context
from backtrail.planning.arbiter import Arbiter
from backtrail.planning.imitation import Imitation
from backtrail.planning.trials import USUAL
from backtrail.replay.batch import Batch

if TYPE_CHECKING:
    from backtrail.planning.graph import Graph

# Of its full weight, while the plan leads but is not ahead. At full weight the network could never play better.
LEAST_IMITATED = 0.05


@dataclasses.dataclass(eq=False)
class GraphPlanner(Arbiter):
    """Value iteration on a graph of remembered steps, with equal and near states joined.

    A state is an observation or, for a recurrent agent, all of the episode so far. The plan is acted on only while it
    plays no worse than the network. `planning` has the settings.
    """

    def setup(self, context: Context) -> None:
        from backtrail.planning.graph_values import GraphValues  # it brings numba, which takes a while to import

        settings, self.graph_values = context.settings.planning, GraphValues()
        super().__init__(self.graph_values, settings.trials, settings.explore)
        super().setup(context)
        self.loss = Imitation(self._lesson, settings.imitate) if settings.imitate else None

    @property
    def graph(self) -> "Graph":
        return self.graph_values.graph

    def lead(self, decision: Decision, plans: Any) -> Decision:
        decision = super().lead(decision, plans)
        if self.loss:  # not at every short break, since the loss must then be traced again
            self.loss.is_paused = self.graph_values.has_long_been_off
        if self.slots is None or not self.explore:
            return decision
        return self.graph_values.routes.avoid_repeats(decision, where=self.record.way == USUAL)

    def _leads_untried(self) -> bool:
        """A plan on near states is rough, so it must earn its lead."""
        return not self.graph.neighbours.are_linked

    def _exploring_share(self) -> float:
        return self.context.clock.value(self.explore) * self.graph_values.repeats

    def _lesson(self, batch: Batch) -> np.ndarray:
        """The network imitates what plays best: the plan, or the episodes that are helped out of their loops."""
        values = self.graph_values
        if values.is_on and values.routes.has_met_loops and self.record.usual_leads:
            return values.routes.actions(batch, values.n_actions).astype(np.float32)
        if values.is_on and self.plan_leads:
            earned = min(max(self.record.lead, LEAST_IMITATED), 1) if self.trials and self.record.steps else 1
            return values.best_actions(batch) * np.float32(earned)
        return np.zeros((batch.length, batch.size, values.n_actions), np.float32)
