"""A Q-agent's replay: the store, its windows and its sampler, with what acting and learning note in them."""

import numpy as np
import torch

from backtrail.base.observations import ObservationLayout
from backtrail.base.state import Stateful
from backtrail.learners.q import Lesson, targets_of
from backtrail.ops.priorities import importance_weights, mixed_priority
from backtrail.ops.td import rescale
from backtrail.planning.memory import Keys, Memory
from backtrail.replay.samplers import PrioritizedSampler, UniformSampler
from backtrail.replay.store import Spec, Store
from backtrail.replay.windows import Windows
from backtrail.settings.q import QSettings


class QReplay(Stateful):
    state_fields = ("store", "windows", "sampler", "masked")

    def __init__(
        self,
        settings: QSettings,
        layout: ObservationLayout,
        lanes: int,
        n_actions: int,
        state_size: int,
        keys: Keys | None,
        rng: np.random.Generator,
        device: torch.device,
    ) -> None:
        self.settings, priorities = settings, settings.priorities
        self.notes_values = settings.prioritized and priorities.source == "td" and priorities.initial == "acting"
        columns: dict[str, Spec] = {"illegal": ((n_actions,), bool), **(keys.columns() if keys else {})}
        if self.notes_values:
            columns |= {"q_taken": ((), np.float32), "q_best": ((), np.float32)}
        self.store = Store(
            settings.replay_capacity,
            lanes,
            [(leaf.shape, leaf.dtype) for leaf in layout.leaves],
            columns,
            frame_stack=settings.frame_stack,
            device=device if settings.replay_on_device else None,
        )
        shape = (settings.sequence_length, settings.period, settings.burn_in, state_size) if state_size else ()
        self.windows = Windows(self.store, settings.n_step, *shape)
        self.windows.require_room(settings.replay_capacity)
        self.memory = Memory(self.store, keys) if keys else None
        self.masked = False  # whether any action mask has been seen
        self.sampler = UniformSampler(self.windows, rng)
        if settings.prioritized:
            first = self._acting_priority if self.notes_values else None
            first = self._reward_priority if priorities.source == "absolute_reward" else first
            self.sampler = PrioritizedSampler(self.windows, rng, priorities.alpha, priorities.epsilon, first)

    def note_mask(self, mask: np.ndarray | None, lanes: np.ndarray | slice = slice(None)) -> None:
        """Set the mask of the newest rows. None makes every action legal."""
        self.masked |= mask is not None
        if self.masked:
            self.store.columns["illegal"][self.store.newest_slots[lanes]] = False if mask is None else ~mask[lanes]

    def note_values(self, slots: np.ndarray, q: np.ndarray, action: np.ndarray | None = None) -> None:
        """Keep what input priorities need of the action values [B, A] that the actor saw at these rows."""
        if self.notes_values:
            columns = self.store.columns
            illegal = columns["illegal"][slots]
            columns["q_best"][slots] = np.where(illegal, q.min(1, keepdims=True), q).max(1)
            if action is not None:
                columns["q_taken"][slots] = q[np.arange(len(q)), action]

    def sample(self, minibatches: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The start ids of so many minibatches, and their importance weights."""
        starts, mass = self.sampler.sample(minibatches * self.settings.minibatch_size)
        priorities = self.settings.priorities
        return starts, None if mass is None else importance_weights(
            mass, priorities.beta, priorities.normalize == "mean"
        )

    def absorb(self, lesson: Lesson) -> None:
        """Renew the priorities and embeddings of the rows that an update has just computed them for."""
        starts, targets, priorities = lesson.batch.starts, lesson.batch.targets, self.settings.priorities
        if isinstance(self.sampler, PrioritizedSampler) and priorities.source == "td":
            self.sampler.update(starts, mixed_priority(lesson.error.result(), targets.valid, priorities.eta))
        if self.memory is not None and lesson.embedding is not None:
            held = targets.valid & (starts >= self.store.floor()[starts % self.store.lanes])
            self.memory.write(targets.slots[: len(held)][held], lesson.embedding.result()[held])

    def _reward_priority(self, starts: np.ndarray) -> np.ndarray:
        targets = targets_of(self.windows, starts, self.settings.gamma, absolute=True)
        return mixed_priority(targets.returns, targets.valid, self.settings.priorities.eta)

    def _acting_priority(self, starts: np.ndarray) -> np.ndarray:
        targets, columns = targets_of(self.windows, starts, self.settings.gamma), self.store.columns
        target = targets.returns + targets.discount * columns["q_best"][targets.landing_slots]
        both = np.stack([target, columns["q_taken"][targets.slots[: len(target)]]])
        if self.settings.value_rescaling:
            both = rescale(torch.from_numpy(both)).numpy()
        return mixed_priority(both[0] - both[1], targets.valid, self.settings.priorities.eta)
