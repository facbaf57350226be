"""A Q-agent's actor, and the notes that it leaves in replay."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import torch

from backtrail.agents.actor import Actor, Decision
from backtrail.base.observations import Arrays
from backtrail.learners.head import ActionValues, Valuation
from backtrail.learners.unroll import inputs_at
from backtrail.nn.device import to_host
from backtrail.nn.network import AnyArray, Network
from backtrail.planning.planner import Planner, Situation
from backtrail.replay.replay import Replay
from backtrail.schedules import Clock

ROWS_AT_ONCE = 256  # of an added episode, in one pass of the network


class QActor(Actor):
    state_fields = (*Actor.state_fields, "plans")

    def __init__(self, *arguments: Any, valuation: Valuation, planner: Planner | None, clock: Clock) -> None:
        super().__init__(*arguments)
        self.valuation, self.planner, self.clock = valuation, planner, clock
        self.plans = planner.new_plans(self.lanes) if planner else None

    def planned(self, obs: Arrays, q: np.ndarray, embedding: AnyArray) -> tuple[np.ndarray, np.ndarray | None]:
        """`(1 − w)·Q + w·Q_NP`, and the planner's Q_NP if it has any."""
        if self.planner is None or self.plans is None:
            return q, None
        situation = Situation(obs, q, embedding, self.last_action, self.last_reward)
        planned = self.planner.values(self.plans, situation, self.policy == "training")
        weight = self.clock.value(self.valuation.settings.memory_weight)
        if planned is None or planned is q:
            return q, planned
        return planned if weight == 1 else np.where(planned == q, q, (1 - weight) * q + weight * planned), planned

    def _decide(self, obs: Arrays, output: AnyArray, embedding: AnyArray, mask: np.ndarray | None, t: int) -> Decision:
        found = ActionValues(self.valuation, output)
        q = to_host(found.q)
        scores = q if self.valuation.settings.cvar == 1 else to_host(found.scores)
        values, planned = self.planned(obs, scores, embedding)
        return Decision(self.explorer.select_actions(t, values, self.rng, mask), q, values, mask, planned, output)


@dataclasses.dataclass
class Notes:
    """What the network made of replay's rows, as first priorities and the planner need it."""

    network: Network
    valuation: Valuation
    planner: Planner | None
    keeps_values: bool

    def of_decision(self, replay: Replay, decision: Decision) -> None:
        if self.keeps_values:
            self._values(replay, replay.store.newest_slots, decision.network_values, decision.action)

    def of_last_rows(self, replay: Replay, actor: Actor, which: np.ndarray, slots: np.ndarray) -> None:
        """Rows that are bootstrapped from, but were never acted on, need an embedding and a value all the same."""
        if (self.keeps_values or self.planner) and which.any():
            lanes = np.flatnonzero(which)
            output, embedding, _ = actor.look(replay.store.read(slots[lanes]), lanes)
            self._rows(replay, slots[lanes], output, embedding, None)

    @torch.no_grad()
    def of_episode(self, replay: Replay, ids: np.ndarray) -> None:
        """An added episode gets what acting along it would have left, recurrent states included."""
        network, windows, store = self.network, replay.windows, replay.store
        if not (self.keeps_values or self.planner or network.state_size):
            return
        network.set_training(False)
        ages = range(0, len(ids) - 1, windows.period) if network.state_size else ()
        starts_by_burn_in = {age - windows.burn_in: ids[age] for age in ages if age > windows.burn_in}
        state = torch.zeros(1, network.state_size, device=replay.device)
        for first, end in itertools.pairwise(sorted({*range(0, len(ids), ROWS_AT_ONCE), *starts_by_burn_in, len(ids)})):
            if first in starts_by_burn_in:
                windows.store_state(starts_by_burn_in[first], to_host(state))
            slots = ids[first:end] % store.size
            obs, previous = inputs_at(store, slots[:, None], network, replay.device)
            output, embedding, state = network(obs, state, previous)
            self._rows(replay, slots, output[:, 0], embedding[:, 0], store.action[slots])

    def _rows(
        self, replay: Replay, slots: np.ndarray, output: AnyArray, embedding: AnyArray, action: np.ndarray | None
    ) -> None:
        q = to_host(self.valuation.q(output))
        if self.keeps_values:
            self._values(replay, slots, q, action)
        if self.planner:
            self.planner.on_rows(slots, q, embedding)

    def _values(self, replay: Replay, slots: np.ndarray, q: np.ndarray, action: np.ndarray | None) -> None:
        columns = replay.store.columns
        columns["q_best"][slots] = np.where(columns["illegal"][slots], q.min(1, keepdims=True), q).max(1)
        if action is not None:
            columns["q_taken"][slots] = q[np.arange(len(q)), action]
