"""A sampler and a target that take targets and priorities from backward sweeps, after Daley and Amato 2019."""

from dataclasses import dataclass

import numpy as np
import torch

import backtrail as bt
from backtrail.ops import lambda_returns

AT_ONCE = 128  # observations in one pass of the network
ALPHA, BETA, EPSILON = 0.6, 0.4, 1e-3  # of prioritized replay


@dataclass
class Sweeps(bt.parts.Part):
    """Values `blocks` pieces of `length` steps afresh, and sweeps Peng's Q(λ) back along each.

    It then draws `reuse` times as many steps from them, by their errors, and sweeps again when those are used up. So
    targets take about half of the usual passes of the network.
    """

    lambda_: float = 0.9
    blocks: int = 160
    length: int = 12
    reuse: int = 2

    def attach(self, replay):
        replay.store.add_column("swept", ((), np.float32))
        self.ids, self.weights = np.zeros(0, np.int64), np.zeros(0)

    def __call__(self, replay, count):
        if len(self.ids) < count:
            self.sweep(replay)
        (ids, self.ids), (weights, self.weights) = (np.split(x, [count]) for x in (self.ids, self.weights))
        return ids, weights / weights.mean()

    def sweep(self, replay):
        context, store = self.context, replay.store
        steps = store.read_trajectory(replay.index.sample(self.blocks).starts, self.length)
        q = self.q_at(store, steps.slots)
        discount = context.clock.value(context.settings.gamma) * ~steps.terminal
        goes_on = np.pad(steps.valid[1:], ((0, 1), (0, 0)))
        terms = steps.reward, discount, q[1:].max(-1), self.lambda_ * goes_on
        returns = lambda_returns(*(torch.tensor(x, dtype=torch.float32) for x in terms)).numpy()
        error = np.abs(returns - np.take_along_axis(q[:-1], steps.action[..., None].astype(int), -1)[..., 0])

        ids = store.ids_of(steps.slots[:-1])
        kept = steps.valid & replay.index.are_ready(ids.ravel()).reshape(ids.shape)
        store.columns["swept"][steps.slots[:-1][kept]] = returns[kept]
        priority = (error[kept] + EPSILON) ** ALPHA
        drawn = context.rng.choice(len(priority), self.reuse * len(priority), p=priority / priority.sum())
        self.ids, self.weights = ids[kept][drawn], priority[drawn] ** -BETA

    @torch.no_grad()
    def q_at(self, store, slots):
        """[*slots.shape, actions]"""
        network, flat = self.context.network, slots.ravel()
        pieces = (store.read(flat[first : first + AT_ONCE]) for first in range(0, len(flat), AT_ONCE))
        outputs = [network.step(tuple(map(torch.from_numpy, obs)))[0] for obs in pieces]
        return self.context.valuation.host_q(torch.cat(outputs), None).reshape(*slots.shape, -1)


def swept_target(batch, values):
    returns = batch.at(slice(batch.length), lambda store, slots: store.columns["swept"][slots])
    return bt.parts.Backup(returns, torch.zeros_like(returns), torch.zeros_like(returns))
