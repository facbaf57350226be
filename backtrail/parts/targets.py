"""The built-in targets."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from backtrail.base.checks import require_number
from backtrail.base.errors import UsageError
from backtrail.learners.part import Context
from backtrail.learners.target import Backup, Target
from backtrail.learners.values import Values
from backtrail.ops.returns import lambda_weights
from backtrail.ops.scan import lambda_returns
from backtrail.ops.td import select, soft_policy
from backtrail.replay.batch import Batch


@dataclass
class NStep(Target):
    """The rewards of `n_step` steps, and then the best legal action's value. It obeys `double`."""

    def __call__(self, batch: Batch, values: Values) -> Backup:
        returns, discount, bootstrap_index = batch.n_step_returns()
        return Backup(returns, discount, values.bootstrap(bootstrap_index))


@dataclass
class QLambda(Target):
    """Peng's Q(λ), cut at `n_step` steps: a mixture of the k-step targets, with weights that fall by `lambda_`."""

    lambda_: float = 0.8

    def __post_init__(self) -> None:
        require_number(self, "lambda_", 0, 1)

    def setup(self, context: Context) -> None:
        super().setup(context)
        if context.settings.n_step == 1:
            raise UsageError("Q(λ) mixes the returns of up to n_step steps, so with n_step=1 λ does nothing. Raise it.")

    def __call__(self, batch: Batch, values: Values) -> Backup:
        returns, discount, index = map(torch.stack, zip(*map(batch.n_step_returns, range(1, batch.n_step + 1))))
        weights = batch.read(lambda x: lambda_weights(self.lambda_, x.n_step))
        return Backup(returns, discount, values.bootstrap(index), weights)


@dataclass
class LambdaReturn(Target):
    """Peng's Q(λ), swept backwards along each window: `G = r + γ·(λ·G′ + (1 − λ)·V′)`, with `lambda_` for λ.

    It needs each row's value once, so whole episodes cost no more than single steps. It learns the mean return, and
    obeys `double`. It does not stop at an action that is no longer the greedy one, as Watkins's does: where actions are
    worth nearly the same, the greedy one changes with every update, and returns would be cut to a step or two.
    """

    lambda_: float = 0.8

    def __post_init__(self) -> None:
        require_number(self, "lambda_", 0, 1)

    def setup(self, context: Context) -> None:
        super().setup(context)
        if not context.valuation.head.is_scalar:
            raise UsageError("LambdaReturn sweeps back mean returns, not their distribution. Use QLambda or NStep.")
        if context.settings.n_step == 1 and not context.settings.recurrent:
            raise UsageError("Without recurrence a window has n_step steps, so with n_step=1 λ does nothing. Raise it.")

    def __call__(self, batch: Batch, values: Values) -> Backup:
        later, goes_on = slice(1, None), functional.pad(batch.valid[1:], (0, 0, 0, 1))
        discount = batch.read(lambda x: np.float32(x.gamma) * (x.steps.valid & ~x.steps.terminal))
        returns = lambda_returns(batch.reward, discount, values.bootstrap(later).mean(), self.lambda_ * goes_on)
        nothing = torch.zeros_like(returns[: batch.length])
        return Backup(returns[: batch.length], nothing, nothing)


@dataclass
class Munchausen(Target):
    """Munchausen DQN (Vieillard et al. 2020), with the policy `π = softmax(Q / temperature)`.

    It adds `alpha · max(temperature · log π(a|s), clip)` to the first reward, and bootstraps from π's soft value.
    With `double`, the online network gives the π that it bootstraps by. `temperature` and `clip` are as published for
    rewards of ±1, and `normalize_returns` scales them with the rewards.
    """

    alpha: float = 0.9
    temperature: float = 0.03
    clip: float = -1.0

    def __post_init__(self) -> None:
        require_number(self, "alpha", 0, 1)
        require_number(self, "temperature", above=True)
        require_number(self, "clip", -math.inf, 0)

    def __call__(self, batch: Batch, values: Values) -> Backup:
        returns, discount, bootstrap_index = batch.n_step_returns()
        here, there = values.target_at(slice(batch.length)), values.target_at(bootstrap_index)
        temperature, clip = (x * self.context.network.units.scale_for(returns) for x in (self.temperature, self.clip))
        _, log_policy = soft_policy(here.scores, temperature, here.legal)
        bonus = self.alpha * select(log_policy, values.actions_taken()).clamp(min=clip)
        selector = values.online_at(bootstrap_index) if getattr(self.context.settings, "double", False) else there
        policy, log_policy = soft_policy(selector.scores, temperature, selector.legal)
        entropy = -(policy * log_policy).sum(-1)
        return Backup(returns + bonus + discount * entropy, discount, there.distribution.under(policy))
