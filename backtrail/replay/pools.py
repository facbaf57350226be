"""Where a column's frames lie: in one plain array, or coded by how they differ from a key frame."""

import math
from collections import deque
from typing import Any

import numpy as np
import torch

from backtrail.base.errors import UsageError
from backtrail.base.machine import usable_memory
from backtrail.base.state import Stateful, StoredArray
from backtrail.nn.device import upload

Frames = np.ndarray | torch.Tensor
SMALLEST_CODED = 1024  # bytes in a frame
PAGE_FRAMES = 16  # a page's size, in plain frames
PLACE_BYTES = 16
BEST_RATIO = 100  # of plain to coded size. The stillest Atari games reach about 25.
SAMPLE_ROWS, SAMPLE_FRAMES = 100, 2000  # the least from which the size of a full pool is foretold
MEMORY_SHARE = 0.9  # of the machine's, which a replay may come to take


def is_worth_coding(shape: tuple[int, ...], dtype: np.dtype, device: torch.device | None) -> bool:
    return device is None and len(shape) > 1 and math.prod(shape) * np.dtype(dtype).itemsize >= SMALLEST_CODED


def least_bytes(shape: tuple[int, ...], dtype: np.dtype, device: torch.device | None) -> int:
    """What a frame takes at best. What it really takes is known only once some have been seen."""
    plain = math.prod(shape) * np.dtype(dtype).itemsize
    return PLACE_BYTES + plain // BEST_RATIO if is_worth_coding(shape, dtype, device) else plain


class PlainPool(Stateful):
    """An array, or a tensor on `device`, with a frame in each slot. A slot that was never written holds zeros."""

    state_fields = ("pool",)

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, slots: int, device: torch.device | None) -> None:
        self.device = device
        self.pool: Any = np.zeros((slots, *shape), dtype)
        if device is not None:
            self.pool = torch.zeros(self.pool.shape, dtype=torch.from_numpy(self.pool).dtype, device=device)

    def moved(self, array: np.ndarray) -> Frames:
        """`array` in the form that `take` gives."""
        return array if self.device is None else upload(np.ascontiguousarray(array), self.device)

    def put(self, slots: np.ndarray, frames: np.ndarray) -> None:
        self.pool[self.moved(slots)] = self.moved(frames)

    def take(self, slots: np.ndarray) -> Frames:
        return self.pool.take(slots, 0) if self.device is None else self.pool[self.moved(slots)]


