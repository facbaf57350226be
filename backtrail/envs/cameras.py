"""One environment, with a way to see it in colour."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from backtrail.base.errors import UsageError
from backtrail.envs.atari import AtariEnvs, SingleGame
from backtrail.envs.emulators import vector_emulator
from backtrail.envs.make import is_instance, open_envs
from backtrail.envs.names import is_atari, resolve
from backtrail.settings.env import EnvSettings


class Camera:
    """Shows what the environment renders or, if it renders nothing, its observation."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        inner = getattr(envs, "envs", None)
        self._env: Any = getattr(inner[0], "unwrapped", inner[0]) if isinstance(inner, list) else None
        meanings = self._env.get_action_meanings() if envs.is_atari and self._env is not None else []
        self.action_names = [name.lower() for name in meanings]  # if the environment has names for them

    def reset(self, seed: int) -> None:
        """Follow the environment, for a camera that has a copy of its own."""

    def step(self, action: Any) -> None:
        """Likewise."""

    def screen(self, obs: Any) -> np.ndarray:
        env = self._env
        try:
            picture = np.asarray(env.render() if getattr(env, "render_mode", None) == "rgb_array" else obs[0])
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f'{error} The video extra has it: pip install ".[video]".') from error
        except KeyError:
            picture = np.zeros(0)
        except Exception as error:
            if type(error).__module__ != "mujoco":
                raise
            raise UsageError(
                "MuJoCo found no OpenGL to draw with. Without a display, install OSMesa (Debian's libosmesa6) and "
                "set the environment variable MUJOCO_GL=osmesa, or set MUJOCO_GL=egl on a GPU."
            ) from error
        if picture.ndim == 4:  # a stack of colour frames
            picture = picture[-1]
        if picture.ndim == 3 and picture.shape[2] != 3:  # a stack of frames, or layers
            picture = picture[-1] if picture.shape[0] < picture.shape[2] else picture.max(2)
        if picture.ndim not in (2, 3):
            raise UsageError('This environment draws no picture. Make it with render_mode="rgb_array".')
        return picture if picture.dtype == np.uint8 else (255 * picture / max(picture.max(), 1)).astype(np.uint8)


class AtariCamera(Camera):
    """The vector emulator cannot render. A colour twin that gets the same seed and actions stays in step with it."""

    def __init__(self, envs: AtariEnvs) -> None:
        super().__init__(envs)
        colour = dict(grayscale=False, img_height=210, img_width=160, stack_num=1)
        self._twin = vector_emulator(envs.rom, envs.rules, 1, num_threads=1, **colour)
        self.action_names = [name.lower() for name in SingleGame(envs.rom, envs.rules).get_action_meanings()]

    def reset(self, seed: int) -> None:
        self._screen = self._twin.reset(seed=np.array([seed]))[0]

    def step(self, action: Any) -> None:
        self._screen = self._twin.step(action)[0]

    def screen(self, obs: Any) -> np.ndarray:
        return self._screen[0, 0]


def _takes_render_mode(env: object) -> bool:
    if isinstance(env, str):
        return not is_atari(env)
    return callable(env) and not is_instance(env) and "render_mode" in inspect.signature(env).parameters


@contextlib.contextmanager
def filmed(env: Any, options: EnvSettings) -> Iterator[Camera]:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # so that pygame looks for no display
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    env = resolve(env)
    if _takes_render_mode(env):
        options = options.updated({"env_kwargs": {**(options.env_kwargs or {}), "render_mode": "rgb_array"}})
    envs = open_envs(env, 1, 0, options, 1)
    try:
        yield AtariCamera(envs) if isinstance(envs, AtariEnvs) else Camera(envs)
    finally:
        if not is_instance(env):
            envs.close()
