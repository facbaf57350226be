"""Action masks from several sources as one. An action is legal only where every mask allows it."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from backtrail.base.actions import MOST_COMBINATIONS, ActionLayout, flat_flags, rows_of_masks
from backtrail.base.errors import UsageError
from backtrail.base.observations import MASK_KEY


def intersection(space: Any, masks: Iterable[Any]) -> Any:
    """One environment's `masks` for the action `space` as one, or None. Each may be None."""
    given = [mask for mask in masks if mask is not None]
    if len(given) < 2:
        return next(iter(given), None)
    rows = [flat_flags(mask, space) for mask in given]
    if len({len(row) for row in rows}) > 1:  # one may have a flag for each combination, and another for each value
        layout = ActionLayout(space, MOST_COMBINATIONS)
        return layout.as_given(layout.allowed_by([[row] for row in rows], 1))[0]
    return functools.reduce(np.logical_and, rows)


def masks_in(info: Mapping[str, Any], space: Any) -> np.ndarray | None:
    """The masks for the action `space` in a vector environment's info. All is legal in one that gave none."""
    column = info.get(MASK_KEY)
    if column is None:
        return None
    column = np.asarray(rows_of_masks(column) if isinstance(column, Mapping) else column)
    if not len(column):  # dicts that name no part
        return None
    given = np.array(info.get(f"_{MASK_KEY}", np.ones(len(column))), bool)
    rows = column[given]
    if column.dtype == object:
        given &= [row is not None for row in column]
        flags = [flat_flags(row, space) for row in column[given]]
        if len({len(row) for row in flags}) > 1:
            raise UsageError("The environments' action masks differ in length. Give a flag for each action, always.")
        rows = np.array(flags)
    if not given.any():
        return None
    masks = np.ones((len(given), *rows.shape[1:]), bool)
    masks[given] = rows
    return masks
