"""EVA (Hansen et al. 2018): plan backwards along remembered trajectories."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backtrail.base.actions import DiscreteActions
from backtrail.base.checks import require_fit
from backtrail.base.errors import UsageError
from backtrail.base.state import Stateful
from backtrail.learners.part import Context
from backtrail.learners.results import UpdateResult
from backtrail.learners.unroll import outputs_along
from backtrail.nn.device import to_host, upload
from backtrail.nn.network import AnyArray
from backtrail.ops.planning import trajectory_backup
from backtrail.planning.memory import Keys, Memory
from backtrail.planning.planner import Planner, Situation, Trajectory, ValuedRows, of_this_planner
from backtrail.planning.value_buffer import ValueBuffer
from backtrail.replay.replay import Replay
from backtrail.replay.store import Steps

FRESH_AT_ONCE = 16  # trajectories whose frames are encoded in one pass


class Plans(Stateful):
    """What one actor has planned."""

    state_fields = ("buffer", "wait", "plans")

    def __init__(self, buffer: ValueBuffer) -> None:
        self.buffer = buffer
        self.wait = 0  # steps until the next plan
        self.plans = 0
        self.keys = torch.zeros(0)  # of the last step


@dataclasses.dataclass(eq=False)
class TrajectoryPlanner(Planner):
    """EVA's as published: plans along the remembered trajectories with the nearest embeddings, as `planning` says."""

    def setup(self, context: Context) -> None:
        settings, network = context.settings, context.network
        if network.readout is None:
            raise UsageError(
                "EVA needs the action values to follow from one last layer, and your model's do not. "
                "Pass its body as model=bt.nn.Torso(module), or give it a `head`."
            )
        self.settings, self.gamma, self.clock = settings.planning, settings.gamma, context.clock
        self.network, self.valuation, self.device = network, context.valuation, context.device
        self.n_actions = DiscreteActions(context.action_space).n
        self.keys = Keys(network.embedding_size, self.settings.key_size)
        self._replay: Replay | None = None
        self._own: Memory | None = None  # over replay's store
        self._loaded: Memory | None = None  # planned on from loading until training has steps of its own

    @property
    def embeddings(self) -> Memory | None:
        return self._loaded or self._own

    def attach(self, replay: Replay) -> None:
        for name, spec in self.keys.columns().items():
            replay.store.add_column(name, spec)
        self._replay, self._own, self._loaded = replay, Memory(replay.store, self.keys), None

    def on_rows(self, rows: ValuedRows) -> None:
        self._write(rows.slots, rows.embedding)

    def on_update(self, result: UpdateResult) -> None:
        batch = result.batch  # its embeddings were computed anyway, and replace the stored ones
        store, starts = batch.store, batch.starts
        held = batch.steps.valid[: batch.length] & (starts >= store.oldest_id()[starts % store.lanes]).all()
        self._write(batch.steps.slots[: batch.length][held], result.embedding[held])

    def new_plans(self, lanes: int) -> Plans:
        settings, width = self.settings, self.keys.size + self.n_actions + 1
        rows = settings.buffer_size + 4 * settings.trajectories * settings.length
        fix = "Lower planning.buffer_size, planning.trajectories or planning.length."
        require_fit(4 * lanes * rows * width, f"Planning for {lanes} environments", fix)
        return Plans(ValueBuffer(lanes, settings.buffer_size, self.keys.size, self.n_actions))

    def values(self, situation: Situation) -> np.ndarray | None:
        plans = situation.plans
        if situation.training and self._replay is not None:
            self._loaded, keys = None, self._write(self._replay.store.newest_slots, situation.embedding)
        else:
            keys = self.keys(situation.embedding)
        plans.keys = keys
        if self.embeddings is None or self.embeddings.store.steps == 0:
            return None
        if plans.wait == 0:
            self._plan(plans, keys, self.embeddings)
            plans.wait = self.settings.interval
        plans.wait -= 1
        return plans.buffer.mean_of_nearest(keys, self.settings.neighbours) if plans.buffer.written.all() else None

    def trajectories(self, plans: Plans, lane: int) -> list[Trajectory]:
        # One from each of the value buffer's rows that were averaged, as far as its plan followed it.
        buffer, memory = plans.buffer, self.embeddings
        if memory is None or not buffer.written.all():
            return []
        store, found = memory.store, []
        lanes, nearest = buffer.nearest(plans.keys, self.settings.neighbours)
        for first in nearest[lanes == lane]:
            rows = (first + np.arange(min(self.settings.length, buffer.rows))) % buffer.rows
            ids = buffer.ids[lane, rows]
            held = (ids == ids[0] + store.lanes * np.arange(len(ids))) & (ids >= store.oldest_id()[ids % store.lanes])
            if count := int(np.logical_and.accumulate(held).sum()):
                rows, slots = rows[:count], ids[:count] % store.size
                actions = store.action[slots]
                values = buffer.values[lane, rows, actions]
                ids = ids[:count] if memory is self._own or self._own is None else np.full(count, -1)
                found.append(Trajectory(ids, actions, store.reward[slots], values, np.ones(count, int)))
        return found

    def statistics(self, plans: Plans | None) -> list[tuple[str, float]]:
        return [("n_plans", plans.plans if plans else 0)]

    @property
    def memory(self) -> dict[str, Any] | None:
        memory = self.embeddings
        return memory.to_saved(self.settings.saved_rows) if memory and memory.store.steps else None

    @memory.setter
    def memory(self, saved: dict[str, Any] | None) -> None:
        saved = of_this_planner(saved, "embedding" in (saved or ()))
        self._loaded = Memory.from_saved(saved, self.keys) if saved else None

    def _write(self, slots: np.ndarray, embedding: AnyArray) -> Tensor:
        assert self._own is not None
        return self._own.write(slots, embedding)

    def _plan(self, plans: Plans, keys: Tensor, memory: Memory) -> None:
        starts, found = memory.nearest(keys, self.settings.trajectories)
        starts, found = starts[:, ::-1].ravel(), found[:, ::-1].ravel()  # nearest last, so a small buffer keeps it
        steps = memory.store.read_trajectory(starts, self.settings.length).trimmed()
        illegal: np.ndarray = memory.store.columns["illegal"].take(steps.slots, 0)
        planned = trajectory_backup(
            to_host(self.valuation.q(self._output_along(memory, starts, steps), ~illegal if illegal.any() else None)),
            *(steps.action, steps.reward, steps.terminal, steps.valid, self.clock.value(self.gamma)),
            legal=~illegal if illegal.any() else None,
        )

        def by_lane(array: np.ndarray) -> np.ndarray:  # [T, lanes × M, ...] to [lanes, M × T, ...]
            return array.swapaxes(0, 1).reshape(len(keys), -1, *array.shape[2:])

        slots = by_lane(steps.slots[:-1])
        plans.buffer.add(
            memory.keys_at(slots), by_lane(planned), by_lane(steps.valid & found), memory.store.ids_of(slots)
        )
        plans.plans += len(keys)

    @torch.no_grad()
    def _output_along(self, memory: Memory, starts: np.ndarray, steps: Steps) -> Tensor:
        """The network's, [T + 1, B, ...]."""
        readout, replay = self.network.readout, self._replay
        assert readout is not None
        output = readout(upload(memory.embeddings(steps.slots), self.device))
        if self.settings.values == "fresh" and replay is not None and memory is self._own:
            windows, lanes = replay.windows, replay.lanes
            # The oldest rows have lost the frames or the stored state that would be needed.
            oldest = windows.floor()[starts % lanes] + (windows.period - 1) * lanes * replay.store.wrapped
            whole = np.flatnonzero(starts >= oldest)
            for part in np.array_split(whole, math.ceil(len(whole) / FRESH_AT_ONCE)) if len(whole) else ():
                along = outputs_along(windows, starts[part], len(steps.valid), self.network, self.device)
                output[:, upload(part, self.device)] = along
        return output
