"""Each environment's recent planned values, looked up by key."""

import numpy as np
from torch import Tensor

from backtrail.base.state import Stateful
from backtrail.planning.memory import key_bias


class ValueBuffer(Stateful):
    """A ring of (key, Q_NP) pairs for each environment."""

    state_fields = ("keys", "bias", "values", "written")

    def __init__(self, lanes: int, rows: int, key_size: int, n_actions: int) -> None:
        self.rows = rows
        self.keys = np.zeros((lanes, rows, key_size), np.float32)
        self.bias = np.full((lanes, rows), -np.inf, np.float32)  # an empty row is infinitely far away
        self.values = np.zeros((lanes, rows, n_actions), np.float32)
        self.ids = np.full((lanes, rows), -1)  # in replay. They serve only to explain, so no checkpoint has them.
        self.written = np.zeros(lanes, np.int64)

    def add(self, keys: Tensor, values: np.ndarray, valid: np.ndarray, ids: np.ndarray) -> None:
        """Append the valid ones of each lane's pairs. `valid` is [lanes, n]."""
        lanes = np.nonzero(valid)[0]
        rows = (self.written[:, None] + valid.cumsum(1) - 1)[valid] % self.rows
        self.keys[lanes, rows] = keys.numpy()[valid]
        self.bias[lanes, rows] = key_bias(keys).numpy()[valid]
        self.values[lanes, rows] = values[valid]
        self.ids[lanes, rows] = ids[valid]
        self.written += valid.sum(1)

    def mean_of_nearest(self, queries: Tensor, count: int) -> np.ndarray:
        """[lanes, A]: the mean value of each lane's `nearest` rows. Every lane must hold a row."""
        lanes, rows = self.nearest(queries, count)
        counts = np.bincount(lanes)
        return np.add.reduceat(self.values[lanes, rows], counts.cumsum() - counts) / counts[:, None].astype(np.float32)

    def nearest(self, queries: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The lanes and rows of each lane's `count` nearest rows, and of any as near as the last of those."""
        used = min(int(self.written.max()), self.rows)
        scores = np.matmul(self.keys[:, :used], queries.numpy()[:, :, None])[..., 0]
        scores += self.bias[:, :used]
        last = max(used - count, 0)
        threshold = np.maximum(np.partition(scores, last, 1)[:, last, None], np.finfo(np.float32).min)
        return np.divmod(np.flatnonzero(scores >= threshold), used)
