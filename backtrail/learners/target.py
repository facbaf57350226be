"""What a target is."""

from typing import NamedTuple

import torch
from torch import Tensor

from backtrail.learners.head import Distribution
from backtrail.learners.part import Part
from backtrail.learners.values import Values
from backtrail.ops.td import td_target
from backtrail.replay.batch import Batch


class Backup(NamedTuple):
    """The target `returns + discount · bootstrap` of each trained step, in reward units.

    `returns` and `discount` are [T, B]. `bootstrap` is a `Distribution` [T, B, N], or plain values [T, B].
    With `weights` [K] or [K, T, B], each has a first axis K, and the target is that mixture of K backups.
    """

    returns: Tensor
    discount: Tensor
    bootstrap: Distribution | Tensor
    weights: Tensor | None = None

    def distribution(self) -> Distribution:
        returns, discount, bootstrap, weights = self
        atoms, probs = bootstrap if isinstance(bootstrap, Distribution) else (bootstrap[..., None], None)
        atoms = td_target(returns[..., None], discount[..., None], atoms)
        if weights is None:
            return Distribution(atoms, probs)
        probs = torch.full_like(atoms, 1 / atoms.shape[-1]) if probs is None else probs
        probs = probs * weights.reshape(*weights.shape, *[1] * (atoms.ndim - weights.ndim))
        return Distribution(atoms.movedim(0, -2).flatten(-2), probs.movedim(0, -2).flatten(-2))


class Target(Part):
    """Says what each trained step's value should have been. It runs without gradients.

    Set `steps` if it reads further ahead than `n_step`.
    """

    steps = 1

    def __call__(self, batch: Batch, values: Values) -> Backup:
        """The `Backup` of the trained steps of `batch`. `values` are the networks' view of it."""
        raise NotImplementedError
