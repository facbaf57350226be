"""The loss of QMIX, VDN and independent Q-learners."""

import torch
from torch import Tensor

from backtrail.compat.pettingzoo import ACTING, GONE
from backtrail.learners.team_batch import TeamBatch
from backtrail.nn.teams import QmixNetwork
from backtrail.ops.td import bootstrap_value, td_loss
from backtrail.settings.teams import QmixSettings


def qmix_loss(batch: TeamBatch, network: QmixNetwork, target: QmixNetwork, settings: QmixSettings) -> dict[str, Tensor]:
    """The loss, with its gradient, and statistics. An agent that has left adds 0 to the mixer."""
    (features, status), length = batch.obs, len(batch.valid)
    state = batch.global_state if batch.global_state.shape[-1] else features.flatten(2)
    acting = status == ACTING
    q = network(batch.obs, batch.states[0], batch.previous)[0]
    q_taken = network.mixer((q[:length] * batch.action).sum(-1) * acting[:length], state[:length])
    with torch.no_grad():
        q_t = target(batch.obs, batch.states[1], batch.previous)[0]
        # The team goes on without an agent that was truncated early, so only that agent's own value outlives it.
        counted = (status != GONE) & (acting | ~acting.any(-1, keepdim=True) | (settings.mixer == "independent"))
        v_t = bootstrap_value(q_t, q if settings.double else None, batch.legal) * counted
        targets = batch.targets(target.mixer(v_t, state))
    return {
        "loss": batch.mean(td_loss(q_taken, targets, settings.loss == "huber")),
        "td_error_abs": batch.mean((q_taken.detach() - targets).abs()),
        "q_taken_mean": batch.mean(q_taken.detach()),
        "target_mean": batch.mean(targets),
    }
