"""Any observation space as a flat tuple of arrays: the form that replay stores and networks read."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from backtrail.base.errors import NonFiniteError, UsageError
from backtrail.base.images import resize
from backtrail.base.spaces import SUPPORTED

MASK_KEY = "action_mask"
Path = tuple[str | int, ...]
Arrays = tuple[np.ndarray, ...]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of an observation."""

    path: Path
    kind: Literal["image", "vector", "category"]
    given_shape: tuple[int, ...]  # as the environment hands it over
    shape: tuple[int, ...]  # as it is stored
    dtype: np.dtype
    scale: float = 1.0  # dividing by this brings pixels and bytes to [0, 1]
    channels_last: bool = False  # whether the channel axis must move to the front
    sizes: Any = None  # for categories: how many values each entry takes, and the first of them
    start: Any = None


class ObservationLayout:
    """Checks a batch of observations and converts it to one array for each leaf of the space.

    With `for_builtin`, images become channel-first. They are resized to `frame_size` if they are at least
    `resize_from` pixels on both sides. The user's own network gets them as the environment made them.
    """

    def __init__(
        self, space: spaces.Space, *, for_builtin: bool = True, frame_size: int | None = None, resize_from: int = 0
    ) -> None:
        self.space = space
        self.has_mask = isinstance(space, spaces.Dict) and MASK_KEY in space.spaces
        self.leaves = tuple(
            _as_image(leaf, frame_size, resize_from) if for_builtin and leaf.kind == "image" else leaf
            for leaf in _leaves(space, ())
        )
        if not self.leaves:
            raise UsageError(f"The observation space {space} holds nothing to observe. Add a Box or Discrete to it.")

    @property
    def has_images(self) -> bool:
        return any(leaf.kind == "image" for leaf in self.leaves)

    def encode(self, batch: Any, t: int = 0) -> Arrays:
        """`batch` is a list of observations, or Gymnasium's batched form. The result may share its memory."""
        return tuple([_convert(leaf, self.column(batch, leaf.path), t) for leaf in self.leaves])

    def mask_in(self, batch: Any) -> Any:
        return self.column(batch, (MASK_KEY,)) if self.has_mask else None

    def nest(self, values: Sequence[Any]) -> Any:
        """One value for each leaf, arranged as the space is."""
        return _nest(self.space, iter(values), top=True)

    def column(self, batch: Any, path: Path) -> Any:
        if not path:
            return batch
        try:
            return _pick(batch, path) if self._is_batched(batch) else [_pick(row, path) for row in batch]
        except (KeyError, IndexError, TypeError) as error:
            raise UsageError(
                f"An observation has no part {_name(path)}, which its space {self.space} promises."
            ) from error

    def _is_batched(self, batch: Any) -> bool:
        if isinstance(self.space, spaces.Tuple):  # PFRL's vector environments give a tuple of rows
            return isinstance(batch, tuple) and not all(isinstance(part, tuple | list) for part in batch)
        return isinstance(batch, Mapping)


def _pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def _name(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _children(space: spaces.Dict | spaces.Tuple, top: bool) -> list[tuple[Any, spaces.Space]]:
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return [(key, part) for key, part in space.spaces.items() if not (top and key == MASK_KEY)]


def _nest(space: spaces.Space, values: Iterator[Any], top: bool = False) -> Any:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return next(values)
    parts = {key: _nest(part, values) for key, part in _children(space, top)}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def _leaves(space: spaces.Space, path: Path) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in _children(space, not path):
            yield from _leaves(part, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
        start = np.asarray(space.start, np.int64)
        yield Leaf(path, "category", sizes.shape, sizes.shape, np.dtype(np.int64), sizes=sizes, start=start)
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        shape, given = space.shape, np.dtype(space.dtype)
        dtype = np.dtype(np.uint8 if given.kind == "b" else given if given.itemsize == 1 else np.float32)
        high = float(space.high.max()) if isinstance(space, spaces.Box) else 1.0
        sides = sorted(shape)[-2:]
        is_image = (len(shape) == 3 and sides[0] >= 5) or (len(shape) == 2 and sides[0] >= 16)
        scale = 255.0 if high == 255 and (is_image or given == np.uint8) else 1.0
        yield Leaf(path, "image" if is_image else "vector", shape, shape, dtype, scale)
    else:
        raise UsageError(f"Backtrail has no network for the observation space {space}. Wrap it as a {SUPPORTED}.")


def _as_image(leaf: Leaf, frame_size: int | None, resize_from: int) -> Leaf:
    shape = (1, *leaf.shape) if len(leaf.shape) == 2 else leaf.shape
    # The channel axis is the one that breaks the square; failing that, the shorter end.
    last = shape[1] != shape[2] and (shape[0] == shape[1] or shape[2] < shape[0])
    channels, height, width = (shape[2], shape[0], shape[1]) if last else shape
    if frame_size is not None and min(height, width) >= resize_from:
        height = width = frame_size
    return dataclasses.replace(leaf, shape=(channels, height, width), channels_last=last)


def _convert(leaf: Leaf, column: Any, t: int) -> np.ndarray:
    try:
        array = np.asarray(column)
        shape = array.shape[1:] if array.ndim else None
    except ValueError:  # rows of different shapes
        shape = next(np.shape(row) for row in column if np.shape(row) != leaf.given_shape)
    if shape != leaf.given_shape:
        raise UsageError(
            f"Each observation{_name(leaf.path)} has shape {shape}, but the observation space says "
            f"{leaf.given_shape}. Correct the space, or check that batch_act gets a batch and act a single one."
        )
    if array.dtype.kind == "f":
        _check_finite(leaf, array, t)
    if leaf.kind == "category":
        array = array.astype(np.int64) - leaf.start
        wrong = (array < 0) | (array >= leaf.sizes)
        if wrong.any():
            env = int(np.argwhere(wrong)[0, 0])
            raise UsageError(
                f"Environment {env} gave the observation{_name(leaf.path)} {array[env] + leaf.start} at step {t}, "
                f"outside its space of {leaf.sizes} values from {leaf.start}. Correct the observation space."
            )
        return array
    if leaf.dtype == np.uint8 and array.dtype.kind == "f" and (array != np.rint(array)).any():
        raise UsageError(
            f"The observation{_name(leaf.path)} holds fractions, but its space says uint8. "
            "Pass the bytes unscaled, or declare a float Box."
        )
    array = array.astype(leaf.dtype, copy=False)
    if leaf.channels_last:
        array = array.transpose(0, 3, 1, 2)
    elif array.ndim == len(leaf.shape):
        array = array[:, None]
    if array.shape[1:] != leaf.shape:
        array = resize(array, leaf.shape[-1])
    return np.ascontiguousarray(array)


def _check_finite(leaf: Leaf, array: np.ndarray, t: int) -> None:
    finite = np.abs(array) <= np.finfo(np.float32).max  # false for NaN, and for what float32 would make infinite
    if not finite.all():
        where = tuple(np.argwhere(~finite)[0])
        raise NonFiniteError(
            f"Environment {where[0]} gave a non-finite observation{_name(leaf.path)} ({array[where]}) at step {t}. "
            "Fix the environment, or replace such values in a wrapper."
        )
