"""What the online and the target network make of one batch."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.learners.augmentation import Augmentation
from backtrail.learners.head import ActionValues, Distribution, Valuation
from backtrail.learners.unroll import at_rows, cut
from backtrail.nn.cores import Previous, State
from backtrail.nn.modes import training_mode
from backtrail.nn.network import Network, Obs
from backtrail.replay.batch import Batch, Rows


class Networks(NamedTuple):
    online: Network
    target: Network
    valuation: Valuation
    bootstrap: Callable[["Values", Rows], Distribution]


@dataclasses.dataclass
class Tensors:
    """A batch on the device. `noise` is the state of the stream that noisy layers draw from.

    A recurrent network has all of its windows' rows in `window`, and the two networks' `states` after the burn-in.
    """

    batch: Batch
    augmentation: Augmentation
    noise: Any = None
    window: tuple[Obs, Previous | None] = (), None
    states: list[State] = dataclasses.field(default_factory=list)
    _frames: dict[Hashable, tuple[Rows, Obs]] = dataclasses.field(default_factory=dict)

    def observations(self, rows: Rows) -> Obs:
        """Feed-forward: the augmented observations at `rows`, in one axis. Each set of rows is read once."""
        span = slice(rows, rows + 1 or None) if isinstance(rows, int) else rows
        key = range(self.batch.rows)[span] if isinstance(span, slice) else id(rows)
        if key not in self._frames:
            lead = self.shape_at(rows)
            obs = tuple([x.flatten(0, len(lead) - 1) for x in self.batch.stored_observations(rows)])
            self._frames[key] = rows, self.augmentation(obs)
        return self._frames[key][1]

    def shape_at(self, rows: Rows) -> tuple[int, ...]:
        """[..., B]"""
        if isinstance(rows, int | slice):
            return *([] if isinstance(rows, int) else [len(range(self.batch.rows)[rows])]), self.batch.size
        return np.broadcast_shapes(rows.shape, (self.batch.size,))


class Values:
    """The networks' view of a batch. `online` is `ActionValues` [T, B] at the trained steps, with gradients.

    `rows` below are an index, a slice, or indices [..., B] into the batch's R + 1 rows. Nothing else is computed
    until it is asked for. An auxiliary loss also has `td_loss`, the head's mean loss without its gradient.
    """

    td_loss: Tensor

    def __init__(self, networks: Networks, tensors: Tensors) -> None:
        self.networks, self.tensors, self.batch = networks, tensors, tensors.batch
        trained = slice(self.batch.length)
        self._last: dict[Network, tuple[Rows, ActionValues]] = {}
        with training_mode(networks.online, self.batch.valid[trained] if self.batch.length > 1 else None):
            if networks.online.state_size:
                obs, previous = tensors.window
                output, embedding, self._state = networks.online(*cut(obs, tensors.states[0], previous, trained))
            else:
                output, embedding = (x[None] for x in networks.online.step(tensors.observations(0)))
        self.online = ActionValues(networks.valuation, output, embedding, self.batch.legal(trained))

    def bootstrap(self, rows: Rows) -> Distribution:
        """The target network's returns at `rows` for the best legal action, which `double` lets the online one pick."""
        return self.networks.bootstrap(self, rows)

    def target_at(self, rows: Rows) -> ActionValues:
        """The target network's `ActionValues` at `rows`, without gradients."""
        return self._at(self.networks.target, rows)

    def online_at(self, rows: Rows) -> ActionValues:
        """The online network's `ActionValues` at `rows`, without gradients."""
        return self._at(self.networks.online, rows)

    def actions_taken(self) -> Tensor:
        """[T, B]"""
        return self.batch.action[: self.batch.length]

    def _at(self, network: Network, rows: Rows) -> ActionValues:
        if network not in self._last or self._last[network][0] is not rows:
            self._last[network] = rows, self._computed(network, rows)
        if torch.is_grad_enabled():  # an auxiliary loss asked, and may go on to use the network
            self.networks.online.set_training(True)
        return self._last[network][1]

    def _computed(self, network: Network, rows: Rows) -> ActionValues:
        batch = self.batch
        if network.state_size:
            output, embedding = self._online_rows if network is self.networks.online else self._target_rows
            output, embedding = at_rows(output, rows, batch), at_rows(embedding, rows, batch)
        else:
            network.set_training(False)
            with torch.no_grad():
                found = network.step(self.tensors.observations(rows))
            output, embedding = (x.unflatten(0, self.tensors.shape_at(rows)) for x in found)
        return ActionValues(self.networks.valuation, output, embedding, batch.legal(rows))

    @functools.cached_property
    def _target_rows(self) -> tuple[Tensor, Tensor]:
        return self._unroll(self.networks.target, self.tensors.states[1], slice(None))

    @functools.cached_property
    def _online_rows(self) -> tuple[Tensor, Tensor]:
        """The trained steps' values serve again: only the rows after them are new."""
        if len(self.tensors.window[0][0]) == self.batch.length:
            return self.online.output.detach(), self.online.embedding.detach()
        output, embedding = self._unroll(self.networks.online, self._state, slice(self.batch.length, None))
        return torch.cat([self.online.output.detach(), output]), torch.cat([self.online.embedding.detach(), embedding])

    @torch.no_grad()
    def _unroll(self, network: Network, state: State, time: slice) -> tuple[Tensor, Tensor]:
        network.set_training(False)
        obs, previous = self.tensors.window
        output, embedding, _ = network(*cut(obs, state, previous, time))
        return output, embedding
