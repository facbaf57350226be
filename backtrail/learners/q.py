"""The one Q-learner: n-step, double or not, on transitions or on recurrent windows."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.learners.stepper import Stepper, with_compilation
from backtrail.learners.unroll import burn_in, inputs_at
from backtrail.nn.cores import Previous
from backtrail.nn.device import Download, upload
from backtrail.nn.network import Network, Obs
from backtrail.ops.returns import n_step_returns
from backtrail.ops.td import bootstrap_value, td_loss, td_target
from backtrail.replay.windows import Windows
from backtrail.settings.q import QSettings


class Targets(NamedTuple):
    """What the store says about B windows of T steps. All are [T, B], but for `slots`."""

    slots: np.ndarray  # [T + n, B]: the windows' rows, and those that they bootstrap from
    valid: np.ndarray
    action: np.ndarray
    returns: np.ndarray
    discount: np.ndarray
    landing: np.ndarray  # the index into `slots` of each step's bootstrap row

    @property
    def landing_slots(self) -> np.ndarray:
        return self.slots[self.landing, np.arange(self.slots.shape[1])]


def targets_of(windows: Windows, starts: np.ndarray, gamma: float, absolute: bool = False) -> Targets:
    """With `absolute`, the returns are those of the rewards' sizes."""
    steps, n = windows.store.follow(starts, windows.span), windows.n_step
    length = 1 if windows.length == 1 else int(steps.valid[: windows.length].any(1).sum())
    reward, terminal, valid = (array[: length + n - 1] for array in (steps.reward, steps.terminal, steps.valid))
    returns, discount, k = n_step_returns(np.abs(reward) if absolute else reward, terminal, valid, gamma, n)
    landing = np.arange(length)[:, None] + k
    return Targets(steps.slots[: length + n], valid[:length], steps.action[:length], returns, discount, landing)


class Lesson(NamedTuple):
    """What an update found. On a GPU it may still be on its way."""

    starts: np.ndarray
    targets: Targets
    loss: Download
    q_and_target: Download  # [2, T, B]
    embedding: Download | None


class QLearner:
    def __init__(self, network: Network, stepper: Stepper, settings: QSettings, device: torch.device) -> None:
        self.network, self.stepper, self.settings, self.device = network, stepper, settings, device
        self.target = copy.deepcopy(network).requires_grad_(False).eval()
        for module in self.target.modules():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()  # cuDNN wants them in one block again after the copy
        self._loss = with_compilation(self._td_loss) if settings.optimization.compile else self._td_loss

    def backward(self, windows: Windows, starts: np.ndarray, weights: np.ndarray | None, masked: bool) -> Lesson:
        """Leave the gradients of the loss on these windows, a weighted mean over their valid steps."""
        targets, device = targets_of(windows, starts, self.settings.gamma), self.device
        share = targets.valid * np.float32(1 / np.count_nonzero(targets.valid))
        if weights is not None:
            share *= weights
        legal = upload(~windows.store.columns["illegal"][targets.landing_slots], device) if masked else None
        values = self._window_values if self.network.state_size else self._transition_values
        q_tm1, embedding, q_t, selector_t = values(windows, starts, targets)
        arrays = (targets.action.astype(np.int64), targets.returns, targets.discount, share)
        loss, q_and_target = self._loss(q_tm1, q_t, selector_t, legal, *[upload(array, device) for array in arrays])
        loss.backward()
        remembered = Download(embedding) if self.settings.memory_weight else None
        return Lesson(starts, targets, Download(loss), Download(q_and_target), remembered)

    def _td_loss(
        self,
        q_tm1: Tensor,
        q_t: Tensor,
        selector_t: Tensor | None,
        legal_t: Tensor | None,
        a_tm1: Tensor,
        returns: Tensor,
        discount: Tensor,
        share: Tensor,
    ) -> tuple[Tensor, Tensor]:
        taken = q_tm1.gather(-1, a_tm1[..., None])[..., 0]
        v_t = bootstrap_value(q_t, selector_t, legal_t)
        target = td_target(returns, discount, v_t, self.settings.value_rescaling)
        loss = (td_loss(taken, target, self.settings.loss == "huber") * share).sum()
        return loss, torch.stack([taken.detach(), target])

    def _transition_values(
        self, windows: Windows, starts: np.ndarray, targets: Targets
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Only a transition's first and last observations matter, so those between are never read."""
        network, selector_t = self.network, None
        obs, _ = inputs_at(
            windows.store, np.concatenate([targets.slots[:1], targets.landing_slots]), network, self.device
        )
        obs_tm1, obs_t = tuple([x[0] for x in obs]), tuple([x[1] for x in obs])
        with torch.no_grad():
            q_t = self.target.step(obs_t)[0][None]
            if self.settings.double:
                network.set_training(False)
                selector_t = network.step(obs_t)[0][None]
        network.set_training(True)
        q_tm1, embedding = network.step(obs_tm1)
        return q_tm1[None], embedding[None], q_t, selector_t

    def _window_values(
        self, windows: Windows, starts: np.ndarray, targets: Targets
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        network, length, selector_t = self.network, len(targets.valid), None
        network.set_training(False)
        state, target_state = burn_in(windows, starts, [network, self.target], self.device)
        last = int(targets.landing[targets.valid].max())
        obs, previous = inputs_at(windows.store, targets.slots[: last + 1], network, self.device)
        landing = upload(np.minimum(targets.landing, last), self.device), torch.arange(len(starts), device=self.device)
        network.set_training(True)
        q_tm1, embedding, state = network(*_cut(obs, state, previous, slice(length)))
        with torch.no_grad():
            q_t = self.target(obs, target_state, previous)[0][landing]
            if self.settings.double:  # the window's own values serve again: only the rows after it are new
                network.set_training(False)
                selector_t = torch.cat([q_tm1, network(*_cut(obs, state, previous, slice(length, None)))[0]])[landing]
        return q_tm1, embedding, q_t, selector_t

    @torch.no_grad()
    def sync_target(self, tau: float = 1.0) -> None:
        """Move the target network, buffers included, this share of the way to the online one."""
        ours, theirs = ([*network.parameters(), *network.buffers()] for network in (self.target, self.network))
        for target, online in zip(ours, theirs):
            if tau < 1 and target.is_floating_point():
                target.lerp_(online, tau)
            else:
                target.copy_(online)


def _cut(obs: Obs, state: Tensor, previous: Previous | None, time: slice) -> tuple[Obs, Tensor, Previous | None]:
    return tuple(x[time] for x in obs), state, previous and (previous[0][time], previous[1][time])
