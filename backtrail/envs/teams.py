"""Many PettingZoo environments at once, behind the one vector interface."""

import copy
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.base.actions import ActionLayout
from backtrail.base.errors import UsageError
from backtrail.base.observations import MASK_KEY
from backtrail.base.spaces import TeamSpaces, rows_of
from backtrail.compat.pettingzoo import TeamStep
from backtrail.envs.local import GymEnvs, stack


class TeamObservation(dict):
    """A batch of observations by agent name. One that is gone has a placeholder."""

    status: np.ndarray  # [B, agents]: GONE, ACTING or TRUNCATED
    legal: dict[Any, np.ndarray]  # [B, flat actions], for the agents that have masks
    state: Any  # the batch of global states, or None


class TeamBatcher:
    """Turns what each environment shows into one `TeamObservation`, and a batch of actions into one for each."""

    def __init__(self, observation_spaces: TeamSpaces, action_spaces: TeamSpaces) -> None:
        self.spaces = observation_spaces
        self.actions = {name: ActionLayout(space) for name, space in action_spaces.items()}
        if unbounded := [layout.space for layout in self.actions.values() if not layout.bounded.all()]:
            raise UsageError(
                f"A team's Boxes of actions need finite bounds, and {unbounded[0]} lacks some. The largest number of a "
                "type counts as no bound. Give the true bounds, or wrap the environment."
            )
        self._blanks = {name: _blank(space) for name, space in observation_spaces.items()}
        self._blank_state = None if self.spaces.state is None else _blank(self.spaces.state)

    def join(self, steps: Sequence[TeamStep]) -> TeamObservation:
        batch = TeamObservation()
        batch.status, batch.legal, batch.state = np.array([step.status for step in steps], np.int8), {}, None
        for (name, space), there in zip(self.spaces.items(), batch.status.T.tolist()):
            rows: list[Any] = [step.obs.get(name) if flag else self._blanks[name] for step, flag in zip(steps, there)]
            if absent := [lane for lane, row in enumerate(rows) if row is None]:
                lane = absent[0]
                raise UsageError(
                    f"The observation of agent {name!r} is missing in environment {lane}, which gave those of "
                    f"{list(steps[lane].obs)}. Give one for each agent that has not been terminated or truncated."
                )
            batch[name] = stack(space, rows)
            if isinstance(space, spaces.Dict) and MASK_KEY in space.spaces:
                self._restrict(batch, name, [row[MASK_KEY] for row in rows], there)
            for source in zip_longest(*([step.masks, *step.more_masks] for step in steps), fillvalue={}):
                self._restrict(batch, name, [masks.get(name) for masks in source], there)
        states = [step.state if any(step.status) else self._blank_state for step in steps]
        if self.spaces.state is not None and not any(state is None for state in states):
            batch.state = stack(self.spaces.state, states)
        return batch

    def restricted(self, batch: TeamObservation, masks: Sequence[Mapping[Any, Any]]) -> TeamObservation:
        """A copy that allows only what each environment's `masks`, by agent, do too."""
        batch = copy.copy(batch)
        batch.legal = dict(batch.legal)
        for name, there in zip(self.spaces, batch.status.T.tolist()):
            self._restrict(batch, name, [row.get(name) for row in masks], there)
        return batch

    def _restrict(self, batch: TeamObservation, name: Any, masks: list[Any], there: list[int]) -> None:
        if any(mask is not None for mask in masks):
            layout = self.actions[name]
            free = np.ones(layout.size, bool)
            flat = [
                layout.mask([mask], 1)[0] if flag and mask is not None else free for mask, flag in zip(masks, there)
            ]
            batch.legal[name] = np.array(flat) & batch.legal.get(name, True)

    def split(self, actions: Mapping[Any, Any], count: int) -> list[dict[Any, Any]]:
        if absent := [name for name in self.actions if name not in actions]:
            raise UsageError(f"There are no actions for agent {absent[0]!r}. Give a dict with a batch for each agent.")
        columns = [rows_of(actions[name], count) for name in self.actions]
        return [dict(zip(self.actions, row)) for row in zip(*columns)]


class TeamEnvs(GymEnvs):
    """Observations and actions are dicts by agent name, and rewards are [environments, agents].

    `terminated` and `truncated` are the whole team's. The actions of agents that have left are ignored.
    """

    def _spaces(self) -> tuple[spaces.Space, spaces.Space]:
        self.team_spaces = self.envs[0].observation_space, self.envs[0].action_space
        self.agent_names = tuple(self.team_spaces[0])
        self._batcher = TeamBatcher(*self.team_spaces)
        return spaces.Dict(list(self.team_spaces[0].items())), spaces.Dict(list(self.team_spaces[1].items()))

    def _split(self, actions: Any) -> Any:
        if isinstance(actions, Mapping):
            return self._batcher.split(actions, self.num_envs)
        if not all(isinstance(row, Mapping) for row in actions):
            raise UsageError(f"A team's actions are a dict with a batch for each of {list(self.agent_names)}.")
        return actions

    def _join(self, rows: list[Any]) -> Any:
        return self._batcher.join(rows)

    def record_spec(self) -> tuple[tuple[int, ...], Any]:
        return (sum(len(layout.low) for layout in self._batcher.actions.values()),), np.float64

    def to_record(self, actions: Any) -> np.ndarray:
        return np.hstack([layout.to_rows(actions[name]) for name, layout in self._batcher.actions.items()])

    def from_record(self, record: np.ndarray, obs: Any, mask: np.ndarray | None) -> Any:
        actions = {}
        for name, layout in self._batcher.actions.items():
            rows, record = np.hsplit(record, [len(layout.low)])
            actions[name] = layout.from_rows(layout.made_legal(rows, obs.legal[name]) if name in obs.legal else rows)
        return actions


def _blank(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_blank, space.spaces))
    return np.zeros(space.shape or (), space.dtype) + getattr(space, "start", False)
