"""EVA's default planner: the graph's values and novelty, under an arbiter."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from backtrail.explorers.base import Decision
from backtrail.learners.part import Context
from backtrail.learners.values import Values
from backtrail.nn.device import to_host
from backtrail.planning.arbiter import Arbiter
from backtrail.planning.imitation import Imitation
from backtrail.planning.planner import Situation, ValuedRows
from backtrail.planning.trials import USUAL
from backtrail.replay.batch import Batch
from backtrail.replay.replay import Replay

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

    state_fields = (*Arbiter.state_fields, "views")

    def setup(self, context: Context) -> None:
        from backtrail.planning.episodic_novelty import EpisodicNovelty
        from backtrail.planning.graph_values import GraphValues  # these bring numba, which takes a while to import

        settings, self.graph_values = context.settings.planning, GraphValues()
        super().__init__(self.graph_values, settings.trials, settings.explore)
        super().setup(context)
        self.imitation = Imitation(self._lesson, settings.imitate) if settings.imitate else None
        self.views: EpisodicNovelty | None = None
        if settings.bonus and context.network.state_size and context.settings.tape_length:
            self.views = EpisodicNovelty(context, self.graph_values.n_actions, settings.bonus)
            self.novelty_layer = self.views.layer  # where the agent finds it, to train and save it
        self.loss = self._loss if self.imitation or self.views else None

    def attach(self, replay: Replay) -> None:
        super().attach(replay)
        if self.views:
            self.views.attach(replay.store)

    @property
    def graph(self) -> "Graph":
        return self.graph_values.graph

    def lead(self, decision: Decision, plans: Any) -> Decision:
        decision = super().lead(decision, plans)
        if self.imitation:  # not at every short break, since the loss must then be traced again
            self.imitation.is_paused = self.graph_values.has_long_been_off and not self._counts_views
        if plans.novelty is None or not self.explore:  # the graph has made no plan
            return decision
        return self.graph_values.routes.avoid_repeats(decision, where=self.record.way == USUAL)

    def on_rows(self, rows: ValuedRows) -> None:
        super().on_rows(rows)
        if self.views:
            self.views.add_rows(rows.slots, tuple(map(to_host, self.store.read(rows.slots))))

    @property
    def _counts_views(self) -> bool:
        return self.views is not None and self.views.is_on

    def _planned(self, situation: Situation) -> np.ndarray | None:
        """In training, new views stand in for the plan while the graph has none."""
        planned = self.graph_values.values(situation)
        if self.views is None or not situation.training:
            return planned
        self.views.add_rows(self.store.newest_slots, situation.obs)
        return self.views.values(situation) if planned is None else planned

    def _loss(self, batch: Batch, values: Values) -> Tensor:
        loss = self.imitation(batch, values) if self.imitation else values.online.output.new_zeros(())
        return loss + self.views.loss(batch, values) if self.views and self.views.is_on else loss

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
        if self.views and self.views.is_on:
            earned = 1 if self.record.usual_leads else min(max(self.record.lead, 0), 1)
            return self.views.routes.actions(batch, values.n_actions) * np.float32(earned)
        return np.zeros((batch.length, batch.size, values.n_actions), np.float32)
