"""A team's observations and actions as padded arrays, with an axis for the agents."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from backtrail.base.errors import UsageError
from backtrail.base.observations import Leaf, ObservationLayout
from backtrail.base.spaces import TeamSpaces, rows_of
from backtrail.compat.pettingzoo import ACTING, GONE, TeamStep
from backtrail.envs.teams import TeamBatcher, TeamObservation
from backtrail.explorers.base import Decision
from backtrail.replay.replay import Seen


class TeamLayout:
    def __init__(self, observation_spaces: TeamSpaces, action_spaces: TeamSpaces, use_state: bool, wide: bool) -> None:
        self.names, self.batcher = list(observation_spaces), TeamBatcher(observation_spaces, action_spaces)
        self.actions = list(self.batcher.actions.values())
        layout_of = functools.partial(ObservationLayout, for_builtin=False, wide=wide)
        self._layouts = [layout_of(space) for space in observation_spaces.values()]
        state = observation_spaces.state if use_state else None
        self._state_layout = None if state is None else layout_of(state)
        leaves = [leaf for layout in (*self._layouts, self._state_layout) if layout for leaf in layout.leaves]
        self.dtype = np.float64 if any(leaf.dtype == np.float64 for leaf in leaves) else np.float32
        self.n_features, self.n_actions = max(map(_width, self._layouts)), max(layout.size for layout in self.actions)
        self.n_state = _width(self._state_layout) if self._state_layout else 0
        shape = len(self.names), self.n_actions
        self.exists = np.arange(self.n_actions) < np.array([layout.size for layout in self.actions])[:, None]
        self.choices = np.zeros((max(len(layout.choices) for layout in self.actions), *shape), bool)
        for agent, layout in enumerate(self.actions):
            for index, choice in enumerate(layout.choices):
                self.choices[index, agent, choice] = True
        self.box = self.exists & ~self.choices.any(0)
        self.continuous = None if self.box.any() and len(self.choices) else bool(self.box.any())  # None: both kinds

    def batched(self, batch: Any, status: np.ndarray | None, masks: Any, states: Any) -> TeamObservation:
        """A user's own observations as our environments give theirs. `status` says who is expected, if not all."""
        if isinstance(batch, TeamObservation):
            return batch
        rows = self.rows(batch)
        for lane, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UsageError(
                    f"A team's observation is a dict by agent name ({self.names}), but environment {lane} gave "
                    f"{type(row).__name__}. For a single agent, use DQN or REINFORCE."
                )
        if status is None or len(status) != len(rows):
            status = np.full((len(rows), len(self.names)), ACTING)
        masks, states = (
            [{}] * len(rows) if masks is None else self.rows(masks),
            [None] * len(rows) if states is None else states,
        )
        return self.batcher.join([TeamStep(*parts) for parts in zip(rows, status.tolist(), masks, states, strict=True)])

    def rows(self, batch: Any) -> list[Any]:
        """A dict of batches as a list of dicts. A list stays as it is."""
        first = batch
        while isinstance(batch, Mapping) and isinstance(first, Mapping | tuple):
            first = next(iter(first.values() if isinstance(first, Mapping) else first), [])
        return rows_of(batch, len(first)) if isinstance(batch, Mapping) else list(batch)

    def encode(self, batch: TeamObservation, t: int) -> Seen:
        """Features [B, N, D], zero for an agent that is gone, and status [B, N]; masks [B, N, K]; states [B, S]."""
        lanes = len(batch.status)
        features = np.zeros((lanes, len(self.names), self.n_features), self.dtype)
        legal = np.repeat(self.exists[None], lanes, 0)
        for agent, (name, layout) in enumerate(zip(self.names, self._layouts)):
            try:
                values = self._features(layout, batch[name], t)
            except UsageError as error:
                raise type(error)(f"Agent {name!r}: {error}") from None
            features[:, agent, : values.shape[1]] = values
            if name in batch.legal:
                legal[:, agent, : self.actions[agent].size] = batch.legal[name]
        features[batch.status == GONE] = 0
        state: np.ndarray | None = np.zeros((lanes, 0), np.float32)
        if (of_state := self._state_layout) is not None:
            state = None if batch.state is None else self._features(of_state, batch.state, t)
        return Seen((features, batch.status), legal, state)

    def _features(self, layout: ObservationLayout, batch: Any, t: int) -> np.ndarray:
        return np.hstack([_features(*pair, self.dtype) for pair in zip(layout.leaves, layout.encode(batch, t))])

    def nested(self, obs: tuple[Any, ...]) -> Any:
        """Stored observations as the user's parts get them: the features."""
        return obs[0]

    def shown(self, decision: Decision) -> Decision:
        return decision._replace(action=self.to_env(decision.action))

    def to_env(self, action: np.ndarray) -> dict[Any, Any]:
        return {name: layout.to_env(action[:, i]) for i, (name, layout) in enumerate(zip(self.names, self.actions))}

    def by_agent(self, name: str, values: Any, dtype: Any, lanes: int) -> np.ndarray:
        """[lanes, N] from dicts by agent name, or from an array. A flag for the whole team goes to every agent."""
        rows = values if isinstance(values, np.ndarray) else self.rows(values)
        if len(rows) and isinstance(rows[0], Mapping):
            rows = [[row.get(agent, 0) for agent in self.names] for row in rows]
        array, shape = np.asarray(rows, dtype), (lanes, len(self.names))
        if array.shape == shape[:1] and dtype is bool:
            return np.repeat(array[:, None], shape[1], 1)
        if array.shape != shape:
            raise UsageError(f"{name} has shape {array.shape}, but a team needs {shape}, or dicts by agent name.")
        return array


def _width(layout: ObservationLayout) -> int:
    return sum(leaf.width for leaf in layout.leaves)


def _features(leaf: Leaf, values: np.ndarray, dtype: type) -> np.ndarray:
    """[B, width]: numbers on their usual scale, or categories as one-hot vectors side by side."""
    x = values.reshape(len(values), -1)
    if leaf.kind != "category":
        return x.astype(dtype) / np.float32(leaf.scale)
    sizes = leaf.sizes.ravel()
    one_hot = np.zeros((len(x), sizes.sum()), np.float32)
    one_hot[np.arange(len(x))[:, None], x + (sizes.cumsum() - sizes)] = 1
    return one_hot
