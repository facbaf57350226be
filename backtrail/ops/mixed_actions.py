"""Actions that join choices and continuous parts in one flat vector [..., K].

`choices` [G, ..., K] marks the entries of each of up to G one-hot runs, and `box` [..., K] the continuous entries.
"""

import math

import torch
from torch import Tensor

_ILLEGAL = -1e9


def gumbel_softmax(logits: Tensor, gumbel: Tensor, choices: Tensor, legal: Tensor, temperature: float) -> Tensor:
    """A one-hot sample of each choice, with the gradient of its softmax relaxation (Jang et al. 2017).

    `logits` and their `gumbel` noise are [..., K]. `choices` [G, ..., K] marks each choice's entries, and `legal`
    those allowed. `temperature` is the relaxation's.
    """
    action, noisy = torch.zeros_like(logits), (logits + gumbel) / temperature
    for run in choices:
        soft = noisy.masked_fill(~(run & legal), _ILLEGAL).masked_fill(~run, 2 * _ILLEGAL).softmax(-1)
        hard = torch.zeros_like(soft).scatter_(-1, soft.argmax(-1, keepdim=True), 1.0)
        action = action + (hard + (soft - soft.detach())) * run
    return action


def log_prob_and_entropy(
    logits: Tensor, log_std: Tensor, action: Tensor, choices: Tensor, box: Tensor, legal: Tensor
) -> tuple[Tensor, Tensor]:
    """Both are summed over the marked entries. A choice is categorical, and the rest is Gaussian about tanh(logits)."""
    gaussian = log_std + 0.5 * math.log(2 * math.pi)
    log_prob = (-0.5 * ((action - logits.tanh()) / log_std.exp()).square() - gaussian) * box
    entropy = (gaussian + 0.5) * box
    for run in choices:
        log_p = logits.masked_fill(~(run & legal), _ILLEGAL).log_softmax(-1)
        counted = log_p * (run & legal)
        log_prob, entropy = log_prob + action * counted, entropy - log_p.exp() * counted
    return log_prob.sum(-1), entropy.sum(-1)
