"""The infos of several environments as one, in Gymnasium's batched form."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from backtrail.base.state import is_plain

_NUMBERS = (bool, int, float, np.number, np.bool_)


def batched(infos: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """An array for each key, with `_key` true for the environments that gave it.

    Values that fit no one numeric array, such as lists of different lengths or a number and a word, stay objects.
    """
    result: dict[Any, Any] = {}
    for key in {key: None for info in infos for key in info}:
        given = [key in info for info in infos]
        values = [info[key] for info in infos if key in info]
        if all(isinstance(value, dict) for value in values):
            result[key] = batched([info.get(key, {}) for info in infos])
        else:
            result[key] = _column(values, given)
        result[f"_{key}"] = np.array(given)
    return result


def plain_row(info: Mapping[Any, Any], lane: int) -> dict[Any, Any]:
    """One environment's info again, with only what a checkpoint can keep: numbers, text and their containers."""
    row = {}
    for key, column in info.items():
        is_a_flag = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_a_flag or (f"_{key}" in info and not info[f"_{key}"][lane]):
            continue
        if isinstance(column, Mapping):
            row[key] = plain_row(column, lane)
        elif is_plain(column[lane]) and not isinstance(column[lane], np.random.Generator):
            row[key] = column[lane].item() if isinstance(column[lane], np.generic) else copy.deepcopy(column[lane])
    return row


def _column(values: list[Any], given: list[bool]) -> np.ndarray:
    first = values[0]
    if all(isinstance(value, _NUMBERS) for value in values) or all(
        isinstance(value, np.ndarray) and value.shape == first.shape and value.dtype.kind in "biuf" for value in values
    ):
        rows = np.array(values)
        if len(values) == len(given):
            return rows
        column = np.zeros((len(given), *rows.shape[1:]), rows.dtype)
        column[given] = rows
        return column
    return objects(values, np.flatnonzero(given).tolist(), len(given))


def objects(values: Sequence[object], lanes: Sequence[int], count: int) -> np.ndarray:
    """An array of `count` objects, with each value whole in its lane, and None in the others."""
    column = np.full(count, None, object)
    for lane, value in zip(lanes, values):
        column[lane] = value
    return column
