"""The network's values at rows of replay that no actor acts on, for a planner and for first priorities."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from backtrail.learners.head import Valuation
from backtrail.learners.unroll import inputs_at
from backtrail.loops.actor import Actor
from backtrail.nn.device import to_host
from backtrail.nn.network import AnyArray
from backtrail.planning.planner import ValuedRows
from backtrail.replay.replay import Replay

ROWS_AT_ONCE = 256  # of an added episode, in one pass of the network


class ActingValues:
    """Keeps each row's best value and that of its action, from which a window gets its first priority."""

    def attach(self, replay: Replay) -> None:
        self.store = replay.store
        for name in ("q_taken", "q_best"):
            self.store.add_column(name, ((), np.float32))

    def on_rows(self, rows: ValuedRows) -> None:
        self.write(rows.slots, rows.q, self.store.action[rows.slots])

    def write(self, slots: np.ndarray, q: np.ndarray, action: np.ndarray) -> None:
        columns = self.store.columns
        columns["q_best"][slots] = np.where(columns["illegal"][slots], q.min(1, keepdims=True), q).max(1)
        columns["q_taken"][slots] = q[np.arange(len(q)), action]


def value_newest_rows(replay: Replay, actor: Actor, valuation: Valuation, lanes: np.ndarray) -> ValuedRows:
    slots = replay.store.newest_slots[lanes]
    output, embedding, _ = actor.look(replay.store.read(slots), lanes)
    return _valued(replay, valuation, slots, output, embedding)


@torch.no_grad()
def value_episode(replay: Replay, learner: Any, ids: np.ndarray, listeners: Sequence[Any]) -> None:
    """An added episode gets what acting along it would have left, recurrent states included."""
    network, windows, store = learner.network, replay.windows, replay.store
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
        for listener in listeners:
            listener.on_rows(_valued(replay, learner.valuation, slots, output[:, 0], embedding[:, 0]))


def _valued(
    replay: Replay, valuation: Valuation, slots: np.ndarray, output: AnyArray, embedding: AnyArray
) -> ValuedRows:
    legal = ~replay.store.columns["illegal"][slots] if replay.masked else None
    return ValuedRows(slots, to_host(valuation.q(output, legal)), embedding)
