"""A single agent's replay, which also gives and takes whole episodes."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, pairwise
from typing import Any, ClassVar

import numpy as np

from backtrail.base.actions import ActionLayout
from backtrail.base.errors import UsageError
from backtrail.base.observations import ObservationLayout
from backtrail.base.state import in_memory
from backtrail.nn.device import to_host
from backtrail.replay.batch import USER_COLUMN
from backtrail.replay.episodes import STEP_FIELDS, StoredEpisode, as_minari, from_minari
from backtrail.replay.replay import Replay

LONGEST_WAIT = 2000  # steps of each environment. After that, room is made by truncating episodes that are under way.


@dataclasses.dataclass(eq=False)
class EpisodicReplay(Replay):
    """`agent.replay`. `len(replay)` is the number of steps that it holds."""

    layout: ObservationLayout
    actions: ActionLayout
    capacity: int
    life_loss_terminal: bool
    learned_reward: Callable[[StoredEpisode], np.ndarray]

    state_fields: ClassVar[dict[str, str]] = Replay.state_fields | {x: x for x in ("lost_raw_rewards", "waited")}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lost_raw_rewards = False  # whether it began in format 1, which kept only the clipped ones
        self.waiting: list[StoredEpisode] = []  # added, and not yet written
        self.on_added: Callable[[list[StoredEpisode]], object] = len  # hears of what `add_episodes` took
        self.waited = 0  # steps of each environment

    def __len__(self) -> int:
        return super().__len__() + sum(len(episode.steps) for episode in self.waiting)

    def episodes(self) -> Iterator[dict[str, Any]]:
        """Each stored episode, oldest first, as a dict with Minari's fields.

        `observations` has T + 1 rows, and `actions`, `rewards`, `terminations` and `truncations` T. Rewards and
        terminations are the environment's own. An episode still under way ends truncated, and one whose start has
        been overwritten begins later. Frames have the size at which they are stored. Masks and lost lives are in
        `infos`, and your own columns in `columns`, where there are any.
        """
        if self.lost_raw_rewards:
            warnings.warn("This run began in format 1, so its early steps have only clipped rewards.", stacklevel=2)
        waiting = [one for episode in self.waiting for one in episode.apart()]
        return (as_minari(episode, self.layout, self.actions) for episode in chain(self._stored_episodes(), waiting))

    def add_episodes(self, episodes: Iterable[Any]) -> None:
        """Store dicts such as `episodes` gives, or Minari's episodes, or a Minari dataset.

        All are checked before any is stored. They age like any other steps. During training they are learned from
        once some environment's episode has ended, so that none is cut short, or after 2,000 steps of each.
        """
        self.on_added(self._add(episodes))

    def _add(self, episodes: Iterable[Any]) -> list[StoredEpisode]:
        if isinstance(episodes, Mapping) or not isinstance(episodes, Iterable):
            raise UsageError(f"add_episodes takes a list of episodes, not a {type(episodes).__name__}. Put it in one.")
        checked: list[StoredEpisode] = []
        shapes: dict[str, tuple[int, ...]] = {}
        for index, given in enumerate(episodes):
            try:
                checked.append(episode := from_minari(given, self.layout, self.actions, self.life_loss_terminal))
                self.require_columns(episode.columns, len(episode.action))
                for name, values in episode.columns.items():
                    if shapes.setdefault(name, values.shape[1:]) != values.shape[1:]:
                        raise UsageError(f"its column {name!r} has another shape than in the episodes before.")
            except UsageError as error:
                raise UsageError(f"Episode {index} cannot be added, so none was: {error}") from None
        if (rows := sum(len(episode.action) + 1 for episode in checked)) > self.capacity:
            raise UsageError(
                f"These episodes have {rows:,} observations, but replay_capacity is {self.capacity:,}, so none was "
                "added. Raise it, or add fewer."
            )
        checked = [episode._replace(reward=self.learned_reward(episode)) for episode in checked]
        if not self.lanes:
            self.allocate(1)
        self.waiting += checked
        self._write_waiting()
        return checked

    def add_waiting(self, episodes: Iterable[Any] = (), now: bool = False) -> None:
        if episodes:
            self._add(episodes)
        if self.waiting:
            self.waited += 1
            self._write_waiting(now or self.waited > LONGEST_WAIT)

    def last_episode(self, lane: int) -> dict[str, Any]:
        """The one that has just ended in this lane, as `episodes` would give it."""
        store = self.store
        first = max(store.episode_start[lane], store.oldest_id(store.history)[lane])
        ids = np.arange(first, store.newest[lane] + 1, store.lanes)
        return as_minari(self._episode_at(ids), self.layout, self.actions)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"waiting": [x._asdict() | {"obs": list(x.obs)} for x in self.waiting]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.waiting = [StoredEpisode(**x | {"obs": tuple(x["obs"])}) for x in in_memory(state["waiting"])]

    def prepare(self, lanes: int) -> None:
        """Episodes that were added before acting began are shared out among the lanes."""
        if lanes != self.lanes:
            held, before = list(self._stored_episodes()), self.lanes
            try:
                self.allocate(lanes)
            except UsageError:
                if before:
                    self.allocate(before)
                raise
            finally:
                self._write(held, np.arange(self.lanes))

    def _write_waiting(self, anywhere: bool = False) -> None:
        """An episode's rows follow each other in a lane, so one that is under way there would be cut short."""
        is_free = ~self.store.awaiting_action | anywhere
        rows = sum(len(episode.action) + 1 for episode in self.waiting)
        if rows > is_free.sum() * self.store.rows > 0:  # they would overwrite each other
            is_free[:] = True
        if is_free.any() and not self.mid_step:
            episodes, self.waiting, self.waited = self.waiting, [], 0
            self._write(episodes, np.flatnonzero(is_free))

    def _write(self, episodes: list[StoredEpisode], lanes: np.ndarray) -> None:
        for episode in episodes:
            store, done = self.store, 0
            while done < len(episode.action):  # one that its lane has no room for goes on in the next
                lane = int(lanes[store.newest[lanes].argmin()])
                unused = store.rows - store.newest[lane] // store.lanes - 1
                piece = episode.part(done, (unused if unused > 1 else store.rows) - 1)
                steps = {name: getattr(piece, name) for name in STEP_FIELDS}
                ids = store.add_episode(lane, piece.obs, steps, piece.gaps)
                self.masked |= piece.mask is not None
                store.columns["illegal"][ids % store.size] = False if piece.mask is None else ~piece.mask
                self._write_columns(ids[:-1] % store.size, piece.columns)
                for first, last in pairwise([*np.flatnonzero(store.age[ids % store.size] == 0).tolist(), len(ids)]):
                    self.on_written(ids[first:last])
                done += len(piece.action)

    def _stored_episodes(self) -> Iterator[StoredEpisode]:
        if not self.lanes:
            return
        store, found = self.store, []
        for oldest, newest in zip(store.oldest_id(store.history), store.newest):
            ids = np.arange(oldest, newest + 1, store.lanes)
            ends = np.flatnonzero(~store.has_action[ids % store.size]) + 1
            found += [some for some in np.split(ids, ends) if len(some) > 1]
        for ids in sorted(found, key=lambda ids: ids[0]):
            if ids[0] < store.oldest_id(store.history)[ids[0] % store.lanes]:
                continue  # overwritten since the caller began to read
            yield self._episode_at(ids)

    def _episode_at(self, ids: np.ndarray) -> StoredEpisode:
        store, slots = self.store, ids % self.store.size
        own = {key: x[slots[:-1]] for key, x in store.columns.items() if key.startswith(USER_COLUMN)}
        return StoredEpisode(
            obs=tuple(map(to_host, store.read(slots))),
            mask=~store.columns["illegal"][slots] if self.masked else None,
            columns={key.removeprefix(USER_COLUMN): x for key, x in own.items()},
            **{name: getattr(store, name)[slots[:-1]] for name in STEP_FIELDS},
        )
