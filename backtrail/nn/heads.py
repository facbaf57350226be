"""Heads: from an embedding to action values or a policy's parameters."""

import torch
from torch import Tensor, nn


class LinearHead(nn.Linear):
    """Starts near zero, so that the first targets and policies hold little noise."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        with torch.no_grad():
            self.weight *= 0.01
            self.bias.zero_()


class DuelingHead(LinearHead):
    """`Q = V + A − mean(A)` (Wang et al. 2016). Output 0 of the layer is V, and the rest are A."""

    combine: Tensor

    def __init__(self, size: int, n_actions: int) -> None:
        super().__init__(size, 1 + n_actions)
        combine = torch.cat([torch.ones(1, n_actions), torch.eye(n_actions) - 1 / n_actions])
        self.register_buffer("combine", combine, persistent=False)

    def forward(self, embedding: Tensor) -> Tensor:
        return super().forward(embedding) @ self.combine
