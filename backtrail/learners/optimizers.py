"""Making an agent's optimiser."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from backtrail.base.errors import UsageError
from backtrail.learners.soap import Soap
from backtrail.settings.common import Optimization

OwnOptimizer = Optimizer | Callable[..., Optimizer] | None


def parameter_groups(model: nn.Module, extra: list[nn.Parameter]) -> list[dict[str, Any]]:
    """A model may divide its weights into groups, each with an `lr` of its own or an `lr_ratio` to the agent's."""
    own: Callable[[], list[dict[str, Any]]] | None = getattr(model, "parameter_groups", None)
    groups = [
        {**group, "params": list(group["params"])} for group in (own() if own else [{"params": model.parameters()}])
    ]
    groups[-1]["params"] += extra
    return groups


def builtin_optimizer(groups: list[dict[str, Any]], lr: float, settings: Optimization) -> Optimizer:
    if settings.algorithm == "sgd":
        return torch.optim.SGD(groups, lr, weight_decay=settings.weight_decay)
    if settings.algorithm == "rmsprop":
        return RMSpropNature(groups, lr, settings.epsilon)
    if settings.algorithm == "rmsprop_tf":
        return RMSpropTensorFlow(groups, lr, settings.epsilon)
    if settings.algorithm == "rmsprop_torch":
        return torch.optim.RMSprop(groups, lr, alpha=0.99, eps=settings.epsilon)
    if settings.algorithm == "soap":
        return Soap(groups, lr, settings.epsilon, settings.weight_decay, settings.momentum)
    adam = torch.optim.AdamW if settings.weight_decay else torch.optim.Adam
    betas = settings.momentum, 0.999
    return adam(groups, lr, betas, eps=settings.epsilon, weight_decay=settings.weight_decay, fused=True)


def own_optimizer(
    given: OwnOptimizer, model: nn.Module, groups: list[dict[str, Any]], extra: list[nn.Parameter]
) -> Optimizer:
    if not isinstance(given, Optimizer):
        made = (
            given(groups if hasattr(model, "parameter_groups") else groups[0]["params"]) if callable(given) else given
        )
        if not isinstance(made, Optimizer):
            raise UsageError(f"optimizer must be a torch optimiser, or a function that makes one, not {made!r}.")
        return made
    held = {p for group in given.param_groups for p in group["params"]}
    if not all(p in held for p in model.parameters() if p.requires_grad):
        raise UsageError("The optimiser lacks some of the model's weights. Give a function: parameters -> optimiser.")
    if lacking := [p for p in extra if p not in held]:
        given.add_param_group({"params": lacking})
    return given


class RMSpropNature(Optimizer):
    """Centred RMSprop as Mnih et al. 2015 ran it. Unlike PyTorch's, it has ε inside the square root."""

    def __init__(self, groups: Iterable[Any], lr: float, eps: float) -> None:
        super().__init__(groups, {"lr": lr, "alpha": 0.95, "eps": eps})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean, square = (self._average(p, name) for name in ("grad_avg", "square_avg"))
                mean.lerp_(p.grad, 1 - group["alpha"])
                square.mul_(group["alpha"]).addcmul_(p.grad, p.grad, value=1 - group["alpha"])
                deviation = square.addcmul(mean, mean, value=-1).clamp_(min=0).add_(group["eps"]).sqrt_()
                p.addcdiv_(p.grad, deviation, value=-group["lr"])

    def _average(self, parameter: Tensor, name: str) -> Tensor:
        state = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        return state[name]


class RMSpropTensorFlow(Optimizer):
    """RMSprop as A2C ran it: not centred, with ε inside the square root, and a mean square that starts at 1."""

    def __init__(self, groups: Iterable[Any], lr: float, eps: float) -> None:
        super().__init__(groups, {"lr": lr, "decay": 0.99, "eps": eps})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                if not self.state[p]:
                    self.state[p]["square_avg"] = torch.ones_like(p)
                square = self.state[p]["square_avg"].lerp_(p.grad.square(), 1 - group["decay"])
                p.addcdiv_(p.grad, (square + group["eps"]).sqrt_(), value=-group["lr"])
