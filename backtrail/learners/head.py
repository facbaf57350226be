"""What a head is, and a network's output as action values."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.group import Group
from backtrail.learners.part import Part
from backtrail.nn.device import to_host, upload
from backtrail.nn.noise import Noise
from backtrail.nn.units import Units
from backtrail.ops.distributional import cvar
from backtrail.ops.td import action_gap, greedy_action, rescale, select, unrescale
from backtrail.replay.batch import Batch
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

    With `value_rescaling` or `normalize_returns` it works in those units throughout, and need not know. Set
    `takes_any_units` if it has no bounds in reward units. Then `normalize_returns` is on by default.
    """

    is_scalar = False  # whether it learns only the mean
    takes_any_units = False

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

    def batch_loss(self, batch: Batch, values: Any, target: Distribution) -> tuple[Tensor, Tensor]:
        """Write this in place of `loss` if it needs the `batch` or the networks' `values`, beside the `target`."""
        return self.loss(values.online.output, values.actions_taken(), target)

    def read(self, returned: Any, n_actions: int, noise: Noise) -> Tensor:
        """The output for `n_actions`, from what the user's whole network `returned`. `noise` is as in `layer`."""
        return returned

    def adapt(self, layer: nn.Module | None, output: Tensor, target: Distribution, group: Group) -> Any:
        """Called after each update with its `output` and `target`. `layer` is None for the user's whole network.

        `group.gather(value)` gives every rank's value under torchrun. Reading a tensor here waits for a GPU, so it may
        return a function instead, which is called once the update is over.
        """


class Valuation(NamedTuple):
    """All that it takes to read a network's output in reward units."""

    head: Head
    settings: QSettings
    units: Units

    def q(self, output: Tensor | np.ndarray, legal: Any = None) -> Any:
        """Expected returns, [..., A]. What advantage learning took off them is added back."""
        return self.unwidened(ActionValues(self, output).q, legal)

    def host_q(self, output: Tensor | np.ndarray, legal: np.ndarray | None) -> np.ndarray:
        """`q` as an array. NumPy is quicker than PyTorch on a few rows, so it does the work where the head allows."""
        return to_host(self.q(to_host(output) if vars(type(self.head)).get("takes_arrays") else output, legal))

    def distribution(self, output: Tensor | np.ndarray, legal: Any = None) -> Distribution:
        """The same as NumPy arrays of atoms, with every atom's probability."""
        found = ActionValues(self, output)
        atoms, probs, q = (to_host(x) for x in (*found.distribution, found.q))
        probs = 0 * atoms + 1 / atoms.shape[-1] if probs is None else np.array(probs)
        return Distribution._make((atoms + (self.unwidened(q, legal) - q)[..., None], probs))

    @property
    def lowers_illegal(self) -> bool:
        """Gaps are measured from the best action, so where masks are not at hand, no illegal one may seem to be it."""
        return bool(self.settings.advantage_learning) and self.units.scales_returns

    def taken_off(self, q: Any, taken: Any, legal: Any) -> Any:
        """What advantage learning takes off the action with the value `taken`, among those with the values `q`."""
        return self.settings.advantage_learning * action_gap(q, taken, legal, self.units.scale_for(q))

    def unwidened(self, q: Any, legal: Any) -> Any:
        share = self.settings.advantage_learning if self.units.loaded_gap_share is None else self.units.loaded_gap_share
        if not share:
            return q
        legal = None if legal is None else (upload(legal, q.device) if isinstance(q, Tensor) else legal)[..., None, :]
        return q + share * action_gap(q[..., None, :], q, legal, self.units.scale_for(q))

    def in_reward_units(self, atoms: Any) -> Any:
        atoms = unrescale(torch.as_tensor(atoms)) if self.settings.value_rescaling else atoms
        return atoms * self.units.scale_for(atoms) if self.units.scales_returns else atoms

    def in_learned_units(self, returns: Distribution) -> Distribution:
        if self.units.scales_returns:
            returns = returns._replace(atoms=returns.atoms / self.units.scale_for(returns.atoms))
        if not self.settings.value_rescaling:
            return returns
        returns = Distribution(returns.mean()[..., None]) if self.head.is_scalar else returns
        return returns._replace(atoms=rescale(returns.atoms))


class ActionValues:
    """A network's `output` and `embedding` at some rows, whatever its head. `legal` is the mask there, or None."""

    def __init__(self, valuation: Valuation, output: Any, embedding: Any = None, legal: Any = None) -> None:
        self.valuation, self.output, self.embedding, self.legal = valuation, output, embedding, legal

    @functools.cached_property
    def distribution(self) -> Distribution:
        """Each action's returns in reward units, [..., A, N]."""
        atoms, probs = self.valuation.head.distribution(self.output)
        return Distribution(self.valuation.in_reward_units(atoms), probs)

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
