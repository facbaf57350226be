"""A single agent's replay, which also gives and takes whole episodes."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from backtrail.base.actions import DiscreteActions
from backtrail.base.errors import UsageError
from backtrail.base.observations import ObservationLayout
from backtrail.nn.device import to_host
from backtrail.replay.batch import USER_COLUMN
from backtrail.replay.episodes import STEP_FIELDS, StoredEpisode, as_minari, from_minari
from backtrail.replay.replay import Replay


@dataclasses.dataclass(eq=False)
class EpisodicReplay(Replay):
    """`agent.replay`. `len(replay)` is the number of steps that it holds."""

    layout: ObservationLayout
    actions: DiscreteActions
    capacity: int
    life_loss_terminal: bool
    learned_reward: Callable[[StoredEpisode], np.ndarray]
    annotate: Callable[[Replay, np.ndarray], None]  # notes at an added episode's rows what acting would have

    state_fields: ClassVar[dict[str, str]] = {**Replay.state_fields, "lost_raw_rewards": "lost_raw_rewards"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lost_raw_rewards = False  # whether it began in format 1, which kept only the clipped ones

    def episodes(self) -> Iterator[dict[str, Any]]:
        """Each stored episode, oldest first, as a dict with Minari's fields.

        `observations` has T + 1 rows, and `actions`, `rewards`, `terminations` and `truncations` T. Rewards and
        terminations are the environment's own. An episode still under way ends truncated, and one whose start has
        been overwritten begins later. Frames have the size at which they are stored. Masks and lost lives are in
        `infos`, and your own columns in `columns`, where there are any.
        """
        if self.lost_raw_rewards:
            warnings.warn("This run began in format 1, so its early steps have only clipped rewards.", stacklevel=2)
        return (as_minari(episode, self.layout, self.actions) for episode in self._stored_episodes())

    def add_episodes(self, episodes: Iterable[Any]) -> None:
        """Store dicts such as `episodes` gives, or Minari's episodes, or a Minari dataset.

        All are checked before any is stored. They age like any other steps. Adding during training truncates
        the episodes under way in the environments whose part of replay they go into.
        """
        self.require_no_step_under_way()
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
        self._write(checked)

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
                self._write(held)

    def _write(self, episodes: list[StoredEpisode]) -> None:
        for episode in episodes:
            store, done = self.store, 0
            while done < len(episode.action):  # one that its lane has no room for goes on in the next
                lane = int(store.newest.argmin())
                unused = store.rows - store.newest[lane] // store.lanes - 1
                piece = episode.part(done, (unused if unused > 1 else store.rows) - 1)
                ids = store.add_episode(lane, piece.obs, {name: getattr(piece, name) for name in STEP_FIELDS})
                self.masked |= piece.mask is not None
                store.columns["illegal"][ids % store.size] = False if piece.mask is None else ~piece.mask
                self._write_columns(ids[:-1] % store.size, piece.columns)
                self.annotate(self, ids)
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
            slots = ids % store.size
            own = {key: x[slots[:-1]] for key, x in store.columns.items() if key.startswith(USER_COLUMN)}
            yield StoredEpisode(
                obs=tuple(map(to_host, store.read(slots))),
                mask=~store.columns["illegal"][slots] if self.masked else None,
                columns={key.removeprefix(USER_COLUMN): x for key, x in own.items()},
                **{name: getattr(store, name)[slots[:-1]] for name in STEP_FIELDS},
            )
