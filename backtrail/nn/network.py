"""The network that agents call: a torso, perhaps a recurrent core, and a head."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.group import Group
from backtrail.kernels.hooks import is_watched
from backtrail.nn.cores import Core, Previous, State
from backtrail.nn.device import CPU, upload
from backtrail.nn.noise import Noise
from backtrail.nn.units import Units
from backtrail.tracing.recording import read
from backtrail.tracing.traced import Traced

Obs = tuple[Tensor, ...]  # one tensor for each leaf of the observation space
Output = tuple[Tensor, Tensor, Tensor]
AnyArray = Tensor | np.ndarray


@dataclasses.dataclass
class Given:
    """The `arrays` that a trace which is not a loss's reads, in tuples and lists."""

    arrays: Any

    def on(self, device: torch.device) -> Any:
        return read(self, lambda given: given.arrays, functools.partial(upload, device=device))


def kept(x: Tensor) -> Any:
    """A copy of a trace's result, which its next replay overwrites. On a CPU it is an array."""
    return x.numpy().copy() if x.is_cpu else x.clone()


class Network(nn.Module):
    """`(obs[T, B], state[B, S]) -> (output[T, B, A], embedding[T, B, E], state)`. Feed-forward, S is 0."""

    state_size: int
    embedding_size: int
    bf16 = False
    reads_previous = False  # whether `forward` uses the previous action and reward
    squashes = False  # whether tanh takes its mean action to the bounds
    has_modes = True  # whether train() and eval() may behave differently

    def __init__(self) -> None:
        super().__init__()
        self.noise, self.units = Noise(), Units()
        self.kept_in_eval: set[nn.Module] = set()
        self.traced: Traced[Given, Output] = Traced(self._looked, None)
        self.traced_aside: Traced[Given, Output] = Traced(self._looked, None)  # so that evaluating changes no run
        self.device = CPU

    @property
    def model(self) -> nn.Module:
        """The module whose weights are saved as model.pt."""
        return self

    @property
    def layer(self) -> nn.Module | None:
        """The last layers, if they are the ones that the agent's head made."""
        return None

    @property
    def readout(self) -> Callable[[Tensor], Tensor] | None:
        """The function from an embedding to the output, if the network has one."""
        raise NotImplementedError

    def forward(self, obs: Obs | Tensor, state: State | None = None, previous: Previous | None = None) -> Output:
        obs = (obs,) if isinstance(obs, Tensor) else obs
        if state is None:
            state = torch.zeros(obs[0].shape[1], self.state_size, device=obs[0].device)
        return self.unroll(self.units(obs), state, previous and (previous[0], self.units.scaled(previous[1])))

    def unroll(self, obs: Obs, state: Any, previous: Previous | None) -> Output:
        raise NotImplementedError

    def step(self, obs: Obs) -> tuple[Tensor, Tensor]:
        """Output and embedding for `obs[B]`, without the cost of a time axis. For feed-forward networks."""
        output, embedding, _ = self(tuple(x[None] for x in obs))
        return output[0], embedding[0]

    def look(
        self, obs: Sequence[AnyArray], state: Tensor, previous: Sequence[np.ndarray], traced: Traced | None
    ) -> Output:
        """One step on stored observations [B], in evaluation mode and without gradient.

        Each B needs a trace of its own, so one that varies comes without `traced`.
        """
        self.set_training(False)
        given = Given((obs, state, previous) if self.state_size else obs)
        found = self._looked(given) if traced is None else traced(given, (len(state), self.noise.is_on))
        return found[0].clone(), found[1].clone(), found[2].clone() if self.state_size else state

    def _looked(self, given: Given) -> Any:
        with torch.no_grad():
            if not self.state_size:
                return self.step(tuple(given.on(self.device)))
            obs, state, (action, reward) = given.on(self.device)
            output, embedding, state = self(tuple([x[None] for x in obs]), state, (action[None], reward[None]))
            return output[0], embedding[0], state

    def in_precision(self, function: Callable[..., Any], obs: Obs | Tensor, *more: object) -> Any:
        if not self.bf16:
            return function(obs, *more)
        with torch.autocast(obs[0].device.type, torch.bfloat16):
            return function(obs, *more)

    def measure_inputs(self, obs: Sequence[np.ndarray], group: Group, state: np.ndarray | None = None) -> None:
        """Take stored observations into the `units`. A team also has a global `state`."""
        for place, standardiser in self.units.inputs.items():
            standardiser.measure(obs[int(place)], group)

    def set_training(self, training: bool) -> None:
        """Layers that are frozen, or that the user put in eval mode, stay so. BatchNorm then keeps its statistics."""
        if self.has_modes and (self.training != training or self.model.training != training):
            self.train(training)
            for module in self.modules() if training else ():
                if module in self.kept_in_eval or {p.requires_grad for p in module.parameters()} == {False}:
                    module.eval()
            for module in self.modules() if training else ():
                if isinstance(module, nn.RNNBase) and not module.dropout:
                    module.train()  # which changes nothing, but cuDNN passes no gradient through it otherwise


class ComposedNetwork(Network):
    """Only the torso runs in bf16. Values differ by far less than its three digits, so core and head stay fp32."""

    def __init__(
        self, torso: nn.Module, size: int, core: Core | None, make_head: Callable[[Noise], nn.Module], has_modes: bool
    ) -> None:
        super().__init__()
        self.torso, self.core, self.head = torso, core, make_head(self.noise)
        self.embedding_size, self.has_modes = size, has_modes
        self.state_size = core.state_size if core else 0
        self.reads_previous = bool(core and core.n_actions)

    @property
    def layer(self) -> nn.Module:
        return self.head

    @property
    def readout(self) -> nn.Module:
        return self.head

    def step(self, obs: Obs) -> tuple[Tensor, Tensor]:
        if is_watched([self]):
            return super().step(obs)
        embedding = self.in_precision(self.torso, self.units(obs)).float()
        return self.head(embedding), embedding

    def unroll(self, obs: Obs, state: Any, previous: Previous | None) -> Output:
        features = self.in_precision(self.torso, tuple(x.flatten(0, 1) for x in obs))
        embedding = features.float().unflatten(0, obs[0].shape[:2])
        if self.core is not None:
            embedding, state = self.core(embedding, state, previous)
        return self.head(embedding), embedding, state
