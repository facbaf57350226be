"""EVA's trajectory-centric planning (Hansen et al. 2018), and the loss that imitates a plan."""

import numpy as np
import torch
from torch import Tensor

FAR = 1e30  # below any value, and finite, so that the difference of two is 0


def trajectory_backup(
    q: np.ndarray,
    action: np.ndarray,
    reward: np.ndarray,
    terminal: np.ndarray,
    valid: np.ndarray,
    gamma: float,
    legal: np.ndarray | None = None,
) -> np.ndarray:
    """Q_NP [T, B, A] along B remembered trajectories.

    `q` and `legal` are [T + 1, B, A]; `action`, `reward`, `terminal` and `valid` are [T, B]. Going backwards, the
    action taken gets `r_t + gamma·max_a Q_NP(s_{t+1}, a)`, or `r_t` alone on a terminal step. Other actions, and
    every state from the first step that is not valid, keep the network's value.
    """
    options = q if legal is None else np.where(legal | ~legal.any(-1, keepdims=True), q, -np.inf)
    taken = action[..., None] == np.arange(q.shape[-1])
    replaced = taken & valid[..., None]
    best_other = np.where(replaced, -np.inf, options[:-1]).max(-1)
    discount = np.where(terminal, np.float32(0), np.float32(gamma))
    reward = np.where(valid, reward, -np.inf)  # so that the maximum below ignores steps that never happened
    backed_up = np.empty(action.shape, q.dtype)
    value = options[-1].max(-1)
    for t in reversed(range(len(action))):
        backed_up[t] = reward[t] + discount[t] * value
        value = np.maximum(backed_up[t], best_other[t])
    return np.where(replaced, backed_up[..., None], q[:-1])


def margin_loss(q: Tensor, wanted: Tensor, margin: float, legal: Tensor | None = None) -> Tensor:
    """`max(0, margin + the best other action's q − the best wanted one's)`, from `q` and `wanted` [..., A].

    It is 0 where no action is wanted, or every `legal` one (Hester et al. 2018).
    """
    is_rival = ~wanted if legal is None else legal & ~wanted
    best_wanted, best_rival = (torch.where(marks, q, -FAR).amax(-1) for marks in (wanted, is_rival))
    return (margin + best_rival - best_wanted).relu() * wanted.float().amax(-1)
