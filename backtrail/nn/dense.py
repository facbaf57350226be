"""Small dense networks in NumPy, forwards and backwards.

On a CPU, a PyTorch call on a layer this small takes several times as long as its arithmetic. These passes work on
the module's own weights, in place, and give the same numbers to within rounding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.nn.heads import DuelingHead, LinearHead

MOST_WEIGHTS = 200_000  # beyond this the arithmetic dominates, and PyTorch does that better
Tape = list[Any]  # for each layer, what its backward pass needs


def chain_of(module: nn.Module) -> list[nn.Module] | None:
    """The layers that `module` runs one after another, or None if it is anything more than a plain chain."""
    if type(module) is nn.Sequential:
        parts = [chain_of(part) for part in module]
        return None if None in parts else [layer for part in parts for layer in part or ()]
    if type(module) in (nn.ReLU, nn.Tanh):
        return [module]
    known = type(module) in (nn.Linear, LinearHead, DuelingHead, nn.LayerNorm)
    plain = [name for name, p in module.named_parameters() if p.requires_grad and p.dtype == torch.float32]
    return [module] if known and plain == ["weight", "bias"] else None


class DenseChain:
    """`features` turns a batch of observations into the first layer's input. The last layer is the head."""

    def __init__(self, owner: nn.Module, layers: list[nn.Module], features: Callable[[Any], np.ndarray]) -> None:
        self.layers, self.features = layers, features
        self.parameters = [p for layer in layers for p in layer.parameters()]
        self._watched = [owner, *layers]
        self._addresses: list[int] = []

    @staticmethod
    def suits(layers: list[nn.Module] | None) -> bool:
        weights = [p for layer in layers or () for p in layer.parameters()]
        fits = sum(p.numel() for p in weights) <= MOST_WEIGHTS and len(set(weights)) == len(weights)
        return bool(layers and isinstance(layers[-1], nn.Linear) and fits and all(p.is_cpu for p in weights))

    def is_usable(self) -> bool:
        """False while the user has a hook on the module, since only PyTorch would call it."""
        return not any([part._forward_hooks or part._forward_pre_hooks for part in self._watched])

    def forward(self, obs: Any, tape: Tape | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The output, and the head's input."""
        if self._addresses != [p.data_ptr() for p in self.parameters]:  # first use, or the module was copied
            self._bind()
        x = embedding = self.features(obs)
        kept: Any
        for kind, weight, bias, extra, _, _ in self._plan:
            embedding, kept = x, x
            if kind == "linear":
                x = x.dot(weight.T)
                x += bias
                x = x if extra is None else x.dot(extra)
            elif kind == "norm":
                x = x - x.dot(extra[0])
                scale = 1 / np.sqrt((x * x).dot(extra[0]) + extra[1])
                x *= scale
                kept, x = (x, scale), x * weight + bias
            else:
                kept = x = np.maximum(x, 0) if kind == "relu" else np.tanh(x)
            if tape is not None:
                tape.append(kept)
        return x, embedding

    def backward(self, tape: Tape, grad: np.ndarray) -> float:
        """Set every parameter's gradient from that of the output, and return their joint norm."""
        for index in reversed(range(len(tape))):
            (kind, weight, _, extra, weight_grad, bias_grad), kept = self._plan[index], tape[index]
            if kind == "linear":
                grad = grad if extra is None else grad.dot(extra.T)
                np.dot(grad.T, kept, out=weight_grad)
                np.add.reduce(grad, 0, out=bias_grad)
                grad = grad.dot(weight) if index else grad
            elif kind == "norm":
                normed, scale = kept
                np.add.reduce(grad * normed, 0, out=weight_grad)
                np.add.reduce(grad, 0, out=bias_grad)
                grad = grad * weight
                grad = (grad - grad.dot(extra[0]) - normed * (grad * normed).dot(extra[0])) * scale
            else:
                grad = grad * (kept > 0 if kind == "relu" else 1 - kept * kept)
        for parameter, gradient in zip(self.parameters, self._gradients):
            parameter.grad = gradient
        return float(self._flat_gradient.dot(self._flat_gradient)) ** 0.5

    def _bind(self) -> None:
        self._addresses = [p.data_ptr() for p in self.parameters]
        sizes = [p.numel() for p in self.parameters]
        self._flat_gradient = np.zeros(sum(sizes), np.float32)
        pieces = torch.from_numpy(self._flat_gradient).split(sizes)
        self._gradients: list[Tensor] = [piece.view(p.shape) for piece, p in zip(pieces, self.parameters)]
        arrays = ((p.detach().numpy(), g.numpy()) for p, g in zip(self.parameters, self._gradients))
        self._plan: list[tuple[Any, ...]] = []
        for layer in self.layers:
            if isinstance(layer, nn.ReLU | nn.Tanh):
                self._plan.append((type(layer).__name__.lower(), *[None] * 5))
                continue
            (weight, weight_grad), (bias, bias_grad) = next(arrays), next(arrays)
            extra: Any = layer.combine.numpy() if isinstance(layer, DuelingHead) else None
            if isinstance(layer, nn.LayerNorm):  # a product with this column is a row's mean
                extra = np.full((len(weight), 1), 1 / len(weight), np.float32), np.float32(layer.eps)
            kind = "norm" if isinstance(layer, nn.LayerNorm) else "linear"
            self._plan.append((kind, weight, bias, extra, weight_grad, bias_grad))


class Features:
    """What the torso's `Flat` encoders do, for a batch of stored observations in NumPy."""

    def __init__(self, leaves: Any) -> None:
        self.leaves = leaves

    def __call__(self, obs: Any) -> np.ndarray:
        parts = []
        for leaf, x in zip(self.leaves, obs):
            x = np.asarray(x).reshape(len(x), -1)
            if leaf.kind == "category":
                sizes = leaf.sizes.ravel()
                one_hot = np.zeros((len(x), sizes.sum()), np.float32)
                one_hot[np.arange(len(x))[:, None], x + (sizes.cumsum() - sizes)] = 1
                parts.append(one_hot)
            else:
                x = x.astype(np.float32, copy=False)
                parts.append(x if leaf.scale == 1 else x / np.float32(leaf.scale))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
