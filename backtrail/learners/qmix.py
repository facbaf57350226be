"""The learner of QMIX, VDN and independent Q-learners."""

from collections.abc import Mapping

import torch

from backtrail.compat.pettingzoo import ACTING, GONE
from backtrail.learners.base import Auxiliary
from backtrail.learners.compilation import compiled
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.teams import TeamBatch, TeamLearner, TeamLosses
from backtrail.nn.teams import QmixNetwork
from backtrail.ops.td import bootstrap_value
from backtrail.settings.teams import QmixSettings


class QmixLearner(TeamLearner):
    statistic_names = ("loss", "grad_norm", "td_error_abs", "q_taken_mean", "target_mean", "dormant_share")
    first_statistics, td_loss_name = 5, "loss"
    network: QmixNetwork
    target_network: QmixNetwork

    def __init__(
        self,
        network: QmixNetwork,
        gradient_step: GradientStep,
        auxiliary: Mapping[str, Auxiliary],
        settings: QmixSettings,
    ) -> None:
        super().__init__(network, gradient_step, auxiliary, settings)
        self.double, self.pooled = settings.double, settings.mixer != "independent"
        self._unroll = compiled(network.__call__, settings.optimization.compile)

    def losses(self, team: TeamBatch) -> TeamLosses:
        """An agent that has left adds 0 to the mixer."""
        (features, status), length = team.obs, len(team.valid)
        state = team.global_state if team.global_state.shape[-1] else features.flatten(2)
        acting = status == ACTING
        q, _, _ = self._unroll(team.obs, team.state, team.previous)
        q_taken = self.network.mixer((q[:length] * team.action).sum(-1) * acting[:length], state[:length])
        with torch.no_grad():
            q_t, _, _ = self.target_network(team.obs, team.target_state, team.previous)
            # The team goes on without an agent that was truncated early, so only that agent's own value outlives it.
            counted = (status != GONE) & (acting | ~acting.any(-1, keepdim=True) | (not self.pooled))
            v_t = bootstrap_value(q_t, q if self.double else None, team.legal) * counted
            return TeamLosses(q_taken, team.targets(self.target_network.mixer(v_t, state)), {})
