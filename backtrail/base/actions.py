"""The one description of an action space, which every agent's network, replay and masks follow."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from backtrail.base.errors import UsageError

Path = tuple[Any, ...]

MOST_COMBINATIONS = 4096  # that can be one choice
MOST_ACTIONS = 500_000
UNBOUNDED_FROM = 1e30  # many environments write the largest float32 where they mean infinity
ROUNDING = 1e-6  # of a Box's half-width. An action may lie so far beyond its bound.
NESTS = (spaces.Dict, spaces.Tuple)


class Part(NamedTuple):
    """One Discrete, MultiDiscrete, MultiBinary or Box of an action."""

    path: Path
    space: Any
    columns: slice  # in a row
    where: slice  # in the flat vector, unless the choices are joint

    def of(self, action: Any) -> Any:
        for key in self.path:
            action = action[key]
        return action


class ActionLayout:
    """Any nest of Discrete, MultiDiscrete, MultiBinary and Box, as `choices` and `numbers`.

    Each discrete value of an action is a choice. If they have at most `most_joint` combinations, they are one choice
    among those, in C order. Each dimension of a Box is a number, on a scale where its bounds are −1 and 1. One that
    lacks a bound, or has one of `unbounded_from` or more, keeps its scale about the centre nearest 0.

    Networks use a flat vector of `size` entries, with a one-hot run for each choice. Where there is just one choice and
    no number (`is_index`), a single agent uses its index. A *row* is the environment's own values side by side.
    """

    def __init__(self, space: spaces.Space, most_joint: int = 0, unbounded_from: float = UNBOUNDED_FROM) -> None:
        self.space, self.parts = space, list(_parts(space))
        if not (self.parts and self.parts[-1].columns.stop):
            raise UsageError(f"The action space {space} holds nothing to choose. Add a Discrete or a Box to it.")
        sizes = np.concatenate([_sizes(part.space) for part in self.parts])
        self.is_discrete = sizes > 0  # for each column of a row
        self.sizes: list[int] = sizes[self.is_discrete].tolist()
        self.combinations = math.prod(self.sizes)
        self.is_joint = len(self.sizes) > 1 and self.combinations <= most_joint

        self._is_value = self.is_discrete.repeat(np.maximum(sizes, 1))  # for each entry, were the choices not joint
        self.numbers = np.flatnonzero(~self._is_value)
        self.choices = _runs(np.maximum(sizes, 1), self.is_discrete)
        if self.is_joint:
            self.choices, self.numbers = [slice(0, self.combinations)], self.combinations + np.arange(len(self.numbers))
        counts = np.array([run.stop - run.start for run in self.choices], np.int64)
        self.size = int(counts.sum()) + len(self.numbers)
        self.is_index = len(self.choices) == 1 and not len(self.numbers)
        self.in_parts = bool(self.choices) and not self.is_index

        # [choices, the longest's values]: each value's place in the flat vector. Padding repeats a choice's first.
        self.exists = np.arange(counts.max(initial=1)) < counts[:, None]
        firsts = np.array([run.start for run in self.choices], np.int64)
        self.places = firsts[:, None] + np.arange(self.exists.shape[1]) * self.exists

        self.low, self.high, self.bounded = map(
            np.concatenate, zip(*(_bounds(part.space, unbounded_from) for part in self.parts))
        )
        self.start, self.bounded = self.low[self.is_discrete].astype(np.int64), self.bounded[~self.is_discrete]
        low, high = self.low[~self.is_discrete], self.high[~self.is_discrete]
        nearest = np.clip(0, low, high)
        low, high = np.where(self.bounded, low, nearest - 1), np.where(self.bounded, high, nearest + 1)
        self.centre, self.reach = (high + low) / 2, (high - low) / 2

    # Between the network's form and the environment's, which is Gymnasium's batched one.

    def to_env(self, action: np.ndarray) -> Any:
        """From indices [B], or from flat vectors [B, size or more]."""
        if isinstance(self.space, spaces.Discrete) and action.dtype.kind != "f":
            return action + self.start[0]
        if not self.choices:
            return self.from_rows(self.centre + self.reach * action[:, : self.size])
        rows = np.zeros((len(action), len(self.is_discrete)))
        rows[:, self.is_discrete] = self._values(action[:, None] if action.ndim == 1 else self.picked(action))
        if len(self.numbers):
            rows[:, ~self.is_discrete] = self.centre + self.reach * action[:, self.numbers]
        return self.from_rows(rows)

    def from_env(self, actions: Any, check_boxes: bool = True) -> np.ndarray:
        """Indices [B] if `is_index`, and otherwise flat vectors [B, size]."""
        rows = self.to_rows(actions)
        if (is_outside := self._is_outside(rows, check_boxes)).any():
            step = is_outside.argmax()
            shown = rows[step].astype(np.float32) if len(self.numbers) or (rows % 1).any() else rows[step].astype(int)
            raise UsageError(f"The action {shown.squeeze()} at step {step} is not in {self.space}.")
        if self.is_index:
            return self._indices(rows)[:, 0]
        numbers = (rows[:, ~self.is_discrete] - self.centre) / np.where(self.reach > 0, self.reach, 1)
        return self.flat(self._indices(rows), numbers)

    def to_rows(self, actions: Any) -> np.ndarray:
        columns: list[np.ndarray] = []
        for part in self.parts:
            try:
                values = np.asarray(part.of(actions), np.float64)
            except (LookupError, TypeError, ValueError):
                raise UsageError(f"The actions{_name(part.path)} are missing, or are not arrays of numbers.") from None
            shape = (len(columns[0] if columns else np.atleast_1d(values)), *part.space.shape)
            if values.shape != shape:
                raise UsageError(f"The actions{_name(part.path)} have shape {values.shape}, where {shape} is needed.")
            columns.append(values.reshape(len(values), part.columns.stop - part.columns.start))
        return np.hstack(columns)

    def from_rows(self, rows: np.ndarray) -> Any:
        rows, values = rows.clip(self.low, self.high), []
        for part in self.parts:
            value = rows[:, part.columns].reshape(len(rows), *part.space.shape)
            values.append((value if part.space.dtype.kind == "f" else np.rint(value)).astype(part.space.dtype))
        return _nest(self.space, iter(values))

    def _is_outside(self, rows: np.ndarray, check_boxes: bool) -> np.ndarray:
        slack = np.zeros(len(self.low))
        slack[~self.is_discrete] = ROUNDING * self.reach if check_boxes else np.inf
        is_inside = (self.low - slack <= rows) & (rows <= self.high + slack)
        return ~(is_inside & ((rows % 1 == 0) | ~self.is_discrete)).all(1)

    def flat(self, picked: np.ndarray, numbers: np.ndarray | float = 0) -> np.ndarray:
        """Flat vectors from each choice's index [B, choices], and the `numbers`."""
        action = np.zeros((len(picked), self.size), np.float32)
        action[np.arange(len(picked))[:, None], self.places[:, 0] + picked] = 1
        action[:, self.numbers] = numbers
        return action

    def picked(self, values: np.ndarray) -> np.ndarray:
        """The index of each choice's largest entry in flat `values`: [B, choices]."""
        return values[:, self.places].argmax(-1)

    def names(self) -> list[str]:
        """Of each entry of the flat vector. A number's is empty."""
        names, labels = [""] * self.size, [label for part in self.parts for label in _labels(part)]
        if len(self.choices) == 1:
            combinations = self._values(np.arange(self.exists.size)[:, None])
            names[self.choices[0]] = [",".join(map(str, values)) for values in combinations]
        for run, label, start in zip(self.choices if len(self.choices) > 1 else (), labels, self.start):
            names[run] = [f"{label}={start + index}" for index in range(run.stop - run.start)]
        return names

    def _values(self, picked: np.ndarray) -> np.ndarray:
        """The discrete columns of rows, from each choice's index."""
        return (np.stack(np.unravel_index(picked[:, 0], self.sizes), 1) if self.is_joint else picked) + self.start

    def _indices(self, rows: np.ndarray) -> np.ndarray:
        picked = rows[:, self.is_discrete].astype(np.int64) - self.start
        return np.ravel_multi_index(tuple(picked.T), self.sizes)[:, None] if self.is_joint else picked

    # Masks.

    def mask(self, masks: Any, lanes: int) -> np.ndarray:
        """A batch of masks as [lanes, size] flags.

        Each has a flag for each value of each discrete part, nested or side by side as sb3-contrib has them. Joint
        choices may have one for each combination instead.
        """
        if not (isinstance(masks, np.ndarray) and masks.ndim == 2 and masks.dtype != object):
            is_plain = isinstance(self.space, spaces.Discrete) and not isinstance(masks, Mapping)
            masks = masks if is_plain else [flat_flags(row, self.space) for row in rows_of_masks(masks)]
        try:
            flags = np.array(masks, bool)
        except ValueError:  # rows of different lengths
            flags = np.zeros(0, bool)
        by_value = (lanes, sum(self.sizes))
        if flags.shape == by_value and self.is_joint:
            pieces = np.split(flags, np.cumsum(self.sizes)[:-1], axis=1)
            flags = functools.reduce(lambda x, y: (x[:, :, None] & y[:, None, :]).reshape(lanes, -1), pieces)
        if flags.shape == (lanes, self.size - len(self.numbers)) and len(self.numbers):
            return np.insert(flags, self.numbers - np.arange(len(self.numbers)), True, axis=1)
        if flags.shape == (lanes, self.size) and (self.is_index or not self.is_joint):
            flags[:, self.numbers] = True
            return flags
        wanted = "a flag for each action" if len(self.sizes) == 1 else "a flag for each value of each discrete part"
        if self.is_joint:
            wanted += f", or {(lanes, self.combinations)} with one for each combination"
        elif flags.shape == (lanes, self.combinations) and self.combinations <= MOST_COMBINATIONS:
            wanted += f". For a flag for each combination, pass joint_actions={self.combinations}"
        raise UsageError(f"action_mask has shape {flags.shape}, where {by_value} is needed: {wanted}.")

    def allowed_by(self, batches: Sequence[Any], lanes: int) -> np.ndarray:
        """What each of these batches of masks allows, as [lanes, size] flags."""
        return functools.reduce(np.logical_and, [self.mask(masks, lanes) for masks in batches])

    def as_given(self, legal: np.ndarray) -> np.ndarray:
        """Flags [B, size] in a form that `mask` reads back."""
        flags = np.delete(legal, self.numbers, 1)
        if self.is_joint and self.combinations == sum(self.sizes):  # these would be taken for a flag for each value
            grid, axes = flags.reshape(len(flags), *self.sizes), range(1, len(self.sizes) + 1)
            return np.hstack([grid.any(tuple(other for other in axes if other != axis)) for axis in axes])
        return flags

    def made_legal(self, rows: np.ndarray, legal: np.ndarray) -> np.ndarray:
        """The rows, with the first `legal` value of a choice in place of each that is not."""
        rows, picked = rows.astype(np.float64), self._indices(rows)
        is_legal = np.take_along_axis(legal, self.places[:, 0] + picked, 1)
        rows[:, self.is_discrete] = self._values(np.where(is_legal, picked, self.picked(legal)))
        return rows


