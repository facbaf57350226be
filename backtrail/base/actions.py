"""Any action space as one flat vector: a one-hot run for each choice, and numbers in [−1, 1] for each Box."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from backtrail.base.errors import UsageError

Path = tuple[Any, ...]


class Part(NamedTuple):
    """One Discrete, MultiDiscrete or Box of an action."""

    path: Path
    space: Any
    where: slice  # in the flat vector
    choices: tuple[slice, ...]  # the one-hot runs within that; none for a Box

    def of(self, action: Any) -> Any:
        for key in self.path:
            action = action[key]
        return action


class ActionLayout:
    def __init__(self, space: spaces.Space) -> None:
        self.space, self.size = space, 0
        self.parts: list[Part] = []
        for path, leaf in _leaves(space, ()):
            sizes: Any = [] if isinstance(leaf, spaces.Box) else np.ravel(leaf.nvec if leaf.shape else leaf.n)
            edges = (self.size + np.cumsum([0, *sizes])).tolist()
            end = edges[-1] if len(sizes) else self.size + math.prod(leaf.shape)
            self.parts.append(Part(path, leaf, slice(self.size, end), tuple(map(slice, edges, edges[1:]))))
            self.size = end
        self.choices = [choice for part in self.parts for choice in part.choices]

    def decode(self, flat: np.ndarray) -> Any:
        """Vectors [B, size or more] as actions in Gymnasium's batched form."""
        values = []
        for part in self.parts:
            space, shape = part.space, (len(flat), *part.space.shape)
            if part.choices:
                picked = np.stack([flat[:, choice].argmax(1) for choice in part.choices], 1)
                values.append(picked.reshape(shape) + space.start)
            else:
                share = (flat[:, part.where].reshape(shape) + 1) / 2
                value = (space.low + share * (space.high - space.low)).astype(space.dtype)
                values.append(np.clip(value, space.low, space.high))
        return self.nest(values)

    def nest(self, values: list[Any]) -> Any:
        """One value for each part, arranged as the space is."""
        return _nest(self.space, iter(values))

    def flat_mask(self, mask: Any) -> np.ndarray:
        """One action's mask as [size] flags. It may be flat already, or nested as the space is, with gaps."""
        if not isinstance(self.space, spaces.Dict | spaces.Tuple | spaces.MultiDiscrete) or isinstance(
            mask, np.ndarray
        ):
            flat = np.asarray(mask, bool)
        else:
            pieces = []
            for part in self.parts:
                try:
                    piece = part.of(mask) if part.choices else None
                except (KeyError, TypeError):
                    piece = None
                pieces.append(np.ones(part.where.stop - part.where.start) if piece is None else np.hstack(piece))
            flat = np.concatenate(pieces).astype(bool)
        if flat.shape != (self.size,):
            raise UsageError(f"An action mask has shape {flat.shape}, but {self.space} needs {self.size} flags.")
        return flat


def _leaves(space: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _leaves(part, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete) or (
        isinstance(space, spaces.Box) and space.is_bounded()
    ):
        yield path, space
    else:
        raise UsageError(
            f"A team's actions must be Discrete, MultiDiscrete, a Box with finite bounds, or a Dict or Tuple of those, "
            f"not {space}. Wrap the environment."
        )


def _nest(space: Any, values: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(part, values) for key, part in space.spaces.items()}
    return tuple(_nest(part, values) for part in space.spaces) if isinstance(space, spaces.Tuple) else next(values)
