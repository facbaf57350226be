"""SOAP (Vyas et al. 2024): Adam, in the eigenbasis of Shampoo's preconditioner."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

# A wider side of a layer is not rotated, as that would cost more than it gains. Rotating the inputs gains the most.
MOST_INPUTS, MOST_OUTPUTS = 512, 64
MEASURE_EVERY, MEMORY = 4, 0.98  # steps between measurements of the covariances, and what each keeps of the last
_NEGLIGIBLE = 1e-20  # a dead unit's moments sink to subnormal numbers, which some CPUs multiply very slowly


class Soap(Optimizer):
    """Neighbouring pixels and features move together, so Adam learns slowly whatever lies in their differences.

    Here each layer's gradient G is rotated to where `GᵀG` and `GGᵀ` are diagonal, takes Adam's step there, and is
    rotated back. Biases take Adam's step as they are. Weight decay is decoupled, as in AdamW.
    """

    def __init__(
        self, groups: Iterable[Any], lr: float, eps: float, weight_decay: float = 0.0, momentum: float = 0.9
    ) -> None:
        super().__init__(
            groups, dict(lr=lr, eps=eps, weight_decay=weight_decay, momentum=momentum, square_momentum=0.99)
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                gradient = p.grad.flatten(1) if p.ndim > 1 else p.grad
                if not self.state[p]:
                    self.state[p] = _first_state(gradient)
                direction = _direction(gradient, self.state[p], group)
                p.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction.view(p.shape), alpha=group["lr"])


def is_refreshed(step: int) -> bool:
    """Whether the eigenvectors are found anew at this step. They move fastest at first."""
    return step in (10, 30, 60) or (step > 0 and step % (100 if step < 1000 else 250) == 0)


def _first_state(gradient: Tensor) -> dict[str, Any]:
    state = dict(step=0, exp_avg=gradient.new_zeros(gradient.shape), exp_avg_sq=gradient.new_zeros(gradient.shape))
    if gradient.ndim == 2:
        for side, size, most in zip(("left", "right"), gradient.shape, (MOST_OUTPUTS, MOST_INPUTS)):
            if 1 < size <= most:
                state[side] = torch.eye(size, dtype=gradient.dtype, device=gradient.device)
                state[f"{side}_covariance"] = gradient.new_zeros(size, size)
    return state


def _direction(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    step, mean, square = state["step"], state["exp_avg"], state["exp_avg_sq"]
    for side in (side for side in ("left", "right") if side in state):
        rows = (lambda x: x) if side == "left" else torch.t
        if step < 20 or step % MEASURE_EVERY == 0:
            state[f"{side}_covariance"].addmm_(rows(gradient), rows(gradient).T, beta=MEMORY)
        if is_refreshed(step):
            shares, basis = _eigenvectors(state[f"{side}_covariance"])
            change, state[side] = basis.T @ state[side], basis
            rows(mean).copy_(change @ rows(mean))
            # Rotating squares would smear the largest over all. The eigenvalues say how they are shared out.
            rows(square).copy_(shares[:, None] * rows(square).sum(0))
            square.clamp_(min=mean.square())  # a rare gradient may have come between two measurements
    gradient = gradient @ state["right"] if "right" in state else gradient
    gradient = state["left"].T @ gradient if "left" in state else gradient
    state["step"], beta1, beta2 = step + 1, group["momentum"], group["square_momentum"]
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    size = square.div(1 - beta2 ** (step + 1)).sqrt_().add_(group["eps"]).mul_(1 - beta1 ** (step + 1))
    direction = torch.hardshrink(mean / size, _NEGLIGIBLE)
    direction = state["left"] @ direction if "left" in state else direction
    return direction @ state["right"].T if "right" in state else direction


def _eigenvectors(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """After each one's share of the variance. They are found on the CPU, because not every GPU can."""
    values, vectors = torch.linalg.eigh(covariance.cpu().double())
    values = values.clamp(min=0) + 1e-300
    shares, vectors = (x.to(covariance.dtype) for x in (values / values.sum(), vectors.contiguous()))
    return shares.to(covariance.device), vectors.to(covariance.device)
