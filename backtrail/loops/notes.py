"""What the network made of replay's rows, as first priorities and a planner need it."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from backtrail.base.state import Stateful
from backtrail.explorers.base import Decision
from backtrail.learners.results import UpdateResult
from backtrail.learners.unroll import inputs_at
from backtrail.loops.actor import Actor
from backtrail.loops.statistics import Statistics
from backtrail.nn.device import to_host
from backtrail.nn.network import AnyArray, Network
from backtrail.planning.advisor import Advisor
from backtrail.replay.replay import Outcome, Replay
from backtrail.replay.store import Spec

ROWS_AT_ONCE = 256  # of an added episode, in one pass of the network


@dataclasses.dataclass(eq=False)
class Notes(Stateful):
    """It does nothing unless it `keeps_values`, or has a planner's `advisor` to tell, or a recurrent `network`."""

    network: Network | None = None
    valuation: Any = None
    keeps_values: bool = False
    advisor: Advisor | None = None

    @property
    def needs_open_rows(self) -> bool:
        """Whether evaluation and saving need the rows that await an action to be valued."""
        return bool(self.advisor and self.advisor.planner.reads_open_rows)

    def store_columns(self) -> dict[str, Spec]:
        values: dict[str, Spec] = dict.fromkeys(("q_taken", "q_best") if self.keeps_values else (), ((), np.float32))
        return (self.advisor.planner.store_columns() if self.advisor else {}) | values

    def attach(self, replay: Replay) -> None:
        if self.advisor:
            self.advisor.planner.attach(replay)

    def of_decision(self, replay: Replay, decision: Decision, statistics: Statistics) -> None:
        if self.keeps_values:
            self._values(replay, replay.store.newest_slots, decision.network_values, decision.action)
        if self.advisor:
            statistics.add({"planning_changed_action": self.advisor.on_decision(decision)})

    def of_step(self, replay: Replay, slots: np.ndarray, outcome: Outcome) -> None:
        """The step from the rows `slots` has been stored."""
        if self.advisor:
            self.advisor.on_step(replay.store, slots, outcome)

    def of_last_rows(self, replay: Replay, actor: Actor, which: np.ndarray, slots: np.ndarray) -> None:
        """Rows that are bootstrapped from, but were never acted on, need an embedding and a value all the same."""
        if (self.keeps_values or self.advisor) and which.any():
            lanes = np.flatnonzero(which)
            output, embedding, _ = actor.look(replay.store.read(slots[lanes]), lanes)
            self._rows(replay, slots[lanes], output, embedding, None)

    @torch.no_grad()
    def of_episode(self, replay: Replay, ids: np.ndarray) -> None:
        """An added episode gets what acting along it would have left, recurrent states included."""
        network, windows, store = self.network, replay.windows, replay.store
        if network is None or not (self.keeps_values or self.advisor or network.state_size):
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

    def of_update(self, result: UpdateResult) -> None:
        if self.advisor and np.isfinite(result.loss):
            self.advisor.planner.on_update(result)

    def of_first_scale(self, reward_scale: float) -> None:
        if self.advisor:
            self.advisor.planner.on_first_scale(reward_scale)

    def of_cut(self) -> None:
        if self.advisor:
            self.advisor.errors.cut()

    def logged(self, actor: Actor | None, statistics: Statistics) -> list[tuple[str, float]]:
        changed = statistics.means(["planning_changed_action"])
        return self.advisor.logged(getattr(actor, "plans", None), changed) if self.advisor else []

    def saved_extras(self) -> dict[str, Any]:
        memory = self.advisor and self.advisor.planner.saved_memory()
        return {} if memory is None else {"memory": memory}

    def load_extras(self, files: Mapping[str, Any]) -> None:
        if self.advisor:
            self.advisor.planner.load_memory(files.get("memory"))

    def state_dict(self) -> dict[str, Any]:
        return self.advisor.state_dict() if self.advisor else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.advisor and state:
            self.advisor.load_state_dict(state)

    def _rows(
        self, replay: Replay, slots: np.ndarray, output: AnyArray, embedding: AnyArray, action: np.ndarray | None
    ) -> None:
        q = to_host(self.valuation.q(output, ~replay.store.columns["illegal"][slots] if replay.masked else None))
        if self.keeps_values:
            self._values(replay, slots, q, action)
        if self.advisor:
            self.advisor.planner.on_rows(slots, q, embedding)

    def _values(self, replay: Replay, slots: np.ndarray, q: np.ndarray, action: np.ndarray | None) -> None:
        columns = replay.store.columns
        columns["q_best"][slots] = np.where(columns["illegal"][slots], q.min(1, keepdims=True), q).max(1)
        if action is not None:
            columns["q_taken"][slots] = q[np.arange(len(q)), action]
