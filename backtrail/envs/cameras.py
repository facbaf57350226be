"""One environment, with a way to see it in colour."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv

from backtrail.base.errors import UsageError
from backtrail.envs.atari import AtariEnvs
from backtrail.envs.make import is_instance, maker_of, open_envs, resolve
from backtrail.settings.run import EnvSettings


class Camera:
    """Shows what the environment renders or, if it renders nothing, its observation."""

    def __init__(self, envs: Any) -> None:
        self.envs, space = envs, envs.single_action_space
        self.action_names = [str(space.start + index) for index in range(getattr(space, "n", 0))]

    def reset(self, seed: int) -> None:
        """Follow the environment, for a camera that has a copy of its own."""

    def step(self, action: Any) -> None:
        """Likewise."""

    def screen(self, obs: Any) -> np.ndarray:
        env = getattr(self.envs, "envs", None)
        env = getattr(env[0], "unwrapped", env[0]) if isinstance(env, list) else None
        try:
            picture = np.asarray(env.render() if env and getattr(env, "render_mode", None) == "rgb_array" else obs[0])
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f'{error} The video extra has it: pip install ".[video]".') from error
        except KeyError:
            picture = np.zeros(0)
        if picture.ndim == 3 and picture.shape[2] != 3:  # a stack of frames, or layers
            picture = picture[-1] if picture.shape[0] < picture.shape[2] else picture.max(2)
        if picture.ndim not in (2, 3):
            raise UsageError('This environment draws no picture. Make it with render_mode="rgb_array".')
        return picture if picture.dtype == np.uint8 else (255 * picture / max(picture.max(), 1)).astype(np.uint8)


class AtariCamera(Camera):
    """The vector emulator cannot render. A colour twin that gets the same seed and actions stays in step with it."""

    def __init__(self, envs: AtariEnvs) -> None:
        super().__init__(envs)
        rom, sticky = envs.game
        colour = dict(grayscale=False, img_height=210, img_width=160, stack_num=1)
        self._twin = AtariVectorEnv(rom, 1, num_threads=1, repeat_action_probability=sticky, **colour)  # type: ignore[arg-type]
        console = ale_py.ALEInterface()
        console.loadROM(str(roms.get_rom_path(rom)))
        self.action_names = [action.name.lower() for action in console.getMinimalActionSet()]

    def reset(self, seed: int) -> None:
        self._screen = self._twin.reset(seed=np.array([seed]))[0]

    def step(self, action: Any) -> None:
        self._screen = self._twin.step(action)[0]

    def screen(self, obs: Any) -> np.ndarray:
        return self._screen[0, 0]


@contextlib.contextmanager
def filmed(env: Any, options: EnvSettings) -> Iterator[Camera]:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # so that pygame looks for no display
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    env = resolve(env)
    if maker := maker_of(env):
        env = functools.partial(maker, render_mode="rgb_array")
    envs = open_envs(env, 1, 0, options, 1)
    try:
        yield AtariCamera(envs) if isinstance(envs, AtariEnvs) else Camera(envs)
    finally:
        if not is_instance(env):
            envs.close()
