"""The whole networks of QMIX and MADDPG.

Their observation is `(features [T, B, N, D], status [T, B, N])`, and their output is [T, B, N, K]. Agents with fewer
than D features or K actions are padded.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.group import Group
from backtrail.nn.cores import Previous, split
from backtrail.nn.members import Members
from backtrail.nn.network import Network, Obs, Output


def by_member(x: Tensor) -> Tensor:
    return x.movedim(2, 0)


def by_time(x: Tensor) -> Tensor:
    return x.movedim(0, 2)


class TeamNetwork(Network):
    """Only the members run in bf16. States, mixers and losses stay fp32."""

    embedding_size = 0
    gives_values = False  # or else a policy's parameters

    def features(self, obs: Obs) -> Tensor:
        """Standardised, and 0 for an agent that is gone."""
        features, status = obs
        return self.units.inputs["features"](features) * (status != 0)[..., None] if self.units.inputs else features

    def global_state(self, state: Tensor) -> Tensor:
        return self.units.standardised("state", state)

    def measure_inputs(self, obs: Sequence[np.ndarray], group: Group, state: np.ndarray | None = None) -> None:
        self.units.inputs["features"].measure(obs[0], group, (obs[1] != 0)[..., None])
        self.units.inputs["state"].measure(state, group)

    def run(self, members: Members, x: Tensor, *more: Any) -> tuple[Tensor, Tensor]:
        output, state = self.in_precision(members, x, *more)
        return output.float(), state.float()


class QmixNetwork(TeamNetwork):
    gives_values = True

    def __init__(self, members: Members, mixer: nn.Module) -> None:
        super().__init__()
        self.members, self.mixer = members, mixer
        self.state_size, self.reads_previous = members.state_size, bool(members.n_previous)

    def unroll(self, obs: Obs, state: Any, previous: Previous | None) -> Output:
        q, state = self.run(
            self.members,
            by_member(self.features(obs)),
            state,
            previous and by_member(previous[0]),
            by_member(obs[1]) != 0,
        )
        return by_time(q), by_time(q)[..., :0], state


class MaddpgNetwork(TeamNetwork):
    """`actors` act. The rest serves learning only, and acting runs it just to keep its recurrent state.

    `memories` give the critics the joint history up to each observation. It holds no current action, so a critic can
    value any action without running its core again. `models[i·(N − 1) + k]` is agent i's model of the k-th other agent.
    """

    modelled: Tensor

    def __init__(
        self, actors: Members, critics: Members, memories: Members | None, models: Members | None, lr_ratio: float
    ) -> None:
        super().__init__()
        self.actors, self.critics, self.memories, self.models = actors, critics, memories, models
        self.lr_ratio, count = lr_ratio, actors.count
        self.state_sizes = [part.state_size if part else 0 for part in (actors, memories, models)]
        self.state_size = sum(self.state_sizes)
        self.reads_previous = self.state_size > 0
        others = [j for i in range(count) for j in range(count) if j != i]
        self.register_buffer("modelled", torch.tensor(others, dtype=torch.int64), persistent=False)

    def parameter_groups(self) -> list[dict]:
        rest = [p for part in (self.critics, self.memories, self.models) if part for p in part.parameters()]
        return [{"params": self.actors.parameters()}, {"params": rest, "lr_ratio": self.lr_ratio}]

    def unroll(self, obs: Obs, state: Any, previous: Previous | None) -> Output:
        states: list[Any] = split(state, self.state_sizes)
        logits, states[0] = self.act(obs, state, previous)
        if self.state_sizes[1]:
            states[1] = self.critic_features(obs, state, previous)[1]
        if self.state_sizes[2]:
            states[2] = self.predict_other_agents(obs, state, previous)[1]
        return logits, logits[..., :0], torch.cat(states, 1)

    def act(self, obs: Obs, state: Any, previous: Previous | None) -> tuple[Tensor, Tensor]:
        own = split(state, self.state_sizes)[0]
        logits, own = self.run(self.actors, by_member(self.features(obs)), own, previous and by_member(previous[0]))
        return by_time(logits), own

    def critic_features(self, obs: Obs, state: Any, previous: Previous | None) -> tuple[Tensor, Tensor]:
        """What each critic knows apart from the global state and the actions: [N, T, B, ...]."""
        own: Any = split(state, self.state_sizes)[1]
        joint = self._for_all(self.features(obs))
        if self.memories is None or previous is None:
            return joint, own
        history, own = self.run(self.memories, joint, own, self._for_all(previous[0]))
        return torch.cat([joint, history], -1), own

    def predict_other_agents(self, obs: Obs, state: Any, previous: Previous | None) -> tuple[Tensor, Tensor]:
        """[N, T, B, N − 1, 2K]: each agent's logits or means, and log standard deviations, for the others."""
        assert self.models is not None
        own = split(state, self.state_sizes)[2]
        output, own = self.run(
            self.models,
            by_member(self.features(obs))[self.modelled],
            own,
            previous and by_member(previous[0])[self.modelled],
        )
        return output.unflatten(0, (self.actors.count, -1)).movedim(1, 3), own

    def value(self, features: Tensor, global_state: Tensor, actions: Tensor) -> Tensor:
        """[T, B, N]: each critic's value of the joint action that it is given in `actions` [N, T, B, N, K]."""
        inputs = [features, self.global_state(global_state).expand(len(features), -1, -1, -1), actions.flatten(3)]
        return by_time(self.run(self.critics, torch.cat(inputs, -1), features.new_empty(0))[0])[..., 0]

    def _for_all(self, x: Tensor) -> Tensor:
        return x.flatten(2).expand(self.actors.count, -1, -1, -1)
