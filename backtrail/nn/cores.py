"""Recurrent cores. Their state is one flat tensor [B, S], which is zero at an episode's start."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.errors import UsageError
from backtrail.nn.device import to_host, upload
from backtrail.ops.scan import scan
from backtrail.ops.td import rescale

Previous = tuple[Tensor, Tensor]  # the action (−1 at an episode's start) and reward before each step, [T, B]
Kind = str | nn.Module | Callable[[int], nn.Module]
SHORTEST, LONGEST = 2.0, 1000.0  # in steps: the linear core's time scales at the start
MOST_PADDED = 4  # times their own steps, that sequences may take up side by side


class Restarts(NamedTuple):
    """Stands for the state where sequences lie end to end. Each begins where `first` [T, B] is true, from `state`."""

    first: Tensor
    state: Tensor  # [T, B, S]


State = Tensor | Restarts


def split(state: State, sizes: int | list[int]) -> list[State]:
    """The states of several cores, which lie side by side."""
    if isinstance(state, Restarts):
        return [Restarts(state.first, x) if x.numel() else x[0] for x in state.state.split(sizes, -1)]
    return [*state.split(sizes, -1)]


def is_gated_rnn(kind: Kind) -> bool:
    """An LSTM's or a GRU's output is bounded and nonlinear, so it can do without a layer after it."""
    return kind in ("lstm", "gru")


class LinearRecurrence(nn.Module):
    """Two diagonal recurrences, whose gradients neither vanish nor explode over long times.

        gated      h ← (1 − z)·h + z·u     z = sigmoid(W x), u = U x     (Feng et al. 2024)
        rotating   k ← λ·k + C x           λ = exp(−1/τ + iθ)            (Orvieto et al. 2023)

    The first holds on to what it has chosen to, and the second knows how long ago each input came.
    """

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.rotating = size // 3  # complex numbers
        self.gated, self.state_size = size - 2 * self.rotating, size
        self.write, self.gate = nn.Linear(inputs, size), nn.Linear(inputs, self.gated, bias=False)
        self.gate_bias = nn.Parameter(torch.empty(self.gated))
        self.log_time, self.angle = (nn.Parameter(torch.empty(self.rotating)) for _ in range(2))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """These weights are what has been learned beyond the first values, so weight decay shortens no memory."""
        for weight in (self.gate_bias, self.log_time, self.angle):
            weight.zero_()

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, Tensor]:
        first, start = state if isinstance(state, Restarts) else (torch.zeros_like(x[..., 0], dtype=torch.bool), state)
        (u, c), (h, k) = (y.split([self.gated, 2 * self.rotating], -1) for y in (self.write(x), start))
        z = (self.gate(x) + (self.gate_bias - _log_times(self.gated, x))).sigmoid()
        h = scan((1 - z).unsqueeze(-2), (z * u).unsqueeze(-2), h.unsqueeze(-2), first)

        size = (-(-self.log_time - _log_times(self.rotating, x)).exp()).exp()
        angle = self.angle + math.pi * (torch.arange(self.rotating, device=x.device) * 0.618034 % 1)  # spread evenly
        c = c.unflatten(-1, (2, self.rotating)) * (1 - size * size).clamp(min=1e-6).sqrt()  # so all end up of one size
        k = scan(size * torch.stack([angle.cos(), angle.sin()]), c, k.unflatten(-1, (2, self.rotating)), first)
        output = torch.cat([h.flatten(-2), k.flatten(-2)], -1)
        return output, output[-1]


def _log_times(count: int, like: Tensor) -> Tensor:
    return torch.linspace(math.log(SHORTEST), math.log(LONGEST), count, device=like.device)


class Core(nn.Module):
    """A recurrence of this `kind` over a whole window in one call, with what goes before and after it.

    With `n_actions` above 0 it also reads the previous action and reward. With `skip` its
    input is passed on with its output, so that what needs no memory is learned as fast as without a core.

    With `hidden_layer` a dense layer follows, which reads the two side by side. Otherwise the values must be linear
    in the core's output, so the same units have to keep a memory and judge it.
    """

    rnn: Any

    def __init__(self, kind: Kind, size: int, n_actions: int, skip: bool, hidden_layer: bool = False) -> None:
        super().__init__()
        self.size, self.n_actions, self.skip, self.has_hidden_layer = size, n_actions, skip, hidden_layer
        inputs, self.is_own = size + (n_actions + 1 if n_actions else 0), not isinstance(kind, str)
        if not isinstance(kind, str):
            self.inputs, self.rnn = nn.Linear(inputs, size), _own_core(kind, size)
            self.state_size = int(self.rnn.state_size)
        elif kind == "linear":
            self.rnn, self.state_size = LinearRecurrence(inputs, size), size
        else:
            self.rnn = (nn.LSTM if kind == "lstm" else nn.GRU)(inputs, size)
            self.state_size = 2 * size if kind == "lstm" else size
            with torch.no_grad():  # the second gate is LSTM's forget gate and GRU's update gate: start by remembering
                self.rnn.get_parameter("bias_ih_l0")[size : 2 * size] += 1.0
        if hidden_layer:
            self.norm = nn.LayerNorm(size)
            self.dense = nn.Sequential(nn.Linear(size * (1 + skip), size), nn.LayerNorm(size), nn.ReLU(True))

    def forward(self, features: Tensor, state: State, previous: Previous | None) -> tuple[Tensor, Tensor]:
        x = features
        if self.n_actions and previous is None:
            x = nn.functional.pad(x, (0, self.n_actions + 1))
        elif self.n_actions and previous is not None:
            action, reward = previous
            action = action[..., None] == torch.arange(self.n_actions, device=x.device)
            x = torch.cat([x, action.to(x.dtype), rescale(reward)[..., None]], -1)
        if isinstance(state, Restarts):
            state = Restarts(state.first[: len(x)], state.state[: len(x)])
        if isinstance(state, Restarts) and not isinstance(self.rnn, LinearRecurrence):
            output, state = self._side_by_side(x, state), state.state[0]  # a tape has no last state to go on from
        else:
            output, state = self._recur(x, state)
        if self.has_hidden_layer:
            output = self.norm(output)
            return self.dense(torch.cat([output, features], -1) if self.skip else output), state
        return (output + features if self.skip else output), state

    def _recur(self, x: Tensor, state: Any) -> tuple[Tensor, Tensor]:
        if isinstance(self.rnn, nn.LSTM):
            h, c = state[None, :, : self.size].contiguous(), state[None, :, self.size :].contiguous()
            output, (h, c) = self.rnn(x, (h, c))
            return output, torch.cat([h[0], c[0]], -1)
        if isinstance(self.rnn, nn.GRU):
            output, h = self.rnn(x, state[None].contiguous())
            return output, h[0]
        return self.rnn(self.inputs(x) if self.is_own else x, state)

    def _side_by_side(self, x: Tensor, restarts: Restarts) -> Tensor:
        """For a recurrence that cannot restart in mid-window, each sequence gets a column of its own."""
        first = to_host(restarts.first).T.copy()
        first[:, 0], rows, states = True, x.transpose(0, 1).flatten(0, 1), restarts.state.transpose(0, 1).flatten(0, 1)
        starts = np.flatnonzero(first)
        lengths, outputs, places = np.diff(starts, append=first.size), [], []
        for some in of_like_length(lengths):
            time = np.arange(lengths[some].max())[:, None]
            index, valid = np.minimum(starts[some] + time, first.size - 1), time < lengths[some]
            output, _ = self._recur(rows[upload(index, x.device)], states[upload(starts[some], x.device)])
            outputs.append(output.flatten(0, 1)[upload(np.flatnonzero(valid), x.device)])
            places.append(index[valid])
        in_order = torch.cat(outputs)[upload(np.concatenate(places).argsort(), x.device)]
        return in_order.unflatten(0, first.shape).transpose(0, 1)


def of_like_length(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of sequences, so that many short ones are never padded to one long one."""
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        padded = lengths[left[0]] * np.arange(1, len(left) + 1)
        count = np.count_nonzero(padded <= MOST_PADDED * lengths[left].cumsum())
        yield np.sort(left[:count])
        left = left[count:]


def _own_core(given: nn.Module | Callable[[int], nn.Module], size: int) -> nn.Module:
    """Tried on blank features, so that a misfit shows before training starts."""
    contract = (
        f"It must have a state_size S, and take features [T, B, {size}] and a state [B, S] to outputs [T, B, {size}] "
        "and the next state. The agent's hidden_size sets that width."
    )
    module: Any = given.cpu() if isinstance(given, nn.Module) else given(size)
    try:
        state = torch.zeros(3, module.state_size)
        output, after = copy.deepcopy(module).eval()(torch.zeros(2, 3, size), state)
        shapes = tuple(output.shape), tuple(after.shape)
    except Exception as error:
        raise UsageError(f"Your core failed with {type(error).__name__}: {error}. {contract}") from error
    if shapes != ((2, 3, size), tuple(state.shape)) or not state.numel():
        raise UsageError(f"Your core gave the shapes {shapes[0]} and {shapes[1]} for T = 2 and B = 3. {contract}")
    return module
