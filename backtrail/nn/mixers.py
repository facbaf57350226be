"""Mixers: from the agents' values [..., N] and the global state [..., S] to the values that are trained."""

import torch
from torch import Tensor, nn


class MonotonicMixer(nn.Module):
    """QMIX (Rashid et al. 2018). The state chooses the weights of a small network, and none is negative."""

    def __init__(self, n_agents: int, state_size: int, size: int) -> None:
        super().__init__()

        def hypernetwork(n_out: int) -> nn.Module:
            return nn.Sequential(nn.Linear(state_size, 2 * size), nn.ReLU(), nn.Linear(2 * size, n_out))

        self.first_weights, self.first_bias = hypernetwork(n_agents * size), nn.Linear(state_size, size)
        self.second_weights, self.second_bias = hypernetwork(size), hypernetwork(1)

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        weights = self.first_weights(state).abs().unflatten(-1, (values.shape[-1], -1))
        hidden = nn.functional.elu((values[..., None] * weights).sum(-2) + self.first_bias(state))
        return torch.linalg.vecdot(hidden, self.second_weights(state).abs())[..., None] + self.second_bias(state)


class SumMixer(nn.Module):
    """VDN (Sunehag et al. 2018)."""

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True)


class NoMixer(nn.Module):
    """Independent learners: each value is trained on its own agent's reward."""

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        return values
