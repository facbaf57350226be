"""A team's actor. Its actions are flat vectors [lanes, N, K]."""

from collections.abc import Callable
from typing import Any

import numpy as np

from backtrail.agents.actor import Actor, Decision
from backtrail.agents.team_layout import TeamLayout
from backtrail.base.errors import UsageError
from backtrail.base.observations import Arrays
from backtrail.compat.pettingzoo import ACTING
from backtrail.explorers import Explorer, Greedy
from backtrail.nn.device import to_host
from backtrail.nn.network import AnyArray


class TeamActor(Actor):
    """`status` remembers who has left, for a user's own loop.

    `explorers` gives, from the actor's explorer, the one for choices and the one for Boxes.
    """

    state_fields = (*Actor.state_fields, "status")
    no_action = 0

    def __init__(
        self, *arguments: Any, team: TeamLayout, explorers: Callable[[Explorer], tuple[Explorer, Explorer]]
    ) -> None:
        super().__init__(*arguments)
        self.team, self.explorers = team, explorers
        self.last_action = np.zeros((self.lanes, *team.exists.shape), np.float32)
        self.last_reward = np.zeros((self.lanes, len(team.names)), np.float32)
        self.status = np.full(self.last_reward.shape, ACTING, np.int8)

    def reset(self, ended: np.ndarray) -> None:
        super().reset(ended)
        self.status[ended] = ACTING

    def _decide(self, obs: Arrays, output: AnyArray, embedding: AnyArray, mask: np.ndarray | None, t: int) -> Decision:
        team, values, (_, status) = self.team, to_host(output), obs
        acting = (status == ACTING)[..., None]
        legal = np.where(acting, mask if mask is not None else True, team.exists)
        runs = team.choices[:, None]  # [G, 1, N, K]
        if len(stuck := np.argwhere(runs.any(-1) & ~(runs & legal).any(-1))):
            _, lane, agent = stuck[0]
            raise UsageError(
                f"The action mask of agent {team.names[agent]!r} in environment {lane} is all false, so no "
                "action is legal. Terminate the agent there, or allow an action that does nothing."
            )
        chooser, noise = (Greedy(), None) if self.policy == "greedy" else self.explorers(self.explorer)
        action, lanes = np.zeros(values.shape, np.float32), np.arange(self.lanes)
        for agent, layout in enumerate(team.actions):
            for run in layout.choices:
                picked = chooser.select_actions(t, values[:, agent, run], self.rng, legal[:, agent, run])
                action[lanes, agent, run.start + picked] = 1
        if team.box.any():
            means = np.tanh(values[:, team.box])
            action[:, team.box] = means if noise is None else noise.select_actions(t, means, self.rng).clip(-1, 1)
        return Decision(action * acting, values, values, legal, None, output)
