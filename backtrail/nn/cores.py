"""Recurrent cores. Their state is one flat tensor [B, S], which is zero at an episode's start."""

import torch
from torch import Tensor, nn

from backtrail.ops.td import rescale

Previous = tuple[Tensor, Tensor]  # the action (−1 at an episode's start) and reward before each step, [T, B]


class Core(nn.Module):
    """An LSTM or GRU over a whole window in one call.

    With `n_actions` above 0 it also reads the previous action and reward. With `skip` its input is added to
    its output, so that what needs no memory is learned as fast as without a core.

    With `hidden_layer` a dense layer follows, which reads the two side by side. Otherwise the values must be linear
    in the core's output, so the same units have to keep a memory and judge it.
    """

    def __init__(self, kind: str, size: int, n_actions: int, skip: bool, hidden_layer: bool = False) -> None:
        super().__init__()
        self.size, self.n_actions, self.skip = size, n_actions, skip
        self.rnn = (nn.LSTM if kind == "lstm" else nn.GRU)(size + (n_actions + 1 if n_actions else 0), size)
        self.state_size = 2 * size if kind == "lstm" else size
        with torch.no_grad():  # the second gate is LSTM's forget gate and GRU's update gate: start by remembering
            self.rnn.get_parameter("bias_ih_l0")[size : 2 * size] += 1.0
        self.has_hidden_layer = hidden_layer
        if hidden_layer:
            self.norm = nn.LayerNorm(size)
            self.dense = nn.Sequential(nn.Linear(size * (1 + skip), size), nn.LayerNorm(size), nn.ReLU(True))

    def forward(self, features: Tensor, state: Tensor, previous: Previous | None) -> tuple[Tensor, Tensor]:
        x = features
        if self.n_actions and previous is None:
            x = nn.functional.pad(x, (0, self.n_actions + 1))
        elif self.n_actions and previous is not None:
            action, reward = previous
            one_hot = action[..., None] == torch.arange(self.n_actions, device=x.device)
            x = torch.cat([x, one_hot.to(x.dtype), rescale(reward)[..., None]], -1)
        if isinstance(self.rnn, nn.LSTM):
            h, c = state[None, :, : self.size].contiguous(), state[None, :, self.size :].contiguous()
            output, (h, c) = self.rnn(x, (h, c))
            state = torch.cat([h[0], c[0]], -1)
        else:
            output, h = self.rnn(x, state[None].contiguous())
            state = h[0]
        if self.has_hidden_layer:
            output = self.norm(output)
            return self.dense(torch.cat([output, features], -1) if self.skip else output), state
        return (output + features if self.skip else output), state
