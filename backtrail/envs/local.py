"""Gymnasium environments stepped one after another, in this process or each in its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.base.errors import UsageError
from backtrail.envs.base import Envs, Info, Seeds, Step
from backtrail.envs.worker import Worker


def make_all(make: Callable[[], Any], count: int, subprocess: bool) -> list[Any]:
    envs: list[Any] = []
    with _closed_on_error(envs):
        for index in range(count):
            envs.append(Worker(make, index) if subprocess else make())
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
            raise UsageError("The function returned the same environment twice. Make a new one at each call.")
    return envs


@contextlib.contextmanager
def _closed_on_error(envs: list[Any]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for env in envs:
            env.close()
        raise


class GymEnvs(Envs):
    def __init__(self, envs: list[Any], seed: int | None) -> None:
        self.envs, self._subprocess = envs, isinstance(envs[0], Worker)
        with _closed_on_error(envs):
            super().__init__(len(envs), *self._spaces(), seed)
        self._obs: list[Any] = [None] * len(envs)
        self._infos: list[Info] = [{}] * len(envs)

    def _spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self.envs[0].observation_space, self.envs[0].action_space

    def _split(self, actions: Any) -> Any:
        return actions.tolist() if isinstance(self.single_action_space, spaces.Discrete) else actions

    def _join(self, rows: list[Any]) -> Any:
        return stack(self.single_observation_space, rows)

    def _reset(self, mask: np.ndarray, seeds: Seeds, partial: bool) -> tuple[Any, Info]:
        for lane in np.flatnonzero(mask):
            self._obs[lane], self._infos[lane] = self.envs[lane].reset(seed=seeds[lane])
        return self._batch()

    def _send(self, actions: Any) -> None:
        self._actions = self._split(actions)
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
        rewards = np.array(reward, np.float64).reshape((self.num_envs, -1) if self.agent_names else self.num_envs)
        return batch, rewards, np.array(terminated, bool), np.array(truncated, bool), info

    def _batch(self) -> tuple[Any, Info]:
        info: Info = {}
        for lane, one in enumerate(self._infos):
            if one:
                info = self._add_info(info, one, lane)
        return self._join(self._obs), info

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
