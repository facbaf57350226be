"""Gymnasium environments stepped one after another, in this process or each in its own."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from backtrail.base.errors import UsageError
from backtrail.envs.base import Envs, Info, Seeds, Step
from backtrail.envs.worker import Worker


class GymEnvs(Envs):
    def __init__(self, make: Callable[[], gymnasium.Env], n_envs: int, seed: int | None, subprocess: bool) -> None:
        self.envs: list[Any] = []
        self._subprocess = subprocess
        try:
            for index in range(n_envs):
                self.envs.append(Worker(make, index) if subprocess else make())
            if len({id(getattr(env, "unwrapped", env)) for env in self.envs}) < n_envs:
                raise UsageError("The function returned the same environment twice. Make a new one at each call.")
            super().__init__(n_envs, self.envs[0].observation_space, self.envs[0].action_space, seed)
        except BaseException:
            self.close_extras()
            raise
        self._obs: list[Any] = [None] * n_envs
        self._infos: list[Info] = [{}] * n_envs

    def _reset(self, mask: np.ndarray, seeds: Seeds, partial: bool) -> tuple[Any, Info]:
        for lane in np.flatnonzero(mask):
            self._obs[lane], self._infos[lane] = self.envs[lane].reset(seed=seeds[lane])
        return self._batch()

    def _send(self, actions: Any) -> None:
        self._actions = actions.tolist() if isinstance(self.single_action_space, spaces.Discrete) else actions
        if self._subprocess:
            for worker, action in zip(self.envs, self._actions):
                worker.send("step", action)

    def _recv(self) -> Step:
        if self._subprocess:
            results = [worker.recv() for worker in self.envs]
        else:
            results = [env.step(action) for env, action in zip(self.envs, self._actions)]
        obs, reward, terminated, truncated, infos = zip(*results)
        self._obs, self._infos = list(obs), list(infos)
        batch, info = self._batch()
        rewards = np.array(reward, np.float64).reshape(self.num_envs)
        return batch, rewards, np.array(terminated, bool), np.array(truncated, bool), info

    def _batch(self) -> tuple[Any, Info]:
        info: Info = {}
        for lane, one in enumerate(self._infos):
            if one:
                info = self._add_info(info, one, lane)
        return stack(self.single_observation_space, self._obs), info

    def close_extras(self, **kwargs: object) -> None:
        for env in self.envs:
            env.close()


def stack(space: spaces.Space, rows: Sequence[Any]) -> Any:
    """A copy of the rows in Gymnasium's batched form."""
    if isinstance(space, spaces.Dict):
        missing = next((key for row in rows for key in space.spaces if key not in row), None)
        if missing is not None:
            raise UsageError(f"An observation has no key {missing!r}, which its space {space} promises.")
        return {key: stack(part, [row[key] for row in rows]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(part, [row[i] for row in rows]) for i, part in enumerate(space.spaces))
    try:
        batch = np.array(rows)
        if space.shape is None or batch.shape[1:] == space.shape:
            return batch
    except ValueError:
        pass  # rows of different shapes
    lane = next(i for i, row in enumerate(rows) if np.shape(row) != space.shape)
    raise UsageError(
        f"Environment {lane} gave an observation of shape {np.shape(rows[lane])}, but its observation space says "
        f"{space.shape}. Correct one or the other."
    )
