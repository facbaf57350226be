"""The layers that SAC and TD3 put on a torso: a policy, two critics and a temperature."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from backtrail.nn.branches import Branches
from backtrail.nn.heads import LinearHead


def perceptron(inputs: int, widths: list[int], outputs: int, layer_norm: bool = False) -> nn.Sequential:
    """With hidden layers of these `widths`."""
    layers: list[nn.Module] = []
    for size, width in zip([inputs, *widths], widths):
        layers += [nn.Linear(size, width), *([nn.LayerNorm(width)] if layer_norm else []), nn.ReLU(True)]
    return nn.Sequential(*layers, LinearHead(widths[-1], outputs))


class Critics(nn.ModuleList):
    """Two action-value functions: [2, B] for continuous actions [B, D], or [2, B, A] for all discrete ones."""

    def forward(self, embedding: Tensor, action: Tensor | None = None) -> Tensor:
        x = embedding if action is None else torch.cat([embedding, action], 1)
        q = torch.stack([critic(x) for critic in self])
        return q if action is None else q.squeeze(2)


class CriticsInParts(Critics):
    """For flat actions in parts: `Q = V(s, x) + Σ A(s, x, value of a choice)`, where x are the action's numbers.

    That is linear in each choice's run, so a run of probabilities gives the exact mean over that choice.
    """

    branches: Branches

    def __init__(self, branches: Branches, critics: Iterable[nn.Module]) -> None:
        super().__init__(critics)
        vars(self)["branches"] = branches  # not as a submodule, which would make it a third critic

    def forward(self, embedding: Tensor, action: Any = None) -> Tensor:
        exists = self.branches.exists
        outputs = super().forward(torch.cat([embedding, self.branches.numbers(action)], -1))
        centred = (self.branches.by_choice(action) - 1 / exists.sum(-1, keepdim=True)) * exists
        return outputs[..., 0] + (outputs[..., 1:] * centred.flatten(-2)).sum(-1)


class Temperature(nn.Module):
    """SAC's α, the worth of a nat of entropy in the network's units of reward."""

    def __init__(self, initial: float, learned: bool) -> None:
        super().__init__()
        self.initial, self.log_alpha = initial, nn.Parameter(torch.tensor(math.log(initial)), requires_grad=learned)

    def reset_parameters(self) -> None:
        self.log_alpha.detach().fill_(math.log(self.initial))
