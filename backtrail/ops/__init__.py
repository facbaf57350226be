"""The papers' equations as pure functions. Time is the first axis and the batch the second.

What needs a gradient takes tensors. Bookkeeping on small host arrays takes NumPy, whose calls cost less.
"""

from backtrail.ops.distributional import categorical_projection, cvar, quantile_huber_loss
from backtrail.ops.mixed_actions import gumbel_softmax
from backtrail.ops.planning import margin_loss, trajectory_backup
from backtrail.ops.policy import categorical, gaussian, leave_one_out_mean
from backtrail.ops.priorities import importance_weights, mixed_priority
from backtrail.ops.returns import gae, lambda_weights, n_step_returns, reward_to_go
from backtrail.ops.scan import lambda_returns
from backtrail.ops.squashing import smoothed_action, squashed_gaussian
from backtrail.ops.td import (
    action_gap,
    bootstrap_value,
    greedy_action,
    rescale,
    select,
    soft_policy,
    td_loss,
    td_target,
    unrescale,
)

__all__ = [
    "action_gap",
    "bootstrap_value",
    "categorical",
    "categorical_projection",
    "cvar",
    "gae",
    "gaussian",
    "greedy_action",
    "gumbel_softmax",
    "importance_weights",
    "lambda_returns",
    "lambda_weights",
    "leave_one_out_mean",
    "margin_loss",
    "mixed_priority",
    "n_step_returns",
    "quantile_huber_loss",
    "rescale",
    "reward_to_go",
    "select",
    "smoothed_action",
    "soft_policy",
    "squashed_gaussian",
    "td_loss",
    "td_target",
    "trajectory_backup",
    "unrescale",
]
