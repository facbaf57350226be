"""What the online and the target network make of one batch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.learners.augmentation import Augmentation
from backtrail.learners.head import ActionValues, Distribution, Valuation
from backtrail.learners.unroll import burn_in, cut, inputs_at
from backtrail.nn.device import to_host, upload
from backtrail.nn.network import Network, Obs, Output
from backtrail.ops.td import action_gap, unrescale
from backtrail.replay.batch import Batch, Rows


class Networks(NamedTuple):
    online: Network
    target: Network
    valuation: Valuation
    train_step: Callable[[Obs], tuple[Tensor, Tensor]]  # the online network's `step` and `forward`, perhaps compiled
    train_unroll: Callable[..., Output]


class Values:
    """The networks' view of a batch. `online` is `ActionValues` [T, B] at the trained steps, with gradients.

    `rows` below are an index, a slice, or indices [..., B] into the batch's R + 1 rows. Nothing else is computed
    until it is asked for.
    """

    online: ActionValues

    def __init__(self, networks: Networks, batch: Batch, augmentation: Augmentation) -> None:
        self.networks, self.batch, self.augmentation = networks, batch, augmentation

    def target_at(self, rows: Rows) -> ActionValues:
        """The target network's `ActionValues` at `rows`, without gradients."""
        return self._at(self.networks.target, rows)

    def online_at(self, rows: Rows) -> ActionValues:
        """The online network's `ActionValues` at `rows`, without gradients."""
        return self._at(self.networks.online, rows)

    def bootstrap(self, rows: Rows) -> Distribution:
        """The target network's returns at `rows` for the best legal action, which `double` lets the online one pick."""
        values, settings = self.target_at(rows), self.networks.valuation.settings
        action = (self.online_at(rows) if settings.double else values).greedy
        found = values.distribution.of(action)
        if settings.double and settings.advantage_learning:
            # What was taken off an action that is not the target network's best is no loss of return. Left out, it
            # would be charged again at every step at which the networks disagree, and all values would sink.
            found = found.shifted(settings.advantage_learning * action_gap(values.q, found.mean(), values.legal))
        return found

    def actions_taken(self) -> Tensor:
        """[T, B]"""
        return self.batch.action[: self.batch.length]

    def taken(self, action: Tensor, target: Distribution) -> tuple[Tensor, Tensor]:
        head, settings = self.networks.valuation
        found = head.distribution(self.online.output.detach()).of(action)
        q = found._replace(atoms=unrescale(found.atoms)).mean() if settings.value_rescaling else found.mean()
        return q, found.mean() - target.mean()

    def _at(self, network: Network, rows: Rows) -> ActionValues:
        raise NotImplementedError


class TransitionValues(Values):
    """Feed-forward: only the rows that are asked for are ever read."""

    def __init__(self, networks: Networks, batch: Batch, augmentation: Augmentation) -> None:
        super().__init__(networks, batch, augmentation)
        self._last_read: tuple[Rows | None, Obs] = None, ()
        networks.online.set_training(True)
        with augmentation.applied(networks.online, batch.observations(0)) as obs:
            output, embedding = networks.train_step(obs)
        self.online = ActionValues(networks.valuation, output[None], embedding[None], batch.legal(slice(1)))

    def _at(self, network: Network, rows: Rows) -> ActionValues:
        batch, slots = self.batch, self.batch.slots(rows)
        if rows is not self._last_read[0]:
            self._last_read = rows, tuple([upload(x, batch.device) for x in batch.store.read(slots.ravel())])
        with self.augmentation.applied(network, self._last_read[1]) as obs:
            found = network.infer(obs, batch.device)
        output, embedding = (upload(x, batch.device).unflatten(0, slots.shape) for x in found)
        return ActionValues(self.networks.valuation, output, embedding, batch.legal(rows))


class WindowValues(Values):
    """Recurrent: each network runs along the windows once, after its burn-in."""

    def __init__(self, networks: Networks, batch: Batch, augmentation: Augmentation) -> None:
        super().__init__(networks, batch, augmentation)
        online, trained = networks.online, slice(batch.length)
        online.set_training(False)
        state, self._target_state = burn_in(
            batch.windows, batch.starts, [online, networks.target], batch.device, augmentation
        )
        self._last = int(batch.steps.valid.any(1).sum())  # later rows only repeat this one
        self._obs, self._previous = inputs_at(batch.store, batch.steps.slots[: self._last + 1], online, batch.device)
        online.set_training(True)
        obs, state, previous = cut(self._obs, state, self._previous, trained)
        with augmentation.applied(online, obs) as obs:
            output, embedding, self._state = networks.train_unroll(obs, state, previous)
        self.online = ActionValues(networks.valuation, output, embedding, batch.legal(trained))

    def _at(self, network: Network, rows: Rows) -> ActionValues:
        batch = self.batch
        time = np.arange(len(batch.steps.slots))[rows, None] if isinstance(rows, int | slice) else to_host(rows)
        index = upload(np.minimum(time, self._last), batch.device), torch.arange(len(batch.starts), device=batch.device)
        output, embedding = self._online_rows if network is self.networks.online else self._target_rows
        return ActionValues(self.networks.valuation, output[index], embedding[index], batch.legal(rows))

    @functools.cached_property
    def _target_rows(self) -> tuple[Tensor, Tensor]:
        return self._unroll(self.networks.target, self._target_state, slice(None))

    @functools.cached_property
    def _online_rows(self) -> tuple[Tensor, Tensor]:
        """The trained steps' values serve again: only the rows after them are new."""
        output, embedding = self._unroll(self.networks.online, self._state, slice(self.batch.length, None))
        return torch.cat([self.online.output.detach(), output]), torch.cat([self.online.embedding.detach(), embedding])

    @torch.no_grad()
    def _unroll(self, network: Network, state: Tensor, time: slice) -> tuple[Tensor, Tensor]:
        network.set_training(False)
        obs, state, previous = cut(self._obs, state, self._previous, time)
        with self.augmentation.applied(network, obs) as obs:
            output, embedding, _ = network(obs, state, previous)
        return output, embedding
