"""The layers that SAC and TD3 put on a torso: a policy, two critics and a temperature."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from backtrail.nn.branches import Branches
from backtrail.nn.heads import LinearHead

Moments = dict[nn.Module, Tensor]  # for each BatchNorm, a minibatch's mean and variance: [2, width]


class BatchNorm(nn.Module):
    """Batch normalisation that is the same function in all the passes of one update.

    The first pass that is given an update's `moments` measures its minibatch, and later passes use what it found.
    Without `moments`, the `running` averages serve.
    """

    EPSILON, MOMENTUM = 1e-3, 0.01
    running: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("running", torch.stack([torch.zeros(width), torch.ones(width)]))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, moments: Moments | None = None) -> Tensor:
        if moments is None or self in moments:
            mean, variance = self.running if moments is None else moments[self]
            gain = self.weight / (variance + self.EPSILON).sqrt()
            return x * gain + (self.bias - mean * gain)
        centred = x - (mean := x.mean(0))
        variance = centred.square().mean(0)
        moments[self] = torch.stack([mean, variance]).detach()
        return centred * (self.weight / (variance + self.EPSILON).sqrt()) + self.bias

    def follow(self, moments: Tensor, updates: int) -> None:
        """Move the running averages, which stay finite whatever the `moments`. The first `updates` count alike."""
        self.running.lerp_(moments.nan_to_num(0, 0, 0), max(self.MOMENTUM, 1 / max(updates, 1)))


class Perceptron(nn.Sequential):
    def forward(self, x: Tensor, moments: Moments | None = None) -> Tensor:
        for layer in self:
            x = layer(x, moments) if isinstance(layer, BatchNorm) else layer(x)
        return x


def perceptron(inputs: int, widths: list[int], outputs: int, norm: Callable[[int], nn.Module] | None) -> Perceptron:
    """With hidden layers of these `widths`."""
    layers: list[nn.Module] = []
    for size, width in zip([inputs, *widths], widths):
        activation: list[nn.Module] = [nn.ReLU(True)]
        if norm is not None:  # CrossQ has its BatchNorm after the ReLU
            activation.insert(norm is BatchNorm, norm(width))
        layers += [nn.Linear(size, width), *activation]
    return Perceptron(*layers, LinearHead(widths[-1], outputs))


class Critics(nn.ModuleList):
    """Two action-value functions: [2, B] for continuous actions [B, D], or [2, B, A] for all discrete ones."""

    def forward(self, embedding: Tensor, action: Tensor | None = None, moments: Moments | None = None) -> Tensor:
        each = self.each(embedding, action, moments)
        return each if action is None else each.mean(-1)

    def each(self, embedding: Tensor, action: Tensor | None, moments: Moments | None = None) -> Tensor:
        """[2, B, outputs]"""
        x = embedding if action is None else torch.cat([embedding, action], 1)
        return torch.stack([critic(x, moments) for critic in self])


class CriticsInParts(Critics):
    """For flat actions in parts. A critic reads the numbers, and has a branch of action values for each choice.

    The action's value is the branches' mean. Their sum would add up the errors of many maxima, and diverge.
    """

    branches: Branches

    def __init__(self, branches: Branches, critics: Iterable[nn.Module]) -> None:
        super().__init__(critics)
        vars(self)["branches"] = branches  # not as a submodule, which would make it a third critic

    def each(self, embedding: Tensor, action: Any, moments: Moments | None = None) -> Tensor:
        """[2, B, G]. A run of probabilities in the `action` gives the exact mean over that choice."""
        exists = self.branches.exists
        outputs = super().each(embedding, self.branches.numbers(action), moments)
        centred = (self.branches.by_choice(action) - 1 / exists.sum(-1, keepdim=True)) * exists
        return outputs[..., :1] + (outputs[..., 1:].unflatten(-1, exists.shape) * centred).sum(-1)


class Temperature(nn.Module):
    """SAC's α, the worth of a nat of entropy in the network's units of reward."""

    def __init__(self, initial: float, learned: bool) -> None:
        super().__init__()
        self.initial, self.log_alpha = initial, nn.Parameter(torch.tensor(math.log(initial)), requires_grad=learned)

    def reset_parameters(self) -> None:
        self.log_alpha.detach().fill_(math.log(self.initial))
