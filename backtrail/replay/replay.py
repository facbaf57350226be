"""An agent's replay: the store, its windows and its sampler."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch

from backtrail.base.errors import UsageError
from backtrail.base.observations import Arrays
from backtrail.base.state import Stateful
from backtrail.replay.batch import USER_COLUMN, Batch, Horizon
from backtrail.replay.samplers import UniformSampler
from backtrail.replay.store import Store
from backtrail.replay.tape import Drawn, Tape, fill
from backtrail.replay.windows import Windows


class Seen(NamedTuple):
    """What B environments show, checked and in the store's form."""

    obs: Arrays
    mask: np.ndarray | None
    state: np.ndarray | None = None  # a team's global state


class Outcome(NamedTuple):
    """What one step of B environments led to."""

    seen: Seen
    raw_reward: np.ndarray
    reward: np.ndarray  # to learn from
    terminated: np.ndarray
    ended: np.ndarray
    terminal: np.ndarray  # terminated, or a life lost where that counts
    idle: np.ndarray | None = None
    info: Mapping[str, Any] | None = None
    columns: Mapping[str, Any] | None = None  # the user's own


class Listener(Protocol):
    def attach(self, replay: "Replay") -> None:
        """Replay has a new, empty store."""


@dataclasses.dataclass(eq=False)
class Replay(Stateful):
    """`agent.replay`. `len(replay)` is the number of steps that it holds."""

    make_windows: Callable[[int], Windows]  # over a new store with so many lanes
    horizon: Callable[[], Horizon]
    rng: np.random.Generator
    device: torch.device

    state_fields: ClassVar[dict[str, str]] = dict(store="store", windows="windows", sampler="index", masked="masked")

    def __post_init__(self) -> None:
        self.listeners: list[Listener] = []
        self.on_written: Callable[[np.ndarray], object] = len  # hears of the ids that an added episode got
        self.lanes = 0  # until there is a store
        self.masked = False  # whether any action mask has been seen
        self.mid_step = False  # whether actions have been chosen, and not yet observed

    def __len__(self) -> int:
        return len(self.store) if self.lanes else 0

    def sample(self, count: int) -> Batch:
        """A `Batch` of `count` windows, drawn uniformly."""
        starts = self.starts()
        if not len(starts):
            raise UsageError("Replay holds no whole window yet. Act, or call replay.add_episodes, first.")
        return self.batch(self.rng.choice(starts, count))

    def starts(self) -> np.ndarray:
        """The ids of all windows that can be learned from. Ids grow with time."""
        if not self.lanes:
            return np.zeros(0, np.int64)
        self.index.refresh()
        return self.index.all_starts()

    def batch(self, starts: np.ndarray, weights: np.ndarray | None = None, t: int = 0) -> Batch:
        """The windows with the ids `starts`, as a `Batch` with these `weights` for an update at step `t`."""
        kind = Tape if self.windows.tape_length else Batch
        return kind(self.windows, starts, weights, self.horizon(), self.masked, self.device, t)

    def drawn_by(self, sampler: Callable[["Replay", int], Drawn], count: int, t: int) -> Batch:
        """For an update at step `t`, the `sampler`'s choice of `count` windows, or of more if a tape has room."""
        if not self.windows.tape_length:
            starts, weights = sampler(self, count)
            return self.batch(starts, weights, t)
        (starts, weights), length = fill(self.windows, functools.partial(sampler, self), count)
        return Tape(self.windows, starts, weights, self.horizon(), self.masked, self.device, t, length=length)

    def episodes(self) -> Any:
        raise UsageError("Minari's episodes are a single agent's, so a team's replay cannot give or take them.")

    def add_episodes(self, episodes: Any) -> None:
        self.episodes()

    def add_waiting(self, episodes: Iterable[Any] = (), now: bool = False) -> None:
        """Between steps: take these episodes, and write those that were waiting for room."""

    def state_dict(self) -> dict[str, Any]:
        return {"lanes": self.lanes, **(super().state_dict() if self.lanes else {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lanes = 0
        if state["lanes"]:
            self.allocate(state["lanes"])
            super().load_state_dict(state)

    def allocate(self, lanes: int) -> None:
        """Start afresh, with a lane for each of so many environments."""
        for name in ("store", "windows", "index"):  # so that the old and the new are never in memory together
            vars(self).pop(name, None)
        self.lanes, self.masked, self.mid_step = 0, False, False
        self.windows = self.make_windows(lanes)
        self.store: Store = self.windows.store
        self.index, self.lanes = UniformSampler(self.windows, self.rng), lanes
        for listener in self.listeners:
            listener.attach(self)

    def prepare(self, lanes: int) -> None:
        """Acting is about to begin in so many environments."""
        self.allocate(lanes)

    def begin_step(self, seen: Seen) -> None:
        """Make these the newest rows."""
        begins = self.store.begin_step(seen.obs)
        self._note(seen, begins if seen.mask is None else slice(None))

    def end_step(self, action: np.ndarray, outcome: Outcome) -> None:
        store = self.store
        self._write_columns(store.newest_slots, outcome.columns or {})
        store.add(
            *(action, outcome.reward, outcome.terminal, outcome.ended, outcome.seen.obs, outcome.idle),
            raw_reward=outcome.raw_reward,
            terminated=outcome.terminated,
        )
        self._note(outcome.seen, slice(None))
        self.mid_step = False

    def require_columns(self, columns: Mapping[str, np.ndarray], count: int) -> None:
        """The user's columns must be numbers for `count` steps, in the shapes that they have had so far."""
        for name, values in columns.items():
            held = self.store.columns.get(USER_COLUMN + name, values) if self.lanes else values
            expected = (count, *held.shape[1:])
            if values.shape != expected or values.dtype.kind not in "biuf":
                raise UsageError(
                    f"The column {name!r} is {values.dtype} of shape {values.shape}, where numbers of shape {expected} "
                    "are needed: a row for each step, always of one shape."
                )

    def _note(self, seen: Seen, lanes: np.ndarray | slice) -> None:
        self.masked |= seen.mask is not None
        if self.masked:
            slots = self.store.newest_slots
            self.store.columns["illegal"][slots[lanes]] = False if seen.mask is None else ~seen.mask[lanes]
            if seen.state is not None:
                self.store.columns["state"][slots] = seen.state

    def _write_columns(self, slots: np.ndarray, columns: Mapping[str, np.ndarray]) -> None:
        held = self.store.columns
        for name, values in columns.items():
            dtype = np.float32 if values.dtype.kind == "f" else values.dtype
            if (key := USER_COLUMN + name) not in held:
                held[key] = np.zeros((self.store.size, *values.shape[1:]), dtype)
            elif held[key].dtype.kind != "f" and not np.can_cast(dtype, held[key].dtype):  # such as fractions, later
                wider = np.float32 if values.dtype.kind == "f" else np.promote_types(dtype, held[key].dtype)
                held[key] = held[key].astype(wider)
        for key, column in held.items():
            if key.startswith(USER_COLUMN):
                column[slots] = columns.get(key.removeprefix(USER_COLUMN), 0)
