"""Replay's embeddings, and the search for those nearest to a query."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backtrail.base.seeding import stream
from backtrail.replay.store import Spec, Store

BLOCK = 32  # rows that share one entry in the search's first pass
CHUNK = 512 * BLOCK  # rows scored at once, few enough for their scores to stay in cache
_SAVED = dict(action="action", reward="reward", terminal="terminal", acted="has_action")  # by name in memory.pt
HALF_MAX = 6e4
TIE = 1e-10  # far below what float32 can tell apart


class Keys:
    """Embeddings to search keys: a fixed random orthogonal projection, or the identity if they are short enough."""

    def __init__(self, embedding_size: int, key_size: int | None) -> None:
        self.embedding_size, self.size = embedding_size, min(key_size or embedding_size, embedding_size)
        self.projection: Tensor | None = None
        if self.size < embedding_size:
            gaussian = stream(0, "keys").standard_normal((embedding_size, self.size))
            self.projection = torch.from_numpy(np.linalg.qr(gaussian)[0]).float().contiguous()

    def __call__(self, embeddings: Any) -> Tensor:
        return self.of_stored(as_stored(embeddings))  # rounded as the store's are, so equal states get equal keys

    def of_stored(self, stored: Tensor) -> Tensor:
        return stored.float() if self.projection is None else stored.float() @ self.projection

    def columns(self) -> dict[str, Spec]:
        """What the store must keep for each row."""
        columns: dict[str, Spec] = {"embedding": ((self.embedding_size,), np.float16), "key_bias": ((), np.float32)}
        return columns if self.projection is None else {**columns, "key": ((self.size,), np.float32)}


class Memory:
    """A store, seen as trajectories of embeddings. It copies nothing."""

    def __init__(self, store: Store, keys: Keys) -> None:
        self.store, self.keys = store, keys

    def write(self, slots: np.ndarray, embeddings: Any) -> Tensor:
        """Set these rows' embeddings, and return their keys."""
        columns, stored = self.store.columns, as_stored(embeddings)
        keys = self.keys.of_stored(stored)
        columns["embedding"][slots] = stored.numpy()
        columns["key_bias"][slots] = key_bias(keys).numpy()
        if "key" in columns:
            columns["key"][slots] = keys.numpy()
        return keys

    def embeddings(self, slots: np.ndarray) -> Tensor:
        return torch.from_numpy(self.store.columns["embedding"].take(slots, 0)).float()

    def keys_at(self, slots: np.ndarray | slice) -> Tensor:
        column = self.store.columns.get("key", self.store.columns["embedding"])
        return torch.from_numpy(column[slots] if isinstance(slots, slice) else column.take(slots, 0)).float()

    def nearest(self, queries: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each query key, the ids [Q, count] of the nearest rows that have an action, and which were found.

        Every key is compared, so the search is exact. Of rows that are equally near, the newer come first.
        A first pass keeps only each block's best score, because the nearest rows must lie in the best blocks.
        """
        store, extent = self.store, self.store.extent
        best = torch.cat([self._block_scores(start, extent, queries) for start in range(0, extent, CHUNK)])
        newness = TIE / (store.newest.max() + 1)
        tie_break = torch.from_numpy(store.ids_of(np.arange(0, extent, BLOCK)) * newness)
        blocks = (best.T.double() + tie_break).topk(min(count, len(best))).indices.numpy()
        slots = (blocks[..., None] * BLOCK + np.arange(BLOCK)).reshape(len(queries), -1)
        usable = slots < extent
        slots = slots * usable
        usable &= store.has_action[slots]
        ids = store.ids_of(slots)
        distance = self.keys_at(slots).sub_(queries[:, None]).square_().sum(-1).numpy()
        order = np.lexsort((-ids, np.where(usable, distance, np.inf)))[:, :count]
        return np.take_along_axis(ids, order, 1), np.take_along_axis(usable, order, 1)

    def _block_scores(self, start: int, extent: int, queries: Tensor) -> Tensor:
        rows = slice(start, min(start + CHUNK, extent))
        bias = np.where(self.store.has_action[rows], self.store.columns["key_bias"][rows], np.float32(-np.inf))
        scores = torch.addmm(torch.from_numpy(bias)[:, None], self.keys_at(rows), queries.T)
        if len(scores) % BLOCK:
            scores = torch.nn.functional.pad(scores, (0, 0, 0, -len(scores) % BLOCK), value=-math.inf)
        return torch.nn.functional.max_pool2d(scores[None, :, None].permute(0, 3, 1, 2), (BLOCK, 1))[0, :, :, 0].T

    def to_saved(self, max_rows: int | None) -> dict[str, Any]:
        """What memory.pt holds: the newest rows, without observations, as a smaller ring."""
        store = self.store
        rows = min(store.extent // store.lanes, math.ceil((max_rows or store.size) / store.lanes))
        slots = np.arange(rows * store.lanes)
        newest = store.newest[slots % store.lanes]
        source = (newest - (newest - slots) % len(slots)) % store.size
        arrays = {name: getattr(store, attribute) for name, attribute in _SAVED.items()}
        arrays |= {name: store.columns[name] for name in ("embedding", "illegal")}
        whole = np.array_equal(source, slots)  # then nothing need be copied
        saved = {name: array[: len(slots)] if whole else array[source] for name, array in arrays.items()}
        return {name: torch.from_numpy(array) for name, array in {**saved, "newest": store.newest}.items()}

    @classmethod
    def from_saved(cls, saved: dict[str, Any], keys: Keys) -> "Memory":
        size, n_actions = saved["illegal"].shape
        store = Store(size, len(saved["newest"]), [], {**keys.columns(), "illegal": ((n_actions,), bool)})
        for name, attribute in {**_SAVED, "newest": "newest"}.items():
            getattr(store, attribute)[:] = saved[name].numpy()
        store.columns["illegal"][:] = saved["illegal"].numpy()
        store.steps = len(store)
        memory = cls(store, keys)
        for start in range(0, size, CHUNK):
            slots = np.arange(start, min(start + CHUNK, size))
            memory.write(slots, saved["embedding"][start : start + CHUNK].float())
        return memory


def as_stored(embeddings: Any) -> Tensor:
    return torch.as_tensor(embeddings).cpu().clamp(-HALF_MAX, HALF_MAX).half()


def key_bias(keys: Tensor) -> Tensor:
    """`−|k|²/2`. Adding `k·q` gives a score that is highest for the key nearest to q."""
    return torch.linalg.vecdot(keys, keys).mul_(-0.5)
