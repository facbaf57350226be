"""Adam's step without the optimiser's bookkeeping, which takes longer than the step itself on a small network."""

import torch
from torch.optim import optimizer as optimizers
from torch.optim.adam import adam


def step_adam(optimizer: torch.optim.Optimizer) -> bool:
    """Do what `step` of a fused `torch.optim.Adam` would. False, with nothing done, where only `step` can."""
    # PyTorch has no public way to ask for an optimiser's hooks.
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    hooks += optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks  # type: ignore[assignment]
    if any(hooks) or "step" in vars(optimizer) or len(optimizer.param_groups) > 1:
        return False
    (group,) = optimizer.param_groups
    weights = group["params"]
    gradients, states = [p.grad for p in weights], [optimizer.state.get(p) for p in weights]
    if group["amsgrad"] or not all(states) or any([gradient is None for gradient in gradients]):
        return False
    means, squares, steps = ([state[name] for state in states if state] for name in ("exp_avg", "exp_avg_sq", "step"))
    beta1, beta2 = group["betas"]
    with torch.no_grad():
        adam(
            weights, gradients, means, squares, [], steps, foreach=False, fused=True, amsgrad=False,
            beta1=beta1, beta2=beta2, lr=group["lr"], eps=group["eps"], maximize=group["maximize"],
            weight_decay=group["weight_decay"], decoupled_weight_decay=group["decoupled_weight_decay"],
        )  # fmt: skip
    return True
