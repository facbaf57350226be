"""QMIX (Rashid et al. 2018). Each agent has action values, and a monotonic mixer makes the team's value of them:

    Q_team = mixer(Q_1(o_1, a_1), …, Q_N(o_N, a_N); state)

That is trained as DQN's Q is. settings/teams.py says what each setting means.
"""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces

from backtrail.agents.building import Blueprint
from backtrail.agents.dqn import STOCHASTIC_EPSILON
from backtrail.agents.team import TeamAgent, build_team
from backtrail.base.errors import UsageError, did_you_mean
from backtrail.base.seeding import stream
from backtrail.compat.pettingzoo import ACTING, GONE
from backtrail.explorers import ConstantEpsilonGreedy
from backtrail.learners.base import LearnerParts
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.results import Loss
from backtrail.learners.teams import TeamBatch, TeamLearner
from backtrail.loops.off_policy import OffPolicyLoop
from backtrail.loops.team_layout import TeamLayout
from backtrail.nn.cores import Kind
from backtrail.nn.device import to_host
from backtrail.nn.members import Members
from backtrail.nn.mixers import MonotonicMixer, NoMixer, SumMixer
from backtrail.nn.teams import QmixNetwork
from backtrail.ops.td import bootstrap_value
from backtrail.settings.resolution import ON_A_TAPE, PUBLISHED, Resolved, Table, Task, resolve
from backtrail.settings.teams import QmixSettings

EVERY_PRESET = {
    "explorer": "LinearDecayEpsilonGreedy(1.0, 0.05, 50_000)",
    "share_weights": True,
    "hidden_size": 64,
    "loss": "squared",
    "burn_in": 0,
}
QUICK = EVERY_PRESET | {
    "gamma": 0.8,
    "lr": 2e-3,
    "minibatch_size": 256,
    "update_interval": 32,
    "target_update_interval": 640,
    "replay_capacity": 200_000,
    "replay_start_size": 500,
    "optimization.final_lr_ratio": 0.05,
    "optimization.lr_decay_steps": 200_000,
}  # fmt: skip
# Rashid et al. 2018, with its episodes counted as 60 steps.
PAPER = EVERY_PRESET | PUBLISHED | {
    "core": "gru",
    "sequence_length": 60,
    "update_interval": 60,
    "target_update_interval": 12_000,
    "replay_capacity": 300_000,
    "replay_start_size": 2000,
    "double": False,
    "optimization.algorithm": "rmsprop_torch",
}  # fmt: skip
# By preset: the feed-forward agents' table, and the recurrent ones', whose minibatch counts windows.
PRESETS = {"quick": (QUICK, QUICK | ON_A_TAPE | {"tape_length": 256}), "paper": (PAPER, PAPER)}


def resolve_qmix(agent: Table, preset: str, task: Task, given: Mapping[str, Any]) -> Resolved:
    if isinstance(chosen := given.get("neighbours"), Mapping):
        given = {**given, "neighbours": json.dumps({str(a): sorted(map(str, some)) for a, some in chosen.items()})}
    recurrent = {**agent.values, **given}["recurrent"] is True
    table = Table(f"{preset} {'recurrent ' * recurrent}qmix", PRESETS[preset][recurrent])
    return resolve(QmixSettings, [table, agent], given)


class QmixLearner(TeamLearner):
    statistic_names = ("loss", "grad_norm", "td_error_abs", "q_taken_mean", "target_mean", "dormant_share")
    first_statistics, td_loss_name = 5, "loss"
    network: QmixNetwork
    target_network: QmixNetwork

    def __init__(
        self, network: QmixNetwork, gradient_step: GradientStep, parts: LearnerParts, settings: QmixSettings
    ) -> None:
        super().__init__(network, gradient_step, parts, settings)
        self.double, self.pooled = settings.double, settings.mixer != "independent"

    def loss(self, team: TeamBatch) -> Loss:
        """An agent that has left adds 0 to the mixer."""
        (_, status), length, network = team.obs, len(team.valid), self.network
        state = network.global_state(team.global_state)
        state = state if state.shape[-1] else network.features(team.obs).flatten(2)
        acting = status == ACTING
        q, _, _ = network(team.obs, team.state, team.previous)
        q_taken = network.mixer((q[:length] * team.action).sum(-1) * acting[:length], state[:length])
        with torch.no_grad():
            q_t, _, _ = self.target_network(team.obs, team.target_state, team.previous)
            # The team goes on without an agent that was truncated early, so only that agent's own value outlives it.
            counted = (status != GONE) & (acting | ~acting.any(-1, keepdim=True) | (not self.pooled))
            v_t = bootstrap_value(q_t, q if self.double else None, team.legal) * counted
            targets = team.targets(self.target_network.mixer(v_t, state))
        return self.td_loss(team, q_taken, targets)


