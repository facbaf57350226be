"""An attention encoder-decoder that serves as a policy or as a Q-network."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from backtrail.base.errors import UsageError
from backtrail.nn.heads import DuelingHead
from backtrail.nn.seeding import SeededWeights


class EncoderDecoder(nn.Module):
    """A bidirectional GRU reads the source, and a GRU writes with dot-product attention (Luong et al. 2015).

    It is made for the spaces of a `TokenEnvs`. The encoder's outputs ride in the recurrent state, so it runs once a
    sequence: where `position` is 0. `encoder_lr` and `decoder_lr` replace the agent's `lr` for those halves.

    `observation_space` and `action_space` are those spaces, `hidden_size` the layers' width, and `seed` that of the
    weights.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        hidden_size: int = 64,
        *,
        encoder_lr: float | None = None,
        decoder_lr: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(observation_space, spaces.Dict) or set(observation_space) != {
            "source",
            "previous",
            "position",
        }:
            raise UsageError(f"EncoderDecoder needs the spaces of a bt.TokenEnvs, not {observation_space}.")
        if hidden_size < 2 or hidden_size % 2:
            raise UsageError(
                f"hidden_size must be even and positive, not {hidden_size}: the encoder has two directions."
            )
        parts: Any = observation_space.spaces
        self.size = size = hidden_size
        self.width, n_tokens = len(parts["source"].nvec), int(action_space.n)
        self.max_episode_steps = int(parts["position"].n) - 1  # Q-agents then train on whole sequences
        self.state_size = (1 + self.width) * size
        self._lrs = {"encoder": encoder_lr, "decoder": decoder_lr}
        with SeededWeights(seed):
            self.encoder = nn.ModuleDict(
                {
                    "tokens": nn.Embedding(int(parts["source"].nvec[0]), size),
                    "forwards": nn.GRU(size, size // 2),
                    "backwards": nn.GRU(size, size // 2),
                }
            )
            self.decoder = nn.ModuleDict(
                {
                    "tokens": nn.Embedding(n_tokens, size),
                    "rnn": nn.GRU(size, size),
                    "query": nn.Linear(size, size),
                    "join": nn.Sequential(nn.Linear(2 * size, size), nn.LayerNorm(size), nn.ReLU()),
                    "head": DuelingHead(size, n_tokens),  # a shift shared by all logits does a policy no harm
                }
            )

    @property
    def head(self) -> nn.Module:
        return self.decoder["head"]

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The optimiser's groups. REINFORCE's baseline head joins the last, the decoder's."""
        return [
            {"params": list(getattr(self, half).parameters()), **({} if lr is None else {"lr": lr})}
            for half, lr in self._lrs.items()
        ]

    def encode(self, source: Tensor) -> Tensor:
        """The state [B, S] before the first token: the decoder's, then the encoder's at each place of `source`."""
        embedded = self.encoder["tokens"](source.T)
        length, place = (source != 0).sum(1), torch.arange(self.width, device=source.device)[:, None]
        batch = torch.arange(source.shape[0], device=source.device)
        mirrored = (length - 1 - place) % self.width, batch  # reverses each source within its own length
        forwards = self.encoder["forwards"](embedded)[0]
        backwards = self.encoder["backwards"](embedded[mirrored])[0][mirrored]
        summary = torch.cat([forwards[(length - 1) % self.width, batch], backwards[0]], -1)
        outputs = torch.cat([forwards, backwards], -1) + embedded
        return torch.cat([summary, outputs.transpose(0, 1).flatten(1)], 1)

    def forward(self, obs: dict[str, Tensor], state: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """From `obs` [T, B] and a `state`: logits or action values, the decoder's features, and the next state."""
        source, starting = obs["source"][0], obs["position"][0] == 0
        if state is None:
            state = self.encode(source)
        elif torch.compiler.is_exporting():  # a graph cannot branch on its data
            state = torch.where(starting[:, None], self.encode(source), state)
        elif starting.any():
            state = state.index_put((starting,), self.encode(source[starting]).to(state.dtype))
        kept = state[:, self.size :]
        encoded = kept.unflatten(1, (self.width, self.size))
        decoded, hidden = self.decoder["rnn"](
            self.decoder["tokens"](obs["previous"]), state[None, :, : self.size].contiguous()
        )
        scores = self.decoder["query"](decoded).transpose(0, 1) @ encoded.transpose(1, 2) * self.size**-0.5
        attention = scores.float().masked_fill((source == 0)[:, None], -1e9).softmax(-1)
        features = self.decoder["join"](torch.cat([decoded, (attention @ encoded).transpose(0, 1)], -1))
        return self.head(features), features, torch.cat([hidden[0], kept], 1)
