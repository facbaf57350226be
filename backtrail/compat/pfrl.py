"""PFRL's explorers and Q-function modules, inside Backtrail's agents."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backtrail.base.errors import import_extra
from backtrail.explorers.base import Explorer
from backtrail.explorers.legal import best_legal
from backtrail.nn.custom import UserNetwork, present, probe


@contextlib.contextmanager
def global_numpy_stream(seed: int) -> Iterator[None]:
    """PFRL draws from NumPy's global stream. Seed that for a while, and put it back afterwards."""
    saved = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(saved)


class PfrlExplorer(Explorer):
    """Asks an object with PFRL's `select_action` about one environment at a time."""

    def __init__(self, explorer: Any) -> None:
        self.explorer = explorer

    def __deepcopy__(self, memo: dict[int, Any]) -> "PfrlExplorer":
        return self  # the user's hooks may change the explorer that they hold

    def select_actions(
        self, t: int, values: np.ndarray, rng: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        action_value = import_extra("pfrl.action_value", "pfrl").DiscreteActionValue
        greedy = best_legal(values, mask).tolist()
        q = torch.from_numpy(values if mask is None else np.where(mask, values, np.float32(-np.inf)))
        seed = int(rng.integers(2**31))
        self._seed_action_space(seed)
        with global_numpy_stream(seed):
            actions = np.array(
                [
                    self.explorer.select_action(t, lambda best=best: best, action_value=action_value(q[i : i + 1]))
                    for i, best in enumerate(greedy)
                ],
                np.int64,
            )
        allowed = (actions >= 0) & (actions < values.shape[1])
        if mask is not None:
            allowed &= mask[np.arange(len(actions)), actions * allowed]
        # PFRL's random actions know no mask: draw those again, among the legal ones.
        return np.where(allowed, actions, best_legal(rng.random(values.shape), mask))

    def _seed_action_space(self, seed: int) -> None:
        """`random_action_func=env.action_space.sample` has a stream of its own."""
        space = getattr(getattr(self.explorer, "random_action_func", None), "__self__", None)
        if space is not None and hasattr(space, "contains") and hasattr(space, "seed"):
            space.seed(seed)


def is_pfrl_recurrent(module: Any) -> bool:
    return any(cls.__name__ == "Recurrent" and cls.__module__.startswith("pfrl") for cls in type(module).__mro__)


def noisy_layers(module: object) -> list[torch.nn.Module]:
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    return [part for part in parts if type(part).__name__ == "FactorizedNoisyLinear"]


@contextlib.contextmanager
def _noise_obeyed(network: UserNetwork) -> Iterator[None]:
    """PFRL's noisy layers cannot be switched off, so while our noise is off their means replace their outputs."""
    with contextlib.ExitStack() as hooks:
        if not network.noise.is_on:
            for layer in noisy_layers(network.module):
                hooks.enter_context(layer.register_forward_hook(lambda layer, inputs, _: layer.mu(*inputs)))
        yield


class PlainNetwork(UserNetwork):
    """A feed-forward module, the user's or PFRL's."""

    def call(self, obs: Any, steps: torch.Size, state: Tensor) -> tuple[Any, Tensor]:
        with _noise_obeyed(self):
            return self.call_module(obs), state


class PfrlRecurrentNetwork(UserNetwork):
    """A `pfrl.nn.Recurrent` module. Its nested states, each [layers, B, H], are laid side by side in one row."""

    def prepare(self) -> None:
        def first_state(obs: Any) -> Any:
            return self._forward(present(self.layout, obs), torch.Size([1, 1]), None)[1]

        self._template = probe(self.module, first_state, self.layout, 1)
        self._sizes = [part.numel() for part in _parts(self._template)]
        self.state_size = sum(self._sizes)

    def call(self, obs: Any, steps: torch.Size, state: Tensor) -> tuple[Any, Tensor]:
        output, nested = self._forward(obs, steps, _rebuild(self._template, iter(state.split(self._sizes, 1))))
        return output, torch.cat([part.transpose(0, 1).flatten(1).float() for part in _parts(nested)], 1)

    def _forward(self, obs: Any, steps: torch.Size, state: Any) -> tuple[Any, Any]:
        batch_sizes = torch.full((steps[0],), steps[1])  # equally long sequences, packed, are just time-major rows

        def pack(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(pack, value))
            return torch.nn.utils.rnn.PackedSequence(value, batch_sizes)

        with _noise_obeyed(self):
            output, state = self.module(pack(obs), state)
        return output.data if isinstance(output, torch.nn.utils.rnn.PackedSequence) else output, state


def _parts(nested: Any) -> list[Tensor]:
    return [nested] if isinstance(nested, Tensor) else [part for item in nested for part in _parts(item)]


def _rebuild(template: Any, rows: Iterator[Tensor]) -> Any:
    if isinstance(template, Tensor):
        return next(rows).unflatten(1, (template.shape[0], -1)).transpose(0, 1).contiguous()
    return tuple(_rebuild(item, rows) for item in template)
