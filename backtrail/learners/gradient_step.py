"""From gradients to a step: averaging over ranks, clipping, the learning rate and the optimiser."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from backtrail import kernels
from backtrail.base.errors import UsageError
from backtrail.base.group import Group
from backtrail.base.state import Stateful
from backtrail.learners.optimizers import OwnOptimizer, builtin_optimizer, own_optimizer, parameter_groups
from backtrail.learners.soap import Soap, is_refreshed
from backtrail.schedules import Clock, Linear
from backtrail.settings.common import AgentSettings

OwnScheduler = LRScheduler | Callable[[torch.optim.Optimizer], LRScheduler] | None


class GradientStep(Stateful):
    """`extra` are weights beside the model's. `optimizer` and `lr_scheduler` are instances, or make them.

    `lr_factor` multiplies the learning rate of each step, whatever sets that.
    """

    state_fields = ("optimizer", "scheduler", "count", "lr_factor")

    def __init__(
        self,
        model: nn.Module,
        extra: Iterable[nn.Parameter],
        settings: AgentSettings,
        clock: Clock,
        optimizer: OwnOptimizer = None,
        lr_scheduler: OwnScheduler = None,
    ) -> None:
        self.lr, self.settings, self.clock = settings.lr, settings.optimization, clock
        self.group, self.count, self.lr_factor = Group(), 0, 1.0
        self.parameters = list(dict.fromkeys([*model.parameters(), *extra]))
        if not any(p.requires_grad for p in self.parameters):
            raise UsageError("The model has no parameters to train. Give a torch.nn.Module with weights.")
        is_ours = optimizer is None and lr_scheduler is None
        if callable(self.lr) and not is_ours:
            raise UsageError("A schedule for lr cannot drive your own optimizer or lr_scheduler. Give lr a number.")
        extra = self.parameters[len(list(model.parameters())) :]
        groups, self._n_extra = parameter_groups(model, extra), len(extra)
        self._own_lrs = [group.get("lr") for group in groups]
        self._lr_ratios = [group.pop("lr_ratio", None) for group in groups]
        lr = self.lr if isinstance(self.lr, float) else 0.0  # a schedule sets it before each step
        for group, ratio in zip(groups, self._lr_ratios):
            group |= {} if ratio is None else {"lr": lr * ratio}
        if optimizer is None:
            self.optimizer = builtin_optimizer(groups, lr, self.settings)
        else:
            self.optimizer = own_optimizer(optimizer, model, groups, extra)
        self.scheduler = lr_scheduler(self.optimizer) if callable(lr_scheduler) else lr_scheduler
        if self.scheduler is not None and getattr(self.scheduler, "optimizer", None) is not self.optimizer:
            raise UsageError("lr_scheduler must drive the agent's optimiser. Give a function: optimizer -> scheduler.")
        self._sets_lr = is_ours and (callable(self.lr) or self.settings.final_lr_ratio != 1)
        self._decay = Linear(1, self.settings.final_lr_ratio, self.settings.lr_decay_steps)
        if self._sets_lr:
            for group in self.optimizer.param_groups:
                group["scheduled_lr"] = group["lr"]
        is_adam = is_ours and self.settings.algorithm == "adam" and self.settings.max_grad_value is None
        self._has_fast_adam = is_adam and self.settings.fast_paths and self.parameters[0].is_cpu

    def __call__(self, t: int) -> float | Tensor:
        """Apply the gradients that backward passes have left, clear them, and return their norm before clipping.

        Gradients that are not finite are dropped.
        """
        if self.group.size > 1:
            for p in (p for p in self.parameters if p.requires_grad and p.grad is None):
                p.grad = torch.zeros_like(p)  # another rank's batch may have reached it
            self.group.average(self._gradients())
        if self._sets_lr:
            self._set_lr(t)
        rates = [] if self.lr_factor == 1 else [(group, group["lr"]) for group in self.optimizer.param_groups]
        for group, lr in rates:
            group["lr"] = lr * self.lr_factor
        norm = self._clip_and_step()
        for group, lr in rates:
            group["lr"] = lr
        self.clear()
        if isinstance(norm, float) and not math.isfinite(norm):
            return norm
        if self.scheduler is not None:
            self.scheduler.step()
        if self.group.size > 1 and isinstance(self.optimizer, Soap) and is_refreshed(self.count):
            self.group.average([p.detach() for p in self.parameters])  # unlike CPUs find unlike eigenvectors
        self.count += 1
        return norm

    def _clip_and_step(self) -> float | Tensor:
        settings = self.settings
        found = kernels.adam.step_adam(self.optimizer, settings.max_grad_norm) if self._has_fast_adam else None
        if found is not None:
            return found
        norm = left = self._norm()
        if isinstance(norm, float) and not math.isfinite(norm):
            return norm
        if settings.max_grad_value is not None:
            nn.utils.clip_grad_value_(self.parameters, settings.max_grad_value)
            left = self._norm()
        # On a GPU, scaling by 1 costs less than asking.
        if settings.max_grad_norm is not None and (isinstance(left, Tensor) or left > settings.max_grad_norm):
            nn.utils.clip_grads_with_norm_(self.parameters, settings.max_grad_norm, torch.as_tensor(left))
        if isinstance(norm, Tensor):
            self._step_unless((0 * norm).nan_to_num_(1.0))
        else:
            self.optimizer.step()
        return norm

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def load_optimizer(self, saved: dict[str, Any], keep_settings: bool) -> None:
        """Take an optimiser's state, if it came from the same kind of optimiser.

        With `keep_settings`, the learning rate and the like stay as this agent was given them.
        """
        ours, theirs = self.optimizer.state_dict()["param_groups"], saved["param_groups"]
        count = sum(len(group["params"]) for group in theirs)
        if 0 < (added := sum(len(group["params"]) for group in ours) - count) <= self._n_extra:  # by parts
            theirs = [*theirs[:-1], {**theirs[-1], "params": [*theirs[-1]["params"], *range(count, count + added)]}]
        if list(map(_kind, ours)) != list(map(_kind, theirs)):
            warnings.warn("The saved optimiser is of another kind, so this agent's starts afresh.", stacklevel=2)
            return
        groups = [a if keep_settings else {**b, "fused": a.get("fused")} for a, b in zip(ours, theirs)]
        self.optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
        for parameter, state in self.optimizer.state.items():  # fused kernels need the parameter's memory layout
            for name, value in state.items():
                if isinstance(value, Tensor):
                    like = parameter if value.shape == parameter.shape and value.ndim else value
                    state[name] = torch.empty_like(like).copy_(value)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["optimizer"] is not None:
            self.load_optimizer(state["optimizer"], keep_settings=False)
        if self.scheduler is not None and state["scheduler"] is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        self.count, self.lr_factor = state["count"], state.get("lr_factor", 1.0)
        self.clear()

    def _step_unless(self, dropped: Tensor) -> None:
        """Without waiting to learn whether `dropped` is 1. A fused optimiser then rests, and any other gets zeros."""
        if self.optimizer.defaults.get("fused") and not dropped.is_mps:  # whose kernels cannot rest
            vars(self.optimizer)["found_inf"] = dropped  # as torch.amp.GradScaler tells it
        else:
            mask = dropped.bool()
            for gradient in self._gradients():
                gradient.masked_fill_(mask, 0)
        self.optimizer.step()
        vars(self.optimizer).pop("found_inf", None)

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self.parameters if p.grad is not None]

    def _norm(self) -> float | Tensor:
        norm = nn.utils.get_total_norm(self._gradients())
        return float(norm) if norm.is_cpu else norm

    def _set_lr(self, t: int) -> None:
        """A rate that is not the one last scheduled was set by the user, as PFRL's hooks do, and is left alone."""
        lr = self.clock.value(self.lr, t)
        decay = self.clock.value(self._decay, t)
        for group, own, ratio in zip(self.optimizer.param_groups, self._own_lrs, self._lr_ratios):
            if group["lr"] == group.get("scheduled_lr", group["lr"]):
                undecayed = own if own is not None else lr if ratio is None else lr * ratio
                group["lr"] = group["scheduled_lr"] = undecayed * decay


def _kind(group: dict[str, Any]) -> tuple[int, ...]:
    constants = (name in group for name in ("betas", "alpha", "decay", "square_momentum"))
    return len(group["params"]), group.get("centered", True), *constants