def build_qmix(plan: Blueprint) -> OffPolicyLoop:
    for name, space in plan.action_space.items():
        if not isinstance(space, spaces.Discrete):
            kind = "continuous" if isinstance(space, spaces.Box) else "not Discrete"
            raise UsageError(f"QMIX needs Discrete actions, and those of {name!r} are {kind}: {space}. Use MADDPG.")
    return build_team(
        plan, _network, lambda *given: QmixLearner(*given[:4]), lambda _: ConstantEpsilonGreedy(STOCHASTIC_EPSILON)
    )


class QMIX(TeamAgent):
    """A team of Q-learners that share one reward (Rashid et al. 2018). It takes every one of its `settings`.

    `observation_space` and `action_space` are dicts by agent name. `preset`, `explorer`, `optimizer` and
    `lr_scheduler` are as for `DQN`, and so are the parts `sampler`, `auxiliary`, `periodic`, `reward` and `columns`.
    `model` can only be "small". `mixer` may also be "vdn" or "independent". `neighbours` is "all", or a dict from an
    agent's name to the names of those whose observations it reads too.
    """

    name, settings_type = "qmix", QmixSettings
    defaults: ClassVar[dict[str, Any]] = {"recurrent": True}
    resolve, build = staticmethod(resolve_qmix), staticmethod(build_qmix)

    def q_values(self, batch_obs: object) -> dict[Any, np.ndarray]:
        """Each agent's action values [B, A] of `batch_obs`, from its current states if it acts in B environments."""
        actor, team = self.actor_in_use, self.loop.codec
        obs = team.encode(team.batched(batch_obs, self._expected_status(), None, None), self.t).obs
        if actor is None or actor.lanes != len(obs[0]):
            actor = self.loop.new_actor(len(obs[0]), stream(0), None, "greedy")
        q = to_host(actor.look(obs)[0]) * self.network.units.reward_scale
        return {name: q[:, i, : team.actions[i].size] for i, name in enumerate(team.names)}


def _network(settings: QmixSettings, team: TeamLayout, core: Kind) -> QmixNetwork:
    count = len(team.names)
    members = Members(
        count,
        team.n_features,
        settings.hidden_size or 64,
        team.n_actions,
        shared=settings.share_weights,
        core=core if settings.recurrent else None,
        n_previous=team.n_actions,
        neighbours=_neighbour_lists(settings.neighbours, [str(name) for name in team.names]),
        head_gain=0.01 if settings.small_outputs else 1,
    )
    if settings.mixer != "qmix":
        return QmixNetwork(members, SumMixer() if settings.mixer == "vdn" else NoMixer())
    return QmixNetwork(members, MonotonicMixer(count, team.n_state or count * team.n_features, settings.mixer_size))


def _neighbour_lists(text: str | None, names: list[str]) -> list[list[int]] | None:
    if text is None or text == "all":
        return [[j for j in range(len(names)) if j != i] for i in range(len(names))] if text else None
    try:
        chosen = {name: list(some) for name, some in json.loads(text).items()}
    except (ValueError, AttributeError, TypeError):
        raise UsageError(
            f'neighbours must be all, or a dict such as {{"{names[0]}": ["{names[-1]}"]}}, not {text!r}.'
        ) from None
    if unknown := [name for key, some in chosen.items() for name in (key, *some) if name not in names]:
        name = unknown[0]
        raise UsageError(f"neighbours names {name!r}, but the agents are {names}.{did_you_mean(str(name), names)}")
    return [sorted({names.index(other) for other in chosen.get(name, ())}) for name in names]
