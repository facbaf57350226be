"""From gradients to a step: averaging over ranks, clipping, the learning-rate schedule and the optimiser."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from backtrail.base.errors import UsageError
from backtrail.base.group import Group
from backtrail.base.state import Stateful
from backtrail.settings.common import Optimization

_ONE = torch.ones(())


class Stepper(Stateful):
    """`optimizer` and `lr_scheduler` are the user's own: instances, or functions that make them."""

    state_fields = ("optimizer", "scheduler", "count")

    def __init__(
        self,
        model: nn.Module,
        extra: Iterable[nn.Parameter],
        lr: float,
        settings: Optimization,
        optimizer: Any = None,
        lr_scheduler: Any = None,
    ) -> None:
        self.settings, self.group, self.count = settings, Group(), 0
        extra = list(extra)
        self.parameters = [p for p in (*model.parameters(), *extra) if p.requires_grad]
        if not self.parameters:
            raise UsageError("The model has no parameters to train. Give a torch.nn.Module with weights.")
        self.optimizer = _make_optimizer(model, extra, lr, settings, optimizer)
        self._own_lrs = [group["lr"] for group in self.optimizer.param_groups] if optimizer is None else None
        self.scheduler = lr_scheduler(self.optimizer) if callable(lr_scheduler) else lr_scheduler
        self._direct = optimizer is None and settings.algorithm == "adam" and settings.fast_paths
        self._direct &= self.parameters[0].is_cpu and hasattr(torch, "_fused_adam_")
        if self.scheduler is not None and getattr(self.scheduler, "optimizer", None) is not self.optimizer:
            raise UsageError("lr_scheduler must drive the agent's optimiser. Give a function: optimizer -> scheduler.")

    def step(self, t: int, norm: float | None = None) -> None:
        """Apply the gradients that backward passes have left, and clear them. `norm` is theirs, if it is known."""
        settings = self.settings
        gradients = [grad for p in self.parameters if (grad := p.grad) is not None]
        self.group.average(gradients)
        if settings.max_grad_value is not None:
            nn.utils.clip_grad_value_(self.parameters, settings.max_grad_value)
        if settings.max_grad_norm is not None:
            known = norm is not None and self.group.size == 1 and norm <= settings.max_grad_norm
            if not known:
                _clip_norm(gradients, settings.max_grad_norm)
        if self._own_lrs is not None and self.scheduler is None and settings.final_lr_ratio != 1:
            ratio = 1 + (settings.final_lr_ratio - 1) * min(t / settings.lr_decay_steps, 1)
            for group, lr in zip(self.optimizer.param_groups, self._own_lrs):
                group["lr"] = lr * ratio
        if not (self._direct and len(gradients) == len(self.parameters) and self._step_directly()):
            self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()
        self.clear()
        self.count += 1

    def _step_directly(self) -> bool:
        """Call the fused kernel that our Adam would, without the bookkeeping that takes longer than a small step."""
        optimizer = self.optimizer
        watched = (
            optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
        )
        if watched or len(optimizer.state) < len(self.parameters):
            return False
        for group in optimizer.param_groups:
            weights = [p for p in group["params"] if p.requires_grad]
            states = [optimizer.state[p] for p in weights]
            means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
            if weights:
                torch._foreach_add_(steps, _ONE, alpha=1.0)
                beta1, beta2 = group["betas"]
                with torch.no_grad():
                    torch._fused_adam_(
                        weights, [p.grad for p in weights], means, squares, [], steps,
                        lr=group["lr"], beta1=beta1, beta2=beta2, weight_decay=group["weight_decay"], eps=group["eps"],
                        amsgrad=False, maximize=False,
                    )  # fmt: skip
        return True

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def load_optimizer(self, saved: dict[str, Any], keep_settings: bool) -> None:
        """Take an optimiser's state, if it came from the same kind of optimiser.

        With `keep_settings`, the learning rate and the like stay as this agent was given them.
        """
        ours, theirs = self.optimizer.state_dict()["param_groups"], saved["param_groups"]
        if [(len(g["params"]), "betas" in g, "alpha" in g) for g in ours] != [
            (len(g["params"]), "betas" in g, "alpha" in g) for g in theirs
        ]:
            warnings.warn("The saved optimiser is of another kind, so this agent's starts afresh.", stacklevel=2)
            return
        groups = [a if keep_settings else {**b, "fused": a.get("fused")} for a, b in zip(ours, theirs)]
        self.optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
        for parameter, state in self.optimizer.state.items():  # fused kernels need the parameter's memory layout
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape and value.ndim:
                    state[name] = torch.empty_like(parameter).copy_(value)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_optimizer(state["optimizer"], keep_settings=False)
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        self.count = state["count"]


def _clip_norm(gradients: list[Tensor], limit: float) -> None:
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    if not norm.is_cpu or norm > limit:  # on a GPU, scaling by 1 costs less than asking
        torch._foreach_mul_(gradients, (limit / (norm + 1e-6)).clamp(max=1))


def _make_optimizer(
    model: nn.Module, extra: list[nn.Parameter], lr: float, settings: Optimization, given: Any
) -> torch.optim.Optimizer:
    if isinstance(given, torch.optim.Optimizer):
        held = {id(p) for group in given.param_groups for p in group["params"]}
        if not all(id(p) in held for p in model.parameters() if p.requires_grad):
            raise UsageError(
                "The optimiser lacks some of the model's weights. Give a function: parameters -> optimiser."
            )
        if extra:
            given.add_param_group({"params": extra})
        return given
    own_groups: Callable[[], list[dict[str, Any]]] | None = getattr(model, "parameter_groups", None)
    groups: list[dict[str, Any]] = own_groups() if own_groups else [{"params": model.parameters()}]
    groups = [{**group, "params": list(group["params"])} for group in groups]
    groups[-1]["params"] += extra
    if given is not None:
        made = given(groups if own_groups else groups[0]["params"]) if callable(given) else given
        if not isinstance(made, torch.optim.Optimizer):
            raise UsageError(f"optimizer must be a torch optimiser, or a function that makes one, not {made!r}.")
        return made
    if settings.algorithm == "sgd":
        return torch.optim.SGD(groups, lr)
    if settings.algorithm == "rmsprop":
        return RMSpropNature(groups, lr, settings.epsilon)
    return torch.optim.Adam(groups, lr, eps=settings.epsilon, fused=True)


class RMSpropNature(torch.optim.Optimizer):
    """Centred RMSprop as Mnih et al. 2015 ran it. Unlike PyTorch's, it has ε inside the square root."""

    def __init__(self, groups: Any, lr: float, eps: float) -> None:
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


def with_compilation(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` through torch.compile, or as it is from the moment that compiling fails."""
    current = torch.compile(function)

    def call(*arguments: Any) -> Any:
        nonlocal current
        try:
            return current(*arguments)
        except Exception as error:
            if current is function:
                raise
            warnings.warn(f"torch.compile failed ({type(error).__name__}), so learning runs without it.", stacklevel=2)
            current = function
            return function(*arguments)

    return call
