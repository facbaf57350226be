"""Adam's step without the optimiser's bookkeeping, which takes longer than the step itself on a small network."""

import torch
from torch.optim import optimizer as optimizers

_ONE = torch.ones(())


def step_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Do what `step` of a fused `torch.optim.Adam` would. False, with nothing done, where only `step` can."""
    # PyTorch has no public way to ask for an optimiser's hooks, or to reach the kernel without that bookkeeping.
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    hooks += optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks  # type: ignore[assignment]
    if any(hooks) or "step" in vars(optimizer) or len(optimizer.param_groups) > 1:
        return False
    (group,) = optimizer.param_groups
    weights = group["params"]
    if group["amsgrad"] or group["weight_decay"] or not weights[0].is_cpu:
        return False
    gradients, means, squares, steps = [], [], [], []
    for weight in weights:
        gradient, state = weight.grad, optimizer.state.get(weight)
        if gradient is None or not state:
            return False
        gradients.append(gradient)
        means.append(state["exp_avg"])
        squares.append(state["exp_avg_sq"])
        steps.append(state["step"])
    beta1, beta2 = group["betas"]
    torch._foreach_add_(steps, _ONE, alpha=1.0)
    with torch.set_grad_enabled(False):
        torch._fused_adam_(
            weights, gradients, means, squares, [], steps, lr=group["lr"], beta1=beta1, beta2=beta2,
            weight_decay=0.0, eps=group["eps"], amsgrad=False, maximize=group["maximize"],
        )  # fmt: skip
    return True
