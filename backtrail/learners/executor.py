"""The one place that knows how a loss is run: eagerly, replayed from its trace, compiled, or as a CUDA graph."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.results import Loss, UpdateResult
from backtrail.nn.network import Network, kept
from backtrail.settings.common import Optimization
from backtrail.tracing import backends
from backtrail.tracing.recording import mapped
from backtrail.tracing.traced import Traced

MOST_WEIGHTS = 1_000_000  # beyond this the arithmetic outweighs Python, and PyTorch can share it among threads


class Found(NamedTuple):
    loss: Loss
    numbers: Tensor  # its total and its statistics, which are then fetched at once
    gradients: list[Tensor | None]


class Executor:
    """Runs any `loss` of a batch, its backward pass and the gradient step."""

    def __init__(self, loss: Callable[[Any], Loss], network: Network, gradient_step: GradientStep) -> None:
        self.loss_of, self.gradient_step, self.weights = loss, gradient_step, gradient_step.parameters
        self._is_to_compile = gradient_step.settings.compile
        backend = backends.by_inductor if self._is_to_compile else network.traced.backend
        self.traced: Traced[Any, Found] = Traced(self.differentiated, backend)

    def differentiated(self, batch: object) -> Found:
        """It leaves the weights' gradients as it found them."""
        before = [weight.grad for weight in self.weights]
        self._set_gradients([None] * len(before))
        loss = self.loss_of(batch)
        loss.backward()
        gradients = [weight.grad for weight in self.weights]
        self._set_gradients(before)
        loss = mapped(Tensor.detach, loss)
        return Found(
            loss, torch.stack([x.float().reshape(()) for x in (loss.total, *loss.statistics.values())]), gradients
        )

    def step(self, batch: Any, found: Found) -> UpdateResult:
        if self._is_to_compile and self.traced.fault:
            self._is_to_compile = False
            warnings.warn(f"The loss is not compiled, because {self.traced.fault}.", stacklevel=2)
        for weight, gradient in zip(self.weights, found.gradients):
            if gradient is not None:
                weight.grad = gradient if weight.grad is None else weight.grad + gradient
        grad_norm, loss = self.gradient_step(batch.t), found.loss
        total, *logged = found.numbers.tolist() if found.numbers.is_cpu else found.numbers.clone()
        arrays = [x if x is None else kept(x) for x in (loss.td_error, loss.priority, loss.embedding)]
        return UpdateResult(batch.t, batch, total, grad_norm, dict(zip(loss.statistics, logged)), *arrays)

    def _set_gradients(self, gradients: list[Any]) -> None:
        for weight, gradient in zip(self.weights, gradients):
            weight.grad = gradient


def backend_for(network: Network, reads_screens: bool, settings: Optimization) -> backends.Backend | None:
    """It goes by the settings and the network, never by a timer, so a seed always gives the same run."""
    weights = [*network.parameters()]
    if not all(weight.is_cpu for weight in weights):
        return backends.as_cuda_graph if settings.cuda_graphs and backends.can_capture(weights[0].device) else None
    # Screens have a fast path of their own, and PyTorch runs all of an LSTM's steps in one call.
    has_own_kernels = reads_screens or network.bf16 or any(isinstance(x, nn.RNNBase) for x in network.modules())
    is_small = sum(weight.numel() for weight in weights) < MOST_WEIGHTS
    return backends.on_the_machine if settings.fast_paths and is_small and not has_own_kernels else None
