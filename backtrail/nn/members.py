"""The networks of a team's members, all computed at once. Tensors are agent-major: [N, T, B, ...]."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from backtrail.nn.cores import Core, Kind, Restarts, State, is_gated_rnn, split


class MemberLinear(nn.Module):
    """A linear layer for each of `count` members, or one that they share. `own_bias` tells sharers apart."""

    def __init__(
        self, count: int, n_in: int, n_out: int, shared: bool, own_bias: bool = False, gain: float = 1
    ) -> None:
        super().__init__()
        self.bound = gain / n_in**0.5
        self.weight = nn.Parameter(torch.empty(1 if shared else count, n_in, n_out))
        self.bias = nn.Parameter(torch.empty(count if own_bias or not shared else 1, 1, n_out))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -self.bound, self.bound)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(1, -2)
        y = rows @ self.weight[0] + self.bias if len(self.weight) == 1 else torch.baddbmm(self.bias, rows, self.weight)
        return y.view(*x.shape[:-1], -1)


class NeighbourAttention(nn.Module):
    """Pools the neighbours' observations by dot-product attention. Where there is none, the result is zero."""

    def __init__(self, count: int, n_in: int, size: int, shared: bool) -> None:
        super().__init__()
        self.embed = MemberLinear(count, n_in, size, shared)
        self.query = MemberLinear(count, size, size, shared)

    def forward(self, own: Tensor, others: Tensor, there: Tensor) -> Tensor:
        """`own` is [N, ..., size], `others` [N, ..., M, n_in] and `there` [N, ..., M], false for padding."""
        tokens = self.embed(others.masked_fill(~there[..., None], 0)).relu()
        scores = (tokens * self.query(own).unsqueeze(-2)).sum(-1) * tokens.shape[-1] ** -0.5
        attention = scores.masked_fill(~there, -1e9).softmax(-1) * there
        return (attention[..., None] * tokens).sum(-2)


class Members(nn.Module):
    """Two dense layers, perhaps a recurrent core, and a head, for each member.

    With `neighbours`, member i also reads the inputs of the members `neighbours[i]`.
    """

    neighbours: Tensor

    def __init__(
        self,
        count: int,
        n_in: int,
        size: int,
        n_out: int,
        *,
        shared: bool = False,
        core: Kind | None = None,
        n_previous: int = 0,
        neighbours: list[list[int]] | None = None,
        head_gain: float = 0.01,
    ) -> None:
        super().__init__()
        self.count, self.n_previous = count, 0 if core is None else n_previous
        self.first = MemberLinear(count, n_in + self.n_previous, size, shared, own_bias=True)
        self.attention = NeighbourAttention(count, n_in, size, shared) if neighbours and any(neighbours) else None
        if neighbours and self.attention:
            most = max(map(len, neighbours))
            padded = [[*some, *[-1] * (most - len(some))] for some in neighbours]
            self.register_buffer("neighbours", torch.tensor(padded), persistent=False)
        self.second = MemberLinear(count, 2 * size if self.attention else size, size, shared)
        kinds = [] if core is None else [core] if shared else [copy.deepcopy(core) for _ in range(count)]
        cores = [Core(kind, size, 0, skip=True, hidden_layer=not is_gated_rnn(kind)) for kind in kinds]
        self.cores, self.state_size = nn.ModuleList(cores), count * cores[0].state_size if cores else 0
        self.head = MemberLinear(count, size, n_out, shared, gain=head_gain)

    def forward(
        self, x: Tensor, state: Any, previous: Tensor | None = None, there: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the next state [B, S]. `previous` is the last actions; `there` is who is present."""
        hidden = self.first(torch.cat([x, previous], -1) if self.n_previous and previous is not None else x).relu()
        if self.attention is not None and there is not None:
            seen = there[self.neighbours].movedim(1, -1) & (self.neighbours >= 0)[:, None, None]
            hidden = torch.cat([hidden, self.attention(hidden, x[self.neighbours].movedim(1, -2), seen)], -1)
        hidden = self.second(hidden)
        hidden = nn.functional.layer_norm(hidden, hidden.shape[-1:]).relu()
        if len(self.cores) == 1:  # members that share a core are more rows of its batch
            rows, state = self.cores[0](hidden.permute(1, 2, 0, 3).flatten(1, 2), self._as_rows(state), None)
            hidden, state = rows.unflatten(1, (-1, self.count)).permute(2, 0, 1, 3), state.reshape(-1, self.state_size)
        elif self.cores:
            outputs, states = zip(
                *(
                    core(*pair, None)
                    for core, *pair in zip(self.cores, hidden, split(state, self.state_size // self.count))
                )
            )
            hidden, state = torch.stack(outputs), torch.cat(states, 1)
        return self.head(hidden), state

    def _as_rows(self, state: State) -> State:
        if isinstance(state, Restarts):
            first = state.first[..., None].expand(-1, -1, self.count).flatten(1)
            return Restarts(first, state.state.reshape(*first.shape, -1))
        return state.reshape(len(state) * self.count, -1)
