"""MADDPG."""

from typing import Any

import numpy as np
from torch import Tensor

from backtrail.agents.building import as_explorer
from backtrail.agents.team import TeamActor, TeamAgent
from backtrail.base.errors import UsageError
from backtrail.explorers import AdditiveGaussian, Boltzmann, Explorer, Greedy
from backtrail.learners.maddpg import MaddpgLearner
from backtrail.learners.team_batch import team_batch
from backtrail.nn.device import upload
from backtrail.nn.members import Members
from backtrail.nn.teams import MaddpgNetwork
from backtrail.settings.teams import MaddpgSettings, maddpg_preset

NOISE = 0.2  # on continuous actions, which span [−1, 1] here


class MADDPG(TeamAgent):
    """An actor for each agent, and a critic that sees the whole team (Lowe et al. 2017).

    Every keyword of `MaddpgSettings` is accepted. Choices are explored by sampling and Boxes by Gaussian noise.
    `explorer` replaces whichever of the two is of its kind.
    """

    name = "maddpg"
    statistic_names = ("critic_loss", "actor_loss", "model_loss", "grad_norm", "q_taken_mean", "target_mean")
    settings: MaddpgSettings
    _network: Any
    _target: Any

    def __init__(self, observation_space: Any, action_space: Any, **arguments: Any) -> None:
        super().__init__(observation_space, action_space, **arguments)
        marks = (upload(x, self.device) for x in (self._team.choices, self._team.box, self._modelled()))
        self._learner = MaddpgLearner(self._network, self._target, self.settings, *marks)

    def _resolve(self, given: dict[str, Any]) -> tuple[Any, list[dict[str, Any]], dict[str, Any]]:
        both = dict.fromkeys(("recurrent_actor", "recurrent_critic"), given.get("recurrent", False))
        given = {**both, **given}
        given["recurrent"] = given["recurrent_actor"] or given["recurrent_critic"]
        if isinstance(given.get("model_keys"), list | tuple | set):
            given["model_keys"] = ",".join(sorted(given["model_keys"]))
        return MaddpgSettings(), maddpg_preset(self.preset, given["recurrent"] is True), given

    def _build(self) -> MaddpgNetwork:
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
        return MaddpgNetwork(actors, critics, memories, models, settings.lr * settings.critic_lr_ratio)

    def _modelled(self) -> np.ndarray:
        if self.settings.model_keys is None:
            return self._team.exists
        keys, marks = {key.strip() for key in self.settings.model_keys.split(",")}, np.zeros_like(self._team.exists)
        parts = [(agent, part) for agent, layout in enumerate(self._team.actions) for part in layout.parts if part.path]
        known = sorted({str(part.path[0]) for _, part in parts})
        for key in keys - set(known):
            raise UsageError(f"model_keys names {key!r}, but the agents' Dict actions have the keys {known}.")
        for agent, part in parts:
            marks[agent, part.where] = str(part.path[0]) in keys
        return marks

    def _as_explorer(self, explorer: Any) -> Explorer:
        team = self._team
        return as_explorer(explorer, None if team.box.any() and len(team.choices) else bool(team.box.any()))

    def _usual_explorer(self) -> Explorer:
        return AdditiveGaussian(NOISE) if self._team.box.any() else Boltzmann(1.0)

    def _pick(self, actor: TeamActor, output: np.ndarray, legal: np.ndarray) -> np.ndarray:
        given, box = actor.explorer, self._team.box
        chooser, noise = (Boltzmann(1.0), given) if given.continuous else (given, AdditiveGaussian(NOISE))
        action = self._choices(Greedy() if actor.greedy else chooser, actor.rng, output, legal)
        if box.any():
            means = np.tanh(output[:, box])
            action[:, box] = means if actor.greedy else noise.select_actions(self.t, means, actor.rng).clip(-1, 1)
        return action

    def _backward(self, starts: np.ndarray) -> dict[str, Tensor]:
        networks, settings = [self._network, self._target], self.settings
        batch = team_batch(self._windows, starts, settings.gamma, networks, False, settings.shared_reward)
        found = self._learner.backward(batch, self._sampler.rng)
        return {"model_loss": found["critic_loss"].new_zeros(()), **found}
