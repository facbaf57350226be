"""From flat rollout columns to padded sequences, and back."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from backtrail.base.errors import UsageError


def chop_into_sequences(
    episode_ids: Any = None,
    unroll_ids: Any = None,
    agent_indices: Any = None,
    feature_columns: Any = None,
    state_columns: Any = None,
    max_seq_len: int | None = None,
    *,
    dynamic_max: bool = True,
    shuffle: bool = False,
    seed: int | None = None,
    seq_lens: Any = None,
    states_already_reduced_to_init: bool = False,
    handle_nested_data: bool = True,
    _extra_padding: int = 0,
) -> tuple[list[Any], list[Any], np.ndarray]:
    """Cut rows into sequences, and return `(padded features, initial states, seq_lens)`.

    A sequence ends where any id changes, or after `max_seq_len` rows. `feature_columns` and `state_columns` are
    lists of columns; within a column a list is rows, while dicts and tuples nest. Features keep their structure and
    dtype, and are zero-padded to `[sequences × T, ...]`. T is the longest sequence with `dynamic_max`, and otherwise
    `max_seq_len`. Each state column gives its row at each sequence's start. `shuffle` moves whole sequences, in an
    order that `seed` fixes.

    The ids are `episode_ids`, `unroll_ids` and `agent_indices`. The last four arguments are for calls written for
    RLlib: `seq_lens` replaces the ids, `states_already_reduced_to_init` says that the states hold one row a sequence,
    `handle_nested_data` changes nothing as nested data is always handled, and `_extra_padding` is added to a dynamic T.
    """
    if isinstance(max_seq_len, bool) or not isinstance(max_seq_len, numbers.Integral) or max_seq_len < 1:
        raise UsageError(f"max_seq_len must be a whole number of at least 1, not {max_seq_len!r}.")
    if seq_lens is not None and len(seq_lens):
        lengths = np.asarray(seq_lens, np.int64)
        if lengths.min() < 1 or lengths.max() > max_seq_len:
            raise UsageError(f"seq_lens must lie from 1 to {max_seq_len}, not {lengths.min()} to {lengths.max()}.")
    else:
        lengths = _lengths(episode_ids, unroll_ids, agent_indices, int(max_seq_len))
    rows, starts = int(lengths.sum()), np.cumsum(lengths) - lengths
    order = np.random.default_rng(seed).permutation(len(lengths)) if shuffle else np.arange(len(lengths))
    width = int(lengths.max(initial=0)) + _extra_padding if dynamic_max else int(max_seq_len)
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    targets = np.arange(rows) + np.repeat(place * width - starts, lengths)

    def pad(name: str, column: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(lengths) * width, *column.shape[1:]), column.dtype)
        padded[targets] = _with_rows(name, column, rows)
        return padded

    def first(name: str, column: np.ndarray) -> np.ndarray:
        if states_already_reduced_to_init:
            return _with_rows(name, column, len(lengths))[order]
        return _with_rows(name, column, rows)[starts[order]]

    features = _map_columns(pad, "feature_columns", feature_columns)
    return features, _map_columns(first, "state_columns", state_columns), lengths[order].astype(np.int32)


def sequence_mask(seq_lens: Any, max_seq_len: int | None = None) -> np.ndarray:
    """[sequences, T], true for the real rows of `seq_lens`. T is `max_seq_len`, or the longest sequence's."""
    lengths = np.asarray(seq_lens, np.int64)
    longest = int(lengths.max(initial=0))
    if max_seq_len is not None and max_seq_len < longest:
        raise UsageError(f"max_seq_len is {max_seq_len}, but one sequence has {longest} rows.")
    return np.arange(longest if max_seq_len is None else max_seq_len) < lengths[:, None]


def join_sequences(padded_columns: Any, seq_lens: Any) -> list[Any]:
    """The inverse of `chop_into_sequences`: the `padded_columns` cut to their `seq_lens`, in the sequences' order."""
    count = max(len(seq_lens), 1)

    def strip(name: str, column: np.ndarray) -> np.ndarray:
        if len(column) % count:
            raise UsageError(f"{name} has {len(column)} rows, which {count} padded sequences cannot share equally.")
        return column[sequence_mask(seq_lens, len(column) // count).ravel()]

    return _map_columns(strip, "padded_columns", padded_columns)


def _lengths(episode_ids: Any, unroll_ids: Any, agent_indices: Any, longest: int) -> np.ndarray:
    if episode_ids is None:
        raise UsageError("episode_ids is missing. Give one id for each row.")
    rows = len(episode_ids)
    is_first = np.arange(rows) == 0
    for name, ids in (("episode_ids", episode_ids), ("unroll_ids", unroll_ids), ("agent_indices", agent_indices)):
        if ids is not None:
            ids = _with_rows(name, np.asarray(ids), rows)
            is_first[1:] |= ids[1:] != ids[:-1]
    row = np.arange(rows)
    position = row - np.maximum.accumulate(row * is_first)
    return np.diff(np.flatnonzero(position % longest == 0), append=rows)


def _with_rows(name: str, column: np.ndarray, rows: int) -> np.ndarray:
    if len(column) != rows:
        raise UsageError(f"{name} has {len(column)} rows, where {rows} are expected. Give columns of equal length.")
    return column


def _map_columns(function: Callable[[str, np.ndarray], np.ndarray], name: str, columns: Any) -> Any:
    if isinstance(columns, Mapping):
        return _map(function, name, columns)
    return [_map(function, f"{name}[{i}]", column) for i, column in enumerate(() if columns is None else columns)]


def _map(function: Callable[[str, np.ndarray], np.ndarray], name: str, column: Any) -> Any:
    if isinstance(column, Mapping):
        return {key: _map(function, f"{name}[{key!r}]", part) for key, part in column.items()}
    if isinstance(column, tuple):
        parts = [_map(function, f"{name}[{i}]", part) for i, part in enumerate(column)]
        return type(column)(*parts) if hasattr(column, "_fields") else tuple(parts)
    try:
        array = np.asarray(column)
    except ValueError as error:
        raise UsageError(f"The rows of {name} differ in shape. Pad them to one shape first.") from error
    if array.ndim == 0:
        raise UsageError(f"{name} is the single value {column!r}, not a column. Give a list of columns: [[...], ...].")
    return function(name, array)
