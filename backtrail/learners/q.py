"""The one Q-learner: n-step, double or not, on transitions or on recurrent windows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.learners.stepper import with_compilation
from backtrail.learners.target import frozen_copy
from backtrail.learners.unroll import burn_in, inputs_at
from backtrail.nn.cores import Previous
from backtrail.nn.dense import DenseChain, Tape
from backtrail.nn.device import Download, upload
from backtrail.nn.network import Network, Obs
from backtrail.ops.returns import n_step_returns
from backtrail.ops.td import action_gap, bootstrap_value, td_loss, td_target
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
    landing_slots: np.ndarray


def targets_of(windows: Windows, starts: np.ndarray, gamma: float, absolute: bool = False) -> Targets:
    """With `absolute`, the returns are those of the rewards' sizes."""
    steps, n = windows.store.follow(starts, windows.span), windows.n_step
    length = 1 if windows.length == 1 else int(steps.valid[: windows.length].any(1).sum())
    reward, terminal, valid = (
        steps.reward[: length + n - 1],
        steps.terminal[: length + n - 1],
        steps.valid[: length + n - 1],
    )
    returns, discount, landing = n_step_returns(np.abs(reward) if absolute else reward, terminal, valid, gamma, n)
    if length > 1:
        landing += np.arange(length)[:, None]
    landing_slots = steps.slots[landing, np.arange(len(starts))]
    action = steps.action[:length].astype(np.int64)
    return Targets(steps.slots[: length + n], valid[:length], action, returns, discount, landing, landing_slots)


class Batch(NamedTuple):
    """One minibatch. For transitions, only the first and the bootstrap observations are ever read."""

    starts: np.ndarray
    targets: Targets
    share: np.ndarray  # [T, B]: each step's weight in the loss
    legal: np.ndarray | None  # [2, T, B, A]: at the steps themselves, and at their bootstrap rows
    obs_tm1: Any = None
    obs_t: Any = None
    q_t: Any = None  # the target network's values of `obs_t`


class Lesson(NamedTuple):
    """What an update found. On a GPU it may still be on its way."""

    batch: Batch
    loss: Download
    q: Download  # [T, B], of the actions taken
    error: Download
    embedding: Download | None
    gradient_norm: float | None = None


