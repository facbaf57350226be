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
    """For flat actions in parts. A critic reads the numbers, and has a branch of action values for each choice.

    The action's value is the branches' mean. Their sum would add up the errors of many maxima, and diverge.
    """

    branches: Branches

    def __init__(self, branches: Branches, critics: Iterable[nn.Module]) -> None:
        super().__init__(critics)
        vars(self)["branches"] = branches  # not as a submodule, which would make it a third critic

    def forward(self, embedding: Tensor, action: Any = None) -> Tensor:
        return self.by_choice(embedding, action).mean(-1)

    def by_choice(self, embedding: Tensor, action: Tensor) -> Tensor:
        """[2, B, G]. A run of probabilities in the `action` gives the exact mean over that choice."""
        exists = self.branches.exists
        outputs = super().forward(torch.cat([embedding, self.branches.numbers(action)], -1))
        centred = (self.branches.by_choice(action) - 1 / exists.sum(-1, keepdim=True)) * exists
        return outputs[..., :1] + (outputs[..., 1:].unflatten(-1, exists.shape) * centred).sum(-1)


class Temperature(nn.Module):
    """SAC's α, the worth of a nat of entropy in the network's units of reward."""

    def __init__(self, initial: float, learned: bool) -> None:
        super().__init__()
        self.initial, self.log_alpha = initial, nn.Parameter(torch.tensor(math.log(initial)), requires_grad=learned)

    def reset_parameters(self) -> None:
        self.log_alpha.detach().fill_(math.log(self.initial))
