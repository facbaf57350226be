"""Novelty within the episode (Zhang et al. 2021), for partial views of a layout that is new each time."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful
from backtrail.learners.part import Context
from backtrail.learners.values import Values
from backtrail.nn.device import to_host, upload
from backtrail.ops.scan import lambda_returns
from backtrail.ops.td import bootstrap_value, select
from backtrail.planning.planner import Situation
from backtrail.planning.routes import Routes, keys_of
from backtrail.replay.batch import Batch
from backtrail.replay.store import Store

GAMMA, LAMBDA = 0.9, 0.8  # of the new views that lie ahead
LEAST_LOSS = 1e-3


class EpisodicNovelty(Stateful):
    """A `layer` on the network's embedding learns how many views each action leads to that the episode has not had.

    No graph of such views outlasts its episode, but the skill of finding new ones does. The values of the rewards are
    learned apart, so the `bonus` changes only what is tried. It is idle until some view has come twice.
    """

    state_fields = ("routes",)

    def __init__(self, context: Context, n_actions: int, bonus: float) -> None:
        self.context, self.n_actions, self.bonus = context, n_actions, bonus
        self.layer, self.routes = nn.Linear(context.embedding_size, n_actions), Routes("view_key")

    @property
    def is_on(self) -> bool:
        return self.routes.has_met_loops

    def attach(self, store: Store) -> None:
        self.store = store
        store.add_column("view_key", ((), np.int64))
        store.add_column("is_new_view", ((), np.float32))
        self.routes.attach(store)

    def add_rows(self, slots: np.ndarray, obs: Arrays) -> None:
        store = self.store
        store.columns["view_key"][slots] = keys_of(obs)
        is_known = self.routes.tries(slots, self.n_actions).any(1)
        store.columns["is_new_view"][slots] = ~is_known
        self.routes.has_met_loops |= bool(is_known.any())
        before = (slots - store.lanes) % store.size
        self.routes.mark(before[(store.age[slots] > 0) & (store.reward[before] > 0)])

    @torch.no_grad()
    def values(self, situation: Situation) -> np.ndarray | None:
        if not self.is_on:
            return None
        novelty = to_host(self.layer(upload(situation.embedding, self.context.device)))
        return situation.q + np.float32(self.bonus * self.context.network.units.reward_scale) * novelty

    def loss(self, batch: Batch, values: Values) -> Tensor:
        """Divided by its own size, so that it shapes the network's features as much as the values' losses do."""
        trained, later = slice(batch.length), slice(1, batch.length + 1)
        with torch.no_grad():
            there = values.online_at(later)
            ahead = bootstrap_value(self.layer(there.embedding), None, there.legal)
            is_new = batch.at(later, lambda store, slots: store.columns["is_new_view"][slots])
            goes_on = functional.pad(batch.valid[trained][1:], (0, 0, 0, 1))
            target = lambda_returns(is_new, GAMMA * ~batch.terminal[trained], ahead, LAMBDA * goes_on)
        loss = batch.mean((select(self.layer(values.online.embedding), values.actions_taken()) - target).square())
        return loss / (loss.detach() + LEAST_LOSS)