class CodedPool(Stateful):
    """The same, kept without loss as key frames and the bytes in which later frames differ from them.

    Each lane fills a page at a time. A page holds the keys that its frames need, and is used again once all of them
    are overwritten. A frame becomes a key when its code would cost more than the frames since the last key have on
    average. So a new level gets a new key, and noise is kept as plain frames and takes no more room than they do.
    """

    state_fields = ("places", "held", "free", "open_pages", "used_pages", "frames_put", "bytes_put")

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, slots: int, lanes: int, reserved: int = 0) -> None:
        """`reserved` is the memory that the rest of replay needs."""
        self.shape, self.dtype, self.lanes = shape, dtype, lanes
        self.frame_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        page_bytes = PAGE_FRAMES * self.frame_bytes
        # Room for plain frames is asked for, but the system lends memory only for the pages that are written to.
        self.reserved, self.memory = reserved, usable_memory()
        affordable = max(int(MEMORY_SHARE * self.memory - reserved) // page_bytes, 1)
        most_pages = min(slots // PAGE_FRAMES + 4 * lanes + 2, affordable)
        self.pages = np.zeros((most_pages, page_bytes), np.uint8)
        self.used_pages = 1  # page 0 stays zeros, and is the key of every blank frame
        self.places = np.zeros((slots, 4), np.int32)  # a slot's page, and there its key and its code's two ends
        self.held = np.zeros(most_pages, np.int64)  # the slots in each page, and 1 more while a lane fills it
        self.free: deque[int] = deque()  # oldest first, so that a checkpoint finds the changes close together
        self.open_pages = [[0, 0, page_bytes, 0] for _ in range(lanes)]  # page, key, end, and frames since the key
        self.frames_put = self.bytes_put = 0

    def state_dict(self) -> dict[str, Any]:
        used = self.used_pages
        return {**super().state_dict(), "held": self.held[:used], "pages": self.pages[:used]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        used, pages = state["used_pages"], state["pages"]
        if used > len(self.pages):
            raise self._too_large(used)
        held = np.zeros_like(self.held)
        held[:used] = np.asarray(state["held"])
        super().load_state_dict({**state, "held": held})
        if isinstance(pages, StoredArray):
            pages.read_into(self.pages[:used])
        else:
            self.pages[:used] = pages

    def moved(self, array: np.ndarray) -> np.ndarray:
        return array

    def put(self, slots: np.ndarray, frames: np.ndarray) -> None:
        """A slot belongs to the lane `slot % lanes`."""
        from backtrail.kernels.frame_code import encode

        size = self.frame_bytes
        rows = np.ascontiguousarray(frames, self.dtype).reshape(len(slots), math.prod(self.shape)).view(np.uint8)
        for slot, frame, shows in zip(slots.tolist(), rows, np.asarray(rows.any(1)).tolist()):
            self._release(int(self.places[slot, 0]))
            self.places[slot] = 0
            self.frames_put += 1
            if self.frames_put == max(SAMPLE_ROWS * self.lanes, SAMPLE_FRAMES):
                self._require_room()
            if not shows:
                continue
            lane = self.open_pages[slot % self.lanes]
            page, key, start, count = lane
            data = self.pages[page]
            limit = min((start - key) // count, len(data) - start) if count else -1
            length = encode(frame, data[key : key + size], data[start:], limit) if limit >= 0 else -1
            if length < 0:
                if start + size > len(data):
                    page, start = self._turn_page(page), 0
                self.pages[page, start : start + size] = frame
                key, start, length, count = start, start + size, 0, 0
                self.bytes_put += size
            lane[:] = page, key, start + length, count + 1
            self.places[slot] = page, key, start, start + length
            self.held[page] += 1
            self.bytes_put += length

    def take(self, slots: np.ndarray) -> np.ndarray:
        from backtrail.kernels.frame_code import decode

        frames = np.empty((slots.size, self.frame_bytes), np.uint8)
        decode(self.pages, self.places.take(slots.ravel(), 0), frames)
        return frames.view(self.dtype).reshape(*slots.shape, *self.shape)

    def _pages_when_full(self) -> int:
        steady = max(self.bytes_put - self.lanes * self.frame_bytes, 0)  # each lane had to begin with a key
        return max(steady * len(self.places) // self.frames_put // self.pages.shape[1], self.used_pages + 1)

    def _require_room(self) -> None:
        """Refuse now, and not hours later, a capacity that frames like these will not fit in."""
        if self._pages_when_full() > len(self.pages):
            raise self._too_large(self._pages_when_full())

    def _too_large(self, pages: int) -> UsageError:
        needed, slots = pages * self.pages.shape[1] + self.reserved, len(self.places)
        return UsageError(
            f"A replay of {slots // self.lanes * self.lanes:,} steps with frames like these needs {needed / 1e9:,.1f} "
            f"GB, but this machine can spare {MEMORY_SHARE * self.memory / 1e9:,.1f} GB. Set replay_capacity to "
            f"{int(0.7 * slots * MEMORY_SHARE * self.memory / needed):,} or less, or use a machine with more memory."
        )

    def _turn_page(self, full: int) -> int:
        if not self.free:
            if self.used_pages == len(self.pages):
                raise self._too_large(self._pages_when_full())
            self.free.append(self.used_pages)
            self.used_pages += 1
        page = self.free.popleft()
        self.held[page] = 1
        self._release(full)
        return page

    def _release(self, page: int) -> None:
        if page:
            self.held[page] -= 1
            if not self.held[page]:
                self.free.append(page)
