"""A minibatch of a team's windows, with its n-step returns."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.compat.pettingzoo import ACTING, GONE
from backtrail.learners.unroll import burn_in, inputs_at
from backtrail.nn.cores import Previous
from backtrail.nn.device import upload
from backtrail.nn.network import Network, Obs
from backtrail.ops.returns import n_step_returns
from backtrail.replay.windows import Windows


class TeamBatch(NamedTuple):
    """T trained steps, and the R ≥ T rows that they need. M is 1 where one value serves the team, and otherwise N."""

    obs: Obs  # features [R, B, N, D] and status [R, B, N]
    previous: Previous | None
    global_state: Tensor  # [R, B, S]
    legal: Tensor  # [R, B, N, K]
    action: Tensor  # [T, B, N, K]
    valid: Tensor  # [T, B, M], and so are the next three
    returns: Tensor
    discount: Tensor
    landing: Tensor  # each step's bootstrap row
    states: list[Tensor]  # of the online and the target network before the first row; they carry no gradient

    def trained_rows(self) -> tuple[Obs, Tensor, Previous | None]:
        """The online network's arguments."""
        length, previous = len(self.valid), self.previous
        return (
            tuple(x[:length] for x in self.obs),
            self.states[0],
            previous and (previous[0][:length], previous[1][:length]),
        )

    def targets(self, values: Tensor) -> Tensor:
        """`R + γ^k v`, from the values [R, B, M] of all rows."""
        return torch.addcmul(self.returns, self.discount, values.gather(0, self.landing))

    def mean(self, values: Tensor) -> Tensor:
        """Over the valid steps. Padding counts for nothing, whatever it holds."""
        return values.masked_fill(~self.valid, 0).sum() / self.valid.sum()


def team_batch(
    windows: Windows,
    starts: np.ndarray,
    gamma: float,
    networks: list[Network],
    pooled: bool,
    shared_reward: bool = False,
) -> TeamBatch:
    """`pooled` gives the returns of the team as one. Otherwise each agent has its own, which end when it leaves."""
    store, n, device = windows.store, windows.n_step, next(networks[0].parameters()).device
    steps = store.follow(starts, windows.span)
    length = int(steps.valid[: windows.length].any(1).sum())
    slots, span = steps.slots[: length + n], slice(length + n - 1)
    reward, terminal, valid = steps.reward[span], steps.terminal[span, :, None], steps.valid[span, :, None]
    if pooled or shared_reward:
        reward = reward.sum(-1, keepdims=True)
    if not pooled:
        status = store.obs[1].read(slots)
        terminal, valid = terminal | (status[1:] == GONE), valid & (status[:-1] == ACTING)
    flat = (np.broadcast_to(x, valid.shape).reshape(len(valid), -1) for x in (reward, terminal, valid))
    reward, terminal, counted = flat
    returns, discount, k = (
        x.reshape(length, *valid.shape[1:]) for x in n_step_returns(reward, terminal, counted, gamma, n)
    )
    landing = k + np.arange(length)[:, None, None]
    slots = slots[: landing.max() + 1]
    arrays = (store.columns["state"][slots], store.columns["legal"][slots], steps.action[:length], valid[:length])
    states = burn_in(windows, starts, networks, device) if windows.state_size else None
    return TeamBatch._make(
        (
            *inputs_at(store, slots, networks[0], device),
            *(upload(x, device) for x in (*arrays, returns, discount, landing)),
            states or [torch.zeros(len(starts), 0, device=device)] * 2,
        )
    )