class QLearner:
    def __init__(self, network: Network, settings: QSettings, device: torch.device) -> None:
        self.network, self.settings, self.device = network, settings, device
        self.target = frozen_copy(network)
        compiled = settings.optimization.compile
        self._step = with_compilation(network.step) if compiled else network.step
        self._loss = with_compilation(self._td_loss) if compiled else self._td_loss

    def batches(
        self, windows: Windows, starts: np.ndarray, weights: np.ndarray | None, masked: bool
    ) -> Iterator[Batch]:
        """`starts` may hold several minibatches of transitions, which then share one pass of the target network."""
        store, size = windows.store, self.settings.minibatch_size
        targets = targets_of(windows, starts, self.settings.gamma)
        both = [targets.slots[: len(targets.valid)], targets.landing_slots]
        legal = ~store.columns["illegal"][np.stack(both)] if masked else None
        share = targets.valid * np.float32(1 / (np.count_nonzero(targets.valid) if windows.state_size else size))
        if weights is not None:
            share *= weights
        if windows.state_size:
            yield Batch(starts, targets, share, legal)
            return
        obs_tm1, obs_t = store.read(targets.slots[0]), store.read(targets.landing_slots[0])
        q_t = self.target.infer(obs_t, self.device)[0]
        for first in range(0, len(starts), size):
            part = slice(first, first + size)
            yield Batch(
                starts[part],
                Targets(*[array[:, part] for array in targets]),
                share[:, part],
                None if legal is None else legal[:, :, part],
                [x[part] for x in obs_tm1],
                [x[part] for x in obs_t],
                q_t[part],
            )

    def backward(self, windows: Windows, batch: Batch) -> Lesson:
        """Leave the gradients of the loss on this batch, a weighted mean over its valid steps."""
        dense, device, targets = self.network.dense, self.device, batch.targets
        if (
            dense is not None
            and dense.is_usable()
            and not (self.settings.value_rescaling or self.settings.advantage_learning)
        ):
            return self._dense_backward(dense, batch)
        values = self._window_values(windows, batch) if windows.state_size else self._transition_values(batch)
        legal = None if batch.legal is None else upload(batch.legal, device)
        arrays = [upload(array, device) for array in (targets.action, targets.returns, targets.discount, batch.share)]
        loss, q, error = self._loss(*values[1:], legal, *arrays)
        loss.backward()
        embedding = Download(values[0]) if self.settings.memory_weight else None
        return Lesson(batch, Download(loss), Download(q), Download(error), embedding)

    def _td_loss(
        self,
        q_tm1: Tensor,
        q_t: Tensor,
        selector_t: Tensor | None,
        legal: Tensor | None,
        a_tm1: Tensor,
        returns: Tensor,
        discount: Tensor,
        share: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        taken = q_tm1.gather(-1, a_tm1[..., None])[..., 0]
        legal_tm1, legal_t = (None, None) if legal is None else legal
        v_t = bootstrap_value(q_t, selector_t, legal_t)
        target = td_target(returns, discount, v_t, self.settings.value_rescaling)
        if share_of_gap := self.settings.advantage_learning:
            target = target - share_of_gap * action_gap(q_tm1.detach(), taken.detach(), legal_tm1)
        loss = (td_loss(taken, target, self.settings.loss == "huber") * share).sum()
        return loss, taken.detach(), taken.detach() - target

    def _dense_backward(self, dense: DenseChain, batch: Batch) -> Lesson:
        """`_td_loss` and its gradient, written out for a network that runs in NumPy."""
        targets, q_t, share = batch.targets, np.asarray(batch.q_t), batch.share[0]
        scores = dense.forward(batch.obs_t)[0] if self.settings.double else q_t
        if batch.legal is not None:
            scores = np.where(batch.legal[1, 0], scores, -np.inf)
        rows, action = np.arange(len(q_t)), targets.action[0]
        tape: Tape = []
        q_tm1, embedding = dense.forward(batch.obs_tm1, tape)
        taken = q_tm1[rows, action]
        error = taken - (targets.returns[0] + targets.discount[0] * q_t[rows, scores.argmax(1)])
        slope = np.minimum(np.maximum(error, -1), 1) if self.settings.loss == "huber" else error
        grad = np.zeros(q_tm1.shape, np.float32)
        grad[rows, action] = weighted = slope * share
        loss = weighted.dot(error - 0.5 * slope)
        found = [Download(array) for array in (loss, taken[None], error[None], embedding[None])]
        return Lesson(batch, found[0], found[1], found[2], found[3], dense.backward(tape, grad))

    def _transition_values(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The embedding and Q at the start, the target network's Q at the bootstrap row, and double Q's selector."""
        network, device = self.network, self.device
        selector_t = upload(network.infer(batch.obs_t, device)[0], device)[None] if self.settings.double else None
        network.set_training(True)
        q_tm1, embedding = self._step(tuple([upload(x, device) for x in batch.obs_tm1]))
        return embedding[None], q_tm1[None], upload(batch.q_t, device)[None], selector_t

    def _window_values(self, windows: Windows, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        network, targets, device, selector_t = self.network, batch.targets, self.device, None
        length, last = len(targets.valid), int(targets.landing[targets.valid].max())
        network.set_training(False)
        state, target_state = burn_in(windows, batch.starts, [network, self.target], device)
        obs, previous = inputs_at(windows.store, targets.slots[: last + 1], network, device)
        landing = upload(np.minimum(targets.landing, last), device), torch.arange(len(batch.starts), device=device)
        with torch.no_grad():
            q_t = self.target(obs, target_state, previous)[0][landing]
        network.set_training(True)
        q_tm1, embedding, state = network(*_cut(obs, state, previous, slice(length)))
        if self.settings.double:  # the window's own values serve again: only the rows after it are new
            network.set_training(False)
            with torch.no_grad():
                selector_t = torch.cat([q_tm1, network(*_cut(obs, state, previous, slice(length, None)))[0]])[landing]
        return embedding, q_tm1, q_t, selector_t


def _cut(obs: Obs, state: Tensor, previous: Previous | None, time: slice) -> tuple[Obs, Tensor, Previous | None]:
    return tuple(x[time] for x in obs), state, previous and (previous[0][time], previous[1][time])