class DiscreteActions(ActionLayout):
    """Discrete actions as one choice among `n`."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__(space, MOST_COMBINATIONS)
        self.n = self.size


def flat_flags(mask: Any, space: Any = None) -> np.ndarray:
    """One mask as a row of flags. It may be nested as the `space` is, and leave out the parts that it allows all of."""
    is_nested = isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0])
    if isinstance(space, NESTS) and (is_nested or isinstance(mask, Mapping)):
        children = _children(space)
        given = mask if isinstance(mask, Mapping) else dict(zip([*children, *range(len(children), len(mask))], mask))
        if unknown := [key for key in given if key not in children]:
            raise UsageError(f"The action mask has a part {unknown[0]!r}, which {space} has not. Correct its name.")
        return np.concatenate([_part_flags(given.get(key), child, key) for key, child in children.items()])
    if isinstance(mask, Mapping):
        raise UsageError("The action mask is a dict, but the actions are not. Give an array with a flag for each.")
    return np.concatenate([flat_flags(part) for part in mask]) if is_nested else np.asarray(mask, bool).ravel()


def _part_flags(mask: Any, space: Any, key: object) -> np.ndarray:
    count = sum(int(_sizes(part.space).sum()) for part in _parts(space))
    flags = np.ones(count, bool) if mask is None or not count else flat_flags(mask, space)
    if len(flags) != count:
        raise UsageError(f"The action mask's part {key!r} has {len(flags)} flags, but {space} needs {count} flags.")
    return flags


def rows_of_masks(masks: Any) -> list[Any]:
    """Each environment's, from a list or from Gymnasium's batched form. There `_key` says who gave the part `key`."""
    if isinstance(masks, Mapping):
        columns = {key: rows_of_masks(x) for key, x in masks.items() if str(key)[:1] != "_" or key[1:] not in masks}
        given = {key: masks.get(f"_{key}", [True] * len(column)) for key, column in columns.items()}
        lanes = range(max(map(len, given.values()), default=0))
        return [{key: column[lane] for key, column in columns.items() if given[key][lane]} for lane in lanes]
    if isinstance(masks, tuple) and masks and all(isinstance(x, np.ndarray) and x.ndim == 2 for x in masks):
        return list(zip(*masks))
    return list(masks)


def _parts(space: Any) -> Iterator[Part]:
    column = entry = 0
    for path, leaf in _leaves(space, ()):
        widths = np.maximum(_sizes(leaf), 1)
        yield Part(path, leaf, slice(column, column + len(widths)), slice(entry, entry + int(widths.sum())))
        column, entry = column + len(widths), entry + int(widths.sum())


def _children(space: Any) -> Mapping[Any, Any]:
    return space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))


def _leaves(space: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, NESTS):
        for key, child in _children(space).items():
            yield from _leaves(child, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box):
        yield path, space
    else:
        raise UsageError(
            f"Actions must be Discrete, MultiDiscrete, MultiBinary, Box, or a Dict or Tuple of those, not {space}. "
            "Convert them in a gymnasium.ActionWrapper."
        )


def _nest(space: Any, values: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(part, values) for key, part in space.spaces.items()}
    return tuple(_nest(part, values) for part in space.spaces) if isinstance(space, spaces.Tuple) else next(values)


def _sizes(space: Any) -> np.ndarray:
    """For each column of a part, the number of its values. A Box's have 0."""
    if isinstance(space, spaces.MultiBinary | spaces.Box):
        return np.full(math.prod(space.shape), 2 * isinstance(space, spaces.MultiBinary))
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    if np.max(sizes, initial=0) > MOST_ACTIONS:
        raise UsageError(
            f"{space} has too many actions: each needs an output of its own, and the most is {MOST_ACTIONS:,}. "
            "Keep the useful ones in a gymnasium.ActionWrapper, or declare a Box."
        )
    return np.ravel(sizes).astype(np.int64)


