"""MADDPG."""

from typing import Any

import numpy as np

from backtrail.agents.building import as_explorer
from backtrail.agents.team import TeamAgent
from backtrail.base.errors import UsageError
from backtrail.explorers import AdditiveGaussian, Boltzmann, Explorer
from backtrail.learners.maddpg import MaddpgLearner
from backtrail.nn.device import upload
from backtrail.nn.members import Members
from backtrail.nn.teams import MaddpgNetwork
from backtrail.settings.teams import Layer, MaddpgSettings, maddpg_preset

NOISE = 0.2  # on continuous actions, which span [−1, 1] here


class MADDPG(TeamAgent):
    """An actor for each agent, and a critic that sees the whole team (Lowe et al. 2017).

    Its `observation_space`, `action_space`, `preset`, `model`, `optimizer`, `lr_scheduler` and parts are as QMIX's, and
    it takes every one of its `settings`. Choices are explored by sampling and Boxes by Gaussian noise. `explorer`
    replaces whichever of the two is of its kind.
    """

    name = "maddpg"
    settings_type = MaddpgSettings
    settings: MaddpgSettings
    network: MaddpgNetwork

    def _make_learner(self) -> MaddpgLearner:
        marks = (upload(x, self.device) for x in (self._team.choices, self._team.box, self._modelled()))
        shared = self.network, self._gradient_step, self._parts.auxiliary(), self.settings, self._sampler_rng
        return MaddpgLearner(*shared, *marks)

    def _acting_statistics(self) -> list[tuple[str, float]]:
        return []

    def _resolve(self, given: dict[str, Any]) -> tuple[list[Layer], dict[str, Any]]:
        both = dict.fromkeys(("recurrent_actor", "recurrent_critic"), given.get("recurrent", False))
        given = {**both, **given}
        given["recurrent"] = given["recurrent_actor"] or given["recurrent_critic"]
        if isinstance(given.get("model_keys"), list | tuple | set):
            given["model_keys"] = ",".join(sorted(given["model_keys"]))
        return maddpg_preset(self.preset, given["recurrent"] is True), given

    def _make_network(self) -> MaddpgNetwork:
        settings, team = self.settings, self._team
        count, n_in, n_out, size = len(team.names), team.n_features, team.n_actions, settings.hidden_size or 64
        if settings.model_others and count < 2:
            raise UsageError("model_others=True needs a team of two or more. Leave it out.")
        as_actor: dict[str, Any] = dict(core=settings.core if settings.recurrent_actor else None, n_previous=n_out)
        actors = Members(count, n_in, size, n_out, shared=settings.share_weights, **as_actor)
        memories = models = None
        if settings.recurrent_critic:
            memories = Members(
                count, count * n_in, size, size, core=settings.core, n_previous=count * n_out, head_gain=1
            )
        critics = Members(count, count * (n_in + n_out) + team.n_state + (size if memories else 0), 2 * size, 1)
        if settings.model_others:
            models = Members(count * (count - 1), n_in, size, 2 * n_out, **as_actor)
        return MaddpgNetwork(actors, critics, memories, models, settings.critic_lr_ratio)

    def _modelled(self) -> np.ndarray:
        if self.settings.model_keys is None:
            return self._team.exists
        keys, marks = {key.strip() for key in self.settings.model_keys.split(",")}, np.zeros_like(self._team.exists)
        parts = [(agent, part) for agent, layout in enumerate(self._team.actions) for part in layout.parts if part.path]
        known = sorted({str(part.path[0]) for _, part in parts})
        if unknown := sorted(keys - set(known)):
            raise UsageError(f"model_keys names {unknown[0]!r}, but the agents' Dict actions have the keys {known}.")
        for agent, part in parts:
            marks[agent, part.where] = str(part.path[0]) in keys
        return marks

    def _as_explorer(self, explorer: object) -> Explorer:
        team = self._team
        return as_explorer(explorer, None if team.box.any() and len(team.choices) else bool(team.box.any()))

    def _usual_explorer(self) -> Explorer:
        return AdditiveGaussian(NOISE) if self._team.box.any() else Boltzmann(1.0)

    def _explorers(self, explorer: Explorer) -> tuple[Explorer, Explorer]:
        return (Boltzmann(1.0), explorer) if explorer.continuous else (explorer, AdditiveGaussian(NOISE))
