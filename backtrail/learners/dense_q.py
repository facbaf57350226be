"""The Q-learner's plain update in NumPy, for networks so small that PyTorch's calls take longer than the arithmetic."""

import math

import numpy as np

from backtrail.kernels.dense import DenseChain, Tape, filled
from backtrail.learners.base import UpdateResult
from backtrail.learners.gradient_step import GradientStep
from backtrail.ops.td import bootstrap_value, td_loss, td_target
from backtrail.replay.batch import Batch
from backtrail.settings.q import QSettings


def dense_update(
    online: DenseChain, target: DenseChain, batch: Batch, settings: QSettings, gradient_step: GradientStep
) -> UpdateResult:
    """What `QLearner.update` does with the scalar head, the n-step target and no other loss."""
    returns, discount, bootstrap_index = [only[0] for only in batch.host_n_step_returns()]
    size, slots, huber = len(returns), batch.steps.slots, settings.loss == "huber"
    rows = np.arange(size)
    slots_t = slots[bootstrap_index, rows]
    x = online.features(batch.store.read(np.concatenate([slots[0], slots_t])))
    tape: Tape = []
    q, embedding = online.run(x if settings.double else x[:size], tape)
    legal_t = ~batch.store.columns["illegal"][slots_t] if batch.masked else None
    v_t = bootstrap_value(target.run(x[size:])[0], q[size:] if settings.double else None, legal_t)
    action = batch.steps.action[0]
    q_tm1, q_target = q[rows, action], td_target(returns, discount, v_t)

    ones = filled((size,), 1)  # a product with these is a sum, in less time
    loss_weight = filled((size,), 1 / size) if batch.weights is None else batch.weights / np.float32(size)
    td_error = q_tm1 - q_target
    loss, priority = float(td_loss(q_tm1, q_target, huber).dot(loss_weight)), abs(td_error)
    grad = np.zeros((size, q.shape[1]), np.float32)
    grad[rows, action] = loss_weight * (np.copysign(np.minimum(priority, ones), td_error) if huber else td_error)
    grad_norm = online.backward(tape, grad)
    grad_norm = float(gradient_step(batch.t, grad_norm if math.isfinite(loss) else math.nan))
    statistics = dict(
        average_q=float(q_tm1.dot(ones)) / size, average_loss=loss, td_error_abs=float(priority.dot(ones)) / size
    )
    return UpdateResult(
        batch.t, batch, loss, grad_norm, statistics, td_error[None], priority[None], embedding[None, :size]
    )