def _bounds(space: Any, unbounded_from: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column of a part: its least value, its greatest, and whether both are true bounds."""
    if not isinstance(space, spaces.Box):
        low = np.zeros(len(sizes := _sizes(space))) + np.ravel(getattr(space, "start", 0))
        return low, low + sizes - 1, sizes > 0
    dtype, low, high = np.dtype(space.dtype), np.ravel(space.low).astype(float), np.ravel(space.high).astype(float)
    if dtype.kind == "f":
        unbounded_from = min(unbounded_from, float(np.finfo(dtype.name).max))
    elif dtype.itemsize > 2:  # Gymnasium writes such a type's largest number for infinity
        unbounded_from = min(unbounded_from, np.iinfo(dtype.name).max - 2)
    return low, high, np.maximum(np.abs(low), np.abs(high)) < unbounded_from


def _runs(widths: np.ndarray, kept: np.ndarray) -> list[slice]:
    ends = widths.cumsum()
    return [slice(*run) for run in zip((ends - widths)[kept].tolist(), ends[kept].tolist())]


def _name(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _labels(part: Part) -> list[str]:
    """Of its discrete columns."""
    count = int(np.count_nonzero(_sizes(part.space)))
    return [".".join(map(str, (*part.path, *[index] * (part.space.shape != ())))) for index in range(count)]
