"""Q-learning targets and losses."""

import torch
from torch import Tensor

RESCALING_EPSILON = 1e-3


def rescale(x: Tensor) -> Tensor:
    """R2D2's `h(x) = sign(x)(sqrt(|x| + 1) − 1) + εx`, in a form that keeps its precision near 0."""
    return x / (torch.sqrt(x.abs() + 1) + 1) + RESCALING_EPSILON * x


def unrescale(y: Tensor) -> Tensor:
    """The inverse of `rescale`."""
    # With u = sqrt(|x| + 1) − 1, |y| = εu² + (1 + 2ε)u. This root of it subtracts no near-equal numbers.
    b = 1 + 2 * RESCALING_EPSILON
    u = 2 * y / (b + torch.sqrt(b * b + 4 * RESCALING_EPSILON * y.abs()))
    return u * (u.abs() + 2)


def bootstrap_value(q_t: Tensor, selector_t: Tensor | None = None, legal_t: Tensor | None = None) -> Tensor:
    """The value in `q_t` [..., A] of the best legal action. Double Q lets `selector_t` say which that is.

    Where nothing is legal, as may happen on a terminal step, the result is finite and means nothing.
    """
    if selector_t is None and legal_t is None:
        return q_t.amax(-1)
    scores = q_t if selector_t is None else selector_t
    if legal_t is not None:
        scores = scores.masked_fill(~legal_t, -torch.inf)
    return q_t.gather(-1, scores.argmax(-1, keepdim=True)).squeeze(-1)


def td_target(returns: Tensor, discount: Tensor, v_t: Tensor, rescaled: bool = False) -> Tensor:
    """`R + γ^k v`, or `h(R + γ^k h⁻¹(v))` for a network that learns rescaled values."""
    if rescaled:
        return rescale(torch.addcmul(returns, discount, unrescale(v_t)))
    return torch.addcmul(returns, discount, v_t)


def action_gap(q_tm1: Tensor, taken: Tensor, legal_tm1: Tensor | None = None) -> Tensor:
    """How far the action taken falls short of the best legal one, up to 1.

    Advantage learning (Bellemare et al. 2016) takes a share of this off the target. The best action keeps its value
    and the others fall, so that noise is less likely to put one of them on top.
    """
    return (bootstrap_value(q_tm1, None, legal_tm1) - taken).clamp(0, 1)


def td_loss(q_tm1: Tensor, target: Tensor, huber: bool) -> Tensor:
    """For each element, the Huber loss with threshold 1, or half the squared error."""
    return torch.nn.functional.huber_loss(q_tm1, target, reduction="none", delta=1.0 if huber else _NEVER)


_NEVER = 1e30  # a threshold that no error reaches: Huber's loss is then half the square, in one fused call
