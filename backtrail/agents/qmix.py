"""QMIX, VDN and independent Q-learners."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.agents.dqn import STOCHASTIC_EPSILON
from backtrail.agents.team import TeamAgent
from backtrail.base.errors import UsageError, did_you_mean
from backtrail.base.seeding import stream
from backtrail.explorers import ConstantEpsilonGreedy, Explorer
from backtrail.learners.qmix import QmixLearner
from backtrail.nn.device import to_host
from backtrail.nn.members import Members
from backtrail.nn.mixers import MonotonicMixer, NoMixer, SumMixer
from backtrail.nn.teams import QmixNetwork
from backtrail.settings.teams import Layer, QmixSettings, qmix_preset


class QMIX(TeamAgent):
    """A team of Q-learners that share one reward (Rashid et al. 2018). It takes every one of its `settings`.

    `observation_space` and `action_space` are dicts by agent name. `preset`, `explorer`, `optimizer` and
    `lr_scheduler` are as for `DQN`, and so are the parts `sampler`, `auxiliary`, `periodic`, `reward` and `columns`.
    `model` can only be "small". `mixer` may also be "vdn" or "independent". `neighbours` is "all", or a dict from an
    agent's name to the names of those whose observations it reads too.
    """

    name = "qmix"
    settings_type = QmixSettings
    settings: QmixSettings
    network: QmixNetwork

    def q_values(self, batch_obs: object) -> dict[Any, np.ndarray]:
        """Each agent's action values [B, A] of `batch_obs`, from its current states if it acts in B environments."""
        actor = self._actor_in_use
        obs = self._team.encode(self._team.batched(batch_obs, self._expected_status(), None, None), self.t).obs
        if actor is None or actor.lanes != len(obs[0]):
            actor = self._new_actor(len(obs[0]), stream(0), None, "greedy")
        q, _, _ = actor.look(obs)
        return {name: to_host(q)[:, i, : self._team.actions[i].size] for i, name in enumerate(self._team.names)}

    def _resolve(self, given: dict[str, Any]) -> tuple[list[Layer], dict[str, Any]]:
        for name, space in self.action_space.items():
            if not isinstance(space, spaces.Discrete):
                kind = "continuous" if isinstance(space, spaces.Box) else "not Discrete"
                raise UsageError(f"QMIX needs Discrete actions, and those of {name!r} are {kind}: {space}. Use MADDPG.")
        given = {"recurrent": True, **given}
        if isinstance(chosen := given.get("neighbours"), Mapping):
            given["neighbours"] = json.dumps({str(name): sorted(map(str, some)) for name, some in chosen.items()})
        return qmix_preset(self.preset, given["recurrent"] is True), given

    def _make_network(self) -> QmixNetwork:
        settings, team = self.settings, self._team
        count = len(team.names)
        members = Members(
            *(count, team.n_features, settings.hidden_size or 64, team.n_actions),
            shared=settings.share_weights,
            core=settings.core if settings.recurrent else None,
            n_previous=team.n_actions,
            neighbours=_neighbour_lists(settings.neighbours, [str(name) for name in team.names]),
        )
        if settings.mixer != "qmix":
            return QmixNetwork(members, SumMixer() if settings.mixer == "vdn" else NoMixer())
        return QmixNetwork(members, MonotonicMixer(count, team.n_state or count * team.n_features, settings.mixer_size))

    def _usual_explorer(self) -> Explorer:
        return ConstantEpsilonGreedy(STOCHASTIC_EPSILON)

    def _make_learner(self) -> QmixLearner:
        return QmixLearner(self.network, self._gradient_step, self._parts.auxiliary(), self.settings)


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
