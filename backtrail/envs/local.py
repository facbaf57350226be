"""Gymnasium environments stepped one after another, in this process or each in its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from ale_py.env import AtariEnv
from gymnasium import spaces

from backtrail.base.actions import NESTS
from backtrail.base.errors import UsageError
from backtrail.base.spaces import rows_of
from backtrail.compat.minigrid import is_minigrid
from backtrail.compat.old_gym import CurrentApi, layers_of
from backtrail.envs.base import Envs, Info, Seeds, Step
from backtrail.envs.infos import batched, objects
from backtrail.envs.worker import Worker

T = TypeVar("T")


def make_all(make: Callable[[], Any], count: int, subprocess: bool, seed: int) -> list[Any]:
    envs: list[Any] = []
    with _closed_on_error(envs):
        for index in range(count):
            try:
                envs.append(Worker(make, index, seed) if subprocess else make())
            except Exception as error:
                if not envs:
                    raise
                raise UsageError(
                    f"Copy {index + 1} of the environment could not be made ({type(error).__name__}: {error}). "
                    f"If no more can be open at once, pass n_envs=1 and share_env=True"
                    f"{'' if subprocess else ', or subprocess=True'}."
                ) from error
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
            raise UsageError("The function returned the same environment twice. Make a new one at each call.")
    return envs


@contextlib.contextmanager
def _closed_on_error(envs: list[Any]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _close_all(envs)
        raise


def _close_all(envs: list[Any]) -> None:
    """Even if one of them fails to close."""
    with contextlib.ExitStack() as stack:
        for env in reversed(envs):
            stack.callback(env.close)


def plays_atari(env: object) -> bool:
    return any(isinstance(layer, AtariEnv) for layer in layers_of(env))


class GymEnvs(Envs):
    def __init__(self, envs: list[Any], seed: int | None) -> None:
        self._envs, self._subprocess = envs, isinstance(envs[0], Worker)
        self.envs = [env.env if isinstance(env, CurrentApi) else env for env in envs]  # as a hook expects them
        with _closed_on_error(envs):
            super().__init__(len(envs), *self._spaces(), seed)
            self.is_atari, self.is_minigrid = self.apply(0, plays_atari), self.apply(0, is_minigrid)
        self._obs: list[Any] = [None] * len(envs)
        self._infos: list[Info] = [{}] * len(envs)

    def apply(self, lane: int, function: Callable[[Any], T]) -> T:
        """Call a function on one environment, wherever that is. In a subprocess, the function must be picklable."""
        return self._envs[lane].apply(function) if self._subprocess else function(self._envs[lane])

    def _spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self._envs[0].observation_space, self._envs[0].action_space

    def _split(self, actions: Any) -> Any:
        if isinstance(self.single_action_space, NESTS) and not isinstance(actions, list):
            return rows_of(actions, self.num_envs)
        return actions.tolist() if isinstance(self.single_action_space, spaces.Discrete) else actions

    def _join(self, rows: list[Any]) -> Any:
        return stack(self.single_observation_space, rows)

    def _reset(self, mask: np.ndarray, seeds: Seeds, partial: bool) -> tuple[Any, Info]:
        for lane in np.flatnonzero(mask):
            self._obs[lane], self._infos[lane] = self._envs[lane].reset(seed=seeds[lane])
        return self._batch()

    def _send(self, actions: Any) -> None:
        self._actions = self._split(actions)
        if self._subprocess:
            for worker, action, rests in zip(self._envs, self._actions, self._resting.tolist()):
                if not rests:
                    worker.send("step", action)

    def _recv(self) -> Step:
        results = []
        for lane, (env, action, rests) in enumerate(zip(self._envs, self._actions, self._resting.tolist())):
            if rests:
                no_reward = [0.0] * len(self.agent_names) if self.agent_names else 0.0
                results.append((self._obs[lane], no_reward, False, False, self._infos[lane]))
            else:
                results.append(env.recv() if self._subprocess else env.step(action))
        obs, reward, terminated, truncated, infos = zip(*results)
        self._obs, self._infos = list(obs), list(infos)
        batch, info = self._batch()
        rewards = np.array(reward, np.float64).reshape((self.num_envs, -1) if self.agent_names else self.num_envs)
        return batch, rewards, np.array(terminated, bool), np.array(truncated, bool), info

    def _batch(self) -> tuple[Any, Info]:
        return self._join(self._obs), batched(self._infos) if any(self._infos) else {}

    def close_extras(self, **kwargs: object) -> None:
        _close_all(self._envs)


def stack(space: spaces.Space, rows: Sequence[Any]) -> Any:
    """A copy of the rows in Gymnasium's batched form."""
    if isinstance(space, spaces.Dict):
        missing = next((key for row in rows for key in space.spaces if key not in row), None)
        if missing is not None:
            raise UsageError(f"An observation has no key {missing!r}, which its space {space} promises.")
        return {key: stack(part, [row[key] for row in rows]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(part, [row[i] for row in rows]) for i, part in enumerate(space.spaces))
    if space.shape is None or space.dtype is None or space.dtype.kind in "OU":  # text, graphs and the like
        return objects(rows, range(len(rows)), len(rows))
    try:
        batch = np.array(rows)
        if batch.shape[1:] == space.shape:
            return batch
    except ValueError:
        pass  # rows of different shapes
    lane = next(i for i, row in enumerate(rows) if np.shape(row) != space.shape)
    raise UsageError(
        f"Environment {lane} gave an observation of shape {np.shape(rows[lane])}, but its observation space says "
        f"{space.shape}. Correct one or the other."
    )
