"""A minibatch: raw steps, as replay holds them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.base.errors import UsageError, did_you_mean
from backtrail.kernels.hooks import is_traced
from backtrail.nn.device import narrowed, to_host, upload
from backtrail.ops.priorities import mixed_priority
from backtrail.ops.returns import n_step_returns
from backtrail.replay.store import Steps, Store
from backtrail.replay.windows import Windows
from backtrail.tracing.recording import mapped, read

USER_COLUMN = "user/"  # starts the store's names for the user's columns
_ONE = np.ones(1, np.float32)
Rows = int | slice | np.ndarray | Tensor


class Horizon(NamedTuple):
    """The values that `gamma` and `n_step` have at some time."""

    gamma: float
    n_step: int


class NStepReturns(NamedTuple):
    """Each is [T, B]. `bootstrap_index` is the row of the batch whose value is still to be added."""

    returns: Tensor
    discount: Tensor
    bootstrap_index: Tensor


def weighted_sum(losses: Tensor, weight: Tensor) -> Tensor:
    """Refuses `losses` that would broadcast with the `weight` [T, B] to another shape. [B] will do where T is 1."""
    shape = tuple(getattr(losses, "shape", ()))
    if shape not in (weight.shape, ()) and (1, *shape) != weight.shape:
        raise UsageError(
            f"batch.mean takes a loss for each trained step, of shape {tuple(weight.shape)}, which is [T, B], not "
            f"{shape}. Sum or drop any further axis, and cut rows to [: batch.length]."
        )
    return (losses * weight).sum()


class Batch:
    """B windows of R steps, with R + 1 rows of observations. Time is the first axis.

    The first `length` steps (T) are trained: one, unless the agent is recurrent. The rest are there for targets
    and auxiliary losses. Past its episode's end a window is not `valid`, and repeats its last row. Nothing is read
    or moved to the device until it is asked for. `size` is B, `starts` are the windows' ids in replay, `t` is
    the step of the update, and `gamma` and `n_step` are those settings' values then. With `tape_length` B is 1, and
    the windows lie end to end, each followed by a row that is not `valid`.
    """

    def __init__(
        self,
        windows: Windows,
        starts: np.ndarray,
        weights: np.ndarray | None,
        horizon: Horizon,
        masked: bool,
        device: torch.device,
        t: int,
    ) -> None:
        self.windows, self.store, self.starts, self.weights = windows, windows.store, starts, weights
        self.gamma, self.n_step, self.masked, self.device, self.t = horizon.gamma, horizon.n_step, masked, device, t
        self._lay_out()
        self.rows, self.size = self.steps.slots.shape
        self.shapes = self.size, self.rows, self.length, self.n_step, masked, weights is None
        self._host_returns: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def _lay_out(self) -> None:
        windows, starts = self.windows, self.starts
        self.steps, self.length = self.store.read_trajectory(starts, windows.span), 1
        if windows.length > 1:
            self.length = int(self.steps.valid[: windows.length].any(1).sum())
            count = self.length + windows.reach - 1
            self.steps = Steps(self.steps.slots[: count + 1], *(array[:count] for array in self.steps[1:]))

    def window_priorities(self, error: np.ndarray, eta: float) -> np.ndarray:
        """`ops.mixed_priority` with `eta` for each of `starts`, from the trained steps' `error` [T, B]."""
        return mixed_priority(error, self.steps.valid[: self.length], eta)

    def read(self, function: Callable[["Batch"], Any]) -> Any:
        """The NumPy arrays that `function(batch)` gives, as tensors on the device. A traced loss calls it each time."""
        return read(self, function, functools.partial(upload, device=self.device))

    @functools.cached_property
    def action(self) -> Tensor:
        """[R, B], counted from 0."""
        return self.read(lambda x: x.steps.action.astype(np.int64) if x.steps.action.ndim == 2 else x.steps.action)

    @functools.cached_property
    def reward(self) -> Tensor:
        """[R, B], as it is learned from."""
        return self.read(lambda x: x.steps.reward)

    @functools.cached_property
    def terminal(self) -> Tensor:
        """[R, B]: no value flows back past these steps."""
        return self.read(lambda x: x.steps.terminal)

    @functools.cached_property
    def valid(self) -> Tensor:
        """[R, B]: the steps that really happened."""
        return self.read(lambda x: x.steps.valid)

    @functools.cached_property
    def loss_weight(self) -> Tensor:
        """[T, B]: each trained step's weight in the loss, with the sampler's weights in it."""
        valid = self.valid[: self.length].float()
        return valid / valid.sum() * self.read(lambda x: _ONE if x.weights is None else x.weights)

    def mean(self, losses: Tensor) -> Tensor:
        """The weighted mean of `losses` [T, B] over the valid steps."""
        return weighted_sum(losses, self.loss_weight)

    def unweighted_mean(self, values: Tensor) -> Tensor:
        if self.length == 1:
            return values.sum() / self.size
        valid = self.valid[: self.length]
        return (values * valid).sum() / valid.sum()

    def n_step_returns(self, n: int | None = None) -> NStepReturns:
        """From each trained step, the return over `n` steps, or `n_step`, or as many as the episode has left."""
        if (n := n or self.n_step) not in self._returns:
            self._returns[n] = NStepReturns(*self.read(lambda x: x.host_n_step_returns(n)))
        return self._returns[n]

    @functools.cached_property
    def _returns(self) -> dict[int, NStepReturns]:
        return {}

    def host_n_step_returns(self, n: int | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        n, steps = n or self.n_step, self.steps
        if n in self._host_returns:
            return self._host_returns[n]
        if n > self.windows.reach:
            raise UsageError(
                f"A {n}-step return is needed, but windows reach {self.windows.reach} steps ahead. Give your part a "
                "`steps` of at least that. A function for n_step must be at its largest at step 0."
            )
        span = slice(self.length + n - 1)
        returns, discount, index = n_step_returns(
            steps.reward[span], steps.terminal[span], steps.valid[span], self.gamma, n
        )
        if self.length > 1:
            index += np.arange(self.length)[:, None]
        self._host_returns[n] = returns, discount, index
        return returns, discount, index

    def observations(self, rows: Rows) -> tuple[Tensor, ...]:
        """A tensor for each stored array, with floats as float32. `rows` is an index, a slice, or indices [..., B]."""
        return tuple([x.float() if x.dtype == torch.float64 else x for x in self.stored_observations(rows)])

    def stored_observations(self, rows: Rows) -> tuple[Tensor, ...]:
        """Those `rows` in the dtype that the network's units read, which may be float64."""
        return self.at(rows, lambda store, slots: store.read(slots))

    def legal(self, rows: Rows) -> Tensor | None:
        """The action masks [..., B, A] at these `rows`, or None if there have been none."""
        return self.at(rows, lambda store, slots: ~store.columns["illegal"][slots]) if self.masked else None

    def at(self, rows: Rows, function: Callable[[Store, np.ndarray], Any]) -> Any:
        """What `function` reads of the store at the slots of these `rows`, as tensors."""
        for n, returns in self._returns.items():
            if rows is returns.bootstrap_index:
                return self.read(lambda x, n=n: function(x.store, x.slots(x.host_n_step_returns(n)[2])))  # type: ignore[misc]
        if isinstance(rows, Tensor) and (is_traced() or not rows.is_cpu):  # NumPy cannot know which they are
            index = rows, torch.arange(self.size, device=rows.device)
            return mapped(lambda x: x[index], self.at(slice(None), function))
        return self.read(lambda x: function(x.store, x.slots(rows)))

    def column(self, name: str) -> Tensor:
        """[R, B, ...]: your own column of this `name`. It is 0 where a step was stored without it."""
        return self.read(lambda x: x._column(name))

    def _column(self, name: str) -> np.ndarray:
        if USER_COLUMN + name not in self.store.columns:
            known = [key.removeprefix(USER_COLUMN) for key in self.store.columns if key.startswith(USER_COLUMN)]
            raise UsageError(
                f"Replay has no column {name!r}.{did_you_mean(name, known)} Store it with the agent's columns=, or "
                "with the episodes that you add."
            )
        return narrowed(self.store.columns[USER_COLUMN + name][self.steps.slots[:-1]])

    def slots(self, rows: Rows) -> np.ndarray:
        slots = self.steps.slots
        return slots[rows] if isinstance(rows, int | slice) else slots[to_host(rows), np.arange(self.size)]
