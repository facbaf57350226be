"""Discounted sums of rewards."""

import itertools

import numpy as np

from backtrail import kernels
from backtrail.base.errors import UsageError


def n_step_returns(
    reward: np.ndarray, terminal: np.ndarray, valid: np.ndarray, gamma: float, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each t: `r_t + γ r_{t+1} + … + γ^(k−1) r_{t+k−1}`, the bootstrap's factor, and k.

    `reward`, `terminal` and `valid` are [T + n − 1, B] and the results [T, B]. k is `n` unless the valid steps run
    out or one is terminal. The factor is `gamma`^k, or 0 after a terminal step.
    """
    reward = np.ascontiguousarray(reward, np.result_type(reward, np.float32))
    flags = np.ascontiguousarray(terminal, bool), np.ascontiguousarray(valid, bool)
    if not (reward.ndim == 2 and reward.shape == flags[0].shape == flags[1].shape and 1 <= n <= len(reward)):
        raise UsageError(
            f"reward, terminal and valid must have one shape [T + n − 1, B], not {reward.shape} for n={n}."
        )
    return kernels.steps.sum_rewards(reward, *flags, float(gamma), int(n))


def reward_to_go(reward: np.ndarray, discount: np.ndarray, bootstrap: np.ndarray) -> np.ndarray:
    """`G[t] = reward[t] + discount[t] · G[t + 1]` over [T, B], from `G_T = bootstrap`."""
    if reward.ndim == 1:  # a step with Python's numbers takes a tenth of the time of one with NumPy's
        steps = zip(reward[::-1].tolist(), np.broadcast_to(discount, reward.shape)[::-1].tolist())
        sums = itertools.accumulate(steps, lambda following, x: x[0] + x[1] * following, initial=float(bootstrap))
        return np.array([*sums][:0:-1])
    returns = np.empty(reward.shape, np.float64)
    following = bootstrap
    for t in reversed(range(len(reward))):
        following = returns[t] = reward[t] + discount[t] * following
    return returns


def gae(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    lambda_: float,
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al. 2016): `A_t = δ_t + gamma · lambda_ · A_{t+1}` over [T, B].

    `δ = reward + gamma · next_value − value`. `next_value` is that of the observation that the step led to,
    and counts as 0 where the step `terminated`. The sum stops there, and wherever an episode `ended`, so a time limit
    stops it and still bootstraps. Adding `value` gives the λ-returns.
    """
    delta = np.asarray(reward, np.float64) + gamma * np.where(terminated, 0, next_value) - np.asarray(value)
    discount = np.broadcast_to(gamma * lambda_ * ~np.logical_or(terminated, ended), delta.shape)
    return reward_to_go(delta, discount, np.zeros(delta.shape[1:]))


def lambda_weights(lambda_: float, n: int) -> np.ndarray:
    """The weights of the 1- to `n`-step targets in a return with `lambda_` that is cut at n steps. They sum to 1."""
    weights = lambda_ ** np.arange(n, dtype=np.float64)
    weights[:-1] *= 1 - lambda_
    return weights.astype(np.float32)
