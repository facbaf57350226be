"""Policy-gradient maths."""

import numpy as np
import torch
from torch import Tensor


def log_softmax_over(logits: Tensor, legal: Tensor | None = None) -> Tensor:
    """The log-probabilities of `softmax(logits)` over the `legal` actions. The others' are very low, but finite."""
    if legal is not None:
        logits = logits.masked_fill(~legal, -1e9)  # so that 0 × log 0 is 0, and so is its gradient
    return logits.log_softmax(-1)


def categorical(logits: Tensor, action: Tensor, legal: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The log-probability of each `action`, and the entropy, under `softmax(logits)` over the `legal` actions."""
    log_p = log_softmax_over(logits, legal)
    return log_p.gather(-1, action[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)


def gaussian(mean: Tensor, log_std: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """The log-density of each `action`, and the entropy, under a diagonal Gaussian with this `mean` and `log_std`."""
    normal = torch.distributions.Normal(mean, log_std.exp(), validate_args=False)
    return normal.log_prob(action).sum(-1), normal.entropy().sum(-1)


def leave_one_out_mean(returns: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """For each step [T, B], the mean return from that step on in the batch's other episodes, or 0 if none got there.

    Leaving an episode's own return out keeps the baseline independent of its actions, and the gradient unbiased.

    `returns` count where they are `valid`.
    """
    own = returns * valid
    return (own.sum(1, keepdims=True) - own) / np.maximum(valid.sum(1, keepdims=True) - valid, 1)
