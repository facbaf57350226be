"""What a head is, and a network's output as action values."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.group import Group
from backtrail.learners.part import Part
from backtrail.nn.device import to_host
from backtrail.nn.noise import Noise
from backtrail.ops.distributional import cvar
from backtrail.ops.td import greedy_action, select, unrescale
from backtrail.settings.q import QSettings


class Distribution(NamedTuple):
    """Returns: `atoms` [..., N] with `probs` [..., N], or with equal chances where that is None.

    A plain value is one atom.
    """

    atoms: Tensor
    probs: Tensor | None = None

    def mean(self) -> Tensor:
        """[...]"""
        if self.probs is not None:
            return (self.atoms * self.probs).sum(-1)
        return self.atoms[..., 0] if self.atoms.shape[-1] == 1 else self.atoms.mean(-1)

    def of(self, action: Tensor) -> "Distribution":
        """From [..., A, N], that of each `action` [...]."""
        return Distribution(select(self.atoms, action), None if self.probs is None else select(self.probs, action))

    def shifted(self, by: Tensor) -> "Distribution":
        """Every return plus `by` [...]."""
        return self._replace(atoms=self.atoms + by[..., None])

    def under(self, policy: Tensor) -> "Distribution":
        """From [..., A, N], the average by a `policy` [..., A], atom by atom."""
        probs = None if self.probs is None else (self.probs * policy[..., None]).sum(-2)
        return Distribution((self.atoms * policy[..., None]).sum(-2), probs)


class Head(Part):
    """Says what the network's output is, and how it is learned. Subclass it and write these methods.

    With `value_rescaling` it works in rescaled units throughout, and need not know.
    """

    is_scalar = False  # whether it learns only the mean

    def layer(self, size: int, n_actions: int, dueling: bool, noise: Noise) -> nn.Module:
        """The module from an embedding [..., `size`] to the output for `n_actions`, `dueling` or not.

        It may draw from `noise.rng`, which is None where it must be deterministic.
        """
        raise NotImplementedError

    def distribution(self, output: Tensor) -> Distribution:
        """Each action's returns, [..., A, N], from the `output`."""
        raise NotImplementedError

    def loss(self, output: Tensor, action: Tensor, target: Distribution) -> tuple[Tensor, Tensor]:
        """The loss and the priority, both [T, B], of the `output` for each `action` against the `target` [T, B, M]."""
        raise NotImplementedError

    def read(self, returned: Any, n_actions: int, noise: Noise) -> Tensor:
        """The output for `n_actions`, from what the user's whole network `returned`. `noise` is as in `layer`."""
        return returned

    def adapt(self, layer: nn.Module | None, output: Tensor, target: Distribution, group: Group) -> None:
        """Called after each update with its `output` and `target`. `layer` is None for the user's whole network.

        `group.gather(value)` gives every rank's value under torchrun.
        """


class Valuation(NamedTuple):
    """All that it takes to read a network's output."""

    head: Head
    settings: QSettings

    def q(self, output: Tensor | np.ndarray) -> Any:
        """Means in reward units, [..., A]."""
        return ActionValues(self, output).q

    def distribution(self, output: Tensor | np.ndarray) -> Distribution:
        """As NumPy arrays in reward units, with every atom's probability."""
        atoms, probs = ActionValues(self, output).distribution
        both: list[Any] = [
            np.array(to_host(x)) for x in (atoms, 0 * atoms + 1 / atoms.shape[-1] if probs is None else probs)
        ]
        return Distribution(*both)


class ActionValues:
    """A network's `output` and `embedding` at some rows, whatever its head. `legal` is the mask there, or None."""

    def __init__(self, valuation: Valuation, output: Any, embedding: Any = None, legal: Any = None) -> None:
        self.valuation, self.output, self.embedding, self.legal = valuation, output, embedding, legal

    @functools.cached_property
    def distribution(self) -> Distribution:
        """Each action's returns in reward units, [..., A, N]."""
        head, settings = self.valuation
        found = head.distribution(self.output)
        return found._replace(atoms=unrescale(torch.as_tensor(found.atoms))) if settings.value_rescaling else found

    @property
    def q(self) -> Tensor:
        """Their means, [..., A]."""
        return self.distribution.mean()

    @property
    def scores(self) -> Tensor:
        """What a greedy policy goes by, [..., A]: `q`, or the CVaR."""
        alpha = self.valuation.settings.cvar
        return self.q if alpha == 1 else cvar(*self.distribution, alpha)

    @property
    def greedy(self) -> Tensor:
        """The best legal action, [...]."""
        return greedy_action(self.scores, self.legal)
