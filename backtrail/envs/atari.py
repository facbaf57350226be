"""Atari games: on ale-py's C++ vector environment or, for what that cannot do, one emulator at a time."""

from typing import Any

import ale_py
import gymnasium
import numpy as np
from ale_py.env import AtariEnv
from ale_py.vector_env import AtariVectorEnv

from backtrail.base.errors import UsageError
from backtrail.base.images import resize
from backtrail.base.seeding import stream
from backtrail.base.spaces import ColourStack
from backtrail.envs.base import Envs, Info, Seeds, Step
from backtrail.envs.colour import luma_and_chroma
from backtrail.envs.emulators import SeparateEmulators, vector_emulator
from backtrail.envs.games import Rules
from backtrail.envs.games import find_game as find_game
from backtrail.envs.local import GymEnvs

SIDE = 84
RESEED_AFTER = 2000  # steps that resuming replays. Seeding reloads the ROM, which takes as long as some 200 steps.


class AtariEnvs(Envs):
    """Standard 84×84 frames. Rewards are unclipped, and an episode is a whole game unless the rules say not."""

    reseed_after = RESEED_AFTER
    truncation_is_a_cap = is_atari = True

    def __init__(
        self,
        rom: str,
        rules: Rules,
        n_envs: int,
        seed: int | None,
        flicker: float,
        frame_stack: int,
        threads: int,
        colour: bool = False,
        may_rest: bool = False,
    ) -> None:
        picture = dict(stack_num=1 if colour else frame_stack, grayscale=not colour)
        self._ale: AtariVectorEnv | SeparateEmulators = (
            SeparateEmulators([vector_emulator(rom, rules, 1, num_threads=1, **picture) for _ in range(n_envs)])
            if may_rest
            else vector_emulator(rom, rules, n_envs, num_threads=min(threads, n_envs), **picture)
        )
        space = ColourStack(frame_stack, SIDE, SIDE) if colour else self._ale.single_observation_space
        super().__init__(n_envs, space, self._ale.single_action_space, seed)
        self.rom, self.rules, self._flicker = rom, rules, flicker
        self._stacks = np.zeros((n_envs, *space.shape), np.uint8) if isinstance(space, ColourStack) else None
        self._blank = np.zeros((n_envs, frame_stack), bool)
        self._steps = np.zeros(n_envs, np.int64)  # in each game under way
        self._rngs = [np.random.default_rng() for _ in range(n_envs)]

    def _reset(self, mask: np.ndarray, seeds: Seeds, partial: bool) -> tuple[np.ndarray, Info]:
        lanes = np.flatnonzero(mask)
        self._steps[lanes] = 0
        for lane in lanes:
            if (seed := seeds[lane]) is not None:
                self._rngs[lane] = stream(seed, "flicker")
        if len(lanes):
            numbers = np.array([-1 if seeds[lane] is None else seeds[lane] for lane in lanes])
            obs, info = self._ale.reset(seed=numbers, options={"reset_mask": mask})
            self._latest = self._flickered(self._stacked(obs, lanes, begin=True), lanes), info
        return self._latest

    def _send(self, actions: np.ndarray) -> None:
        if isinstance(self._ale, SeparateEmulators):
            self._ale.send(actions, np.flatnonzero(~self._resting))
        else:
            self._ale.send(actions)

    def _recv(self) -> Step:
        obs, reward, terminated, _, info = self._ale.recv()
        self._steps += ~self._resting
        if self.rules.episodic_life:
            terminated = terminated | (info["lives"] < self._latest[1]["lives"])
        truncated = self.rules.is_capped(self._steps * self.rules.frameskip) & ~terminated
        lanes = np.arange(self.num_envs)
        self._latest = self._flickered(self._stacked(obs, lanes, begin=False), lanes), info
        return self._latest[0], reward, terminated, truncated, info

    def _stacked(self, obs: np.ndarray, advanced: np.ndarray, begin: bool) -> np.ndarray:
        """The emulator stacks grey frames itself, and pads a game's first stack with zeros as this does."""
        if self._stacks is None:
            return obs
        self._stacks[advanced, :-3] = 0 if begin else self._stacks[advanced, 1:-2]
        self._stacks[advanced, -3:] = luma_and_chroma(np.moveaxis(obs[advanced, 0], -1, 1))
        return self._stacks.copy()

    def _flickered(self, obs: np.ndarray, advanced: np.ndarray) -> np.ndarray:
        """A frame that was blank stays blank as it moves down the stack."""
        if self._flicker:
            self._blank[advanced, :-1] = self._blank[advanced, 1:]
            self._blank[advanced, -1] = [self._rngs[lane].random() < self._flicker for lane in advanced]
            frames = self._blank.shape[1]
            obs[:, :frames][self._blank] = obs[self._blank[:, -1], frames:] = 0
        return obs

    def close_extras(self, **kwargs: object) -> None:
        if self._sent:
            self.recv()
        del self._ale


class SingleAtariEnvs(GymEnvs):
    """Games that each have an emulator of their own."""

    reseed_after = RESEED_AFTER
    truncation_is_a_cap = True


class RawGame(AtariEnv):
    """ale-py's own environment, which says what it has where a mode or a difficulty is wrong."""

    def load_game(self) -> None:
        try:
            super().load_game()
        except RuntimeError as error:
            raise UsageError(
                f"This game has the modes {self.ale.getAvailableModes()} and the difficulties "
                f"{self.ale.getAvailableDifficulties()}. Choose from those."
            ) from error


class SingleGame(RawGame):
    """One 84×84 frame a step, made as the vector emulator makes it. In `colour` it is luma and chroma."""

    def __init__(self, rom: str, rules: Rules, colour: bool = False) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        super().__init__(
            rom,
            mode=rules.mode,
            difficulty=rules.difficulty,
            obs_type="grayscale",
            frameskip=1,
            repeat_action_probability=rules.repeat_action_probability,
            full_action_space=rules.full_action_space,
            render_mode="rgb_array",
        )
        gymnasium.utils.EzPickle.__init__(self, rom, rules, colour)
        self.rules, self.colour = rules, colour
        self.observation_space = gymnasium.spaces.Box(0, 255, (3,) * colour + (SIDE, SIDE), np.uint8)
        self._actions = [getattr(ale_py.Action, name) for name in self.get_action_meanings()]

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self._frames = 0
        fires = self.rules.use_fire_reset and ale_py.Action.FIRE in self._actions
        if fires:
            self.ale.act(ale_py.Action.FIRE)
        for _ in range(int(self.np_random.integers(max(self.rules.noop_max, 1))) - fires):
            self.ale.act(ale_py.Action.NOOP)
            if self.ale.game_over():
                self.ale.reset_game()
        return self._frame(self._screen()), self._info()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        skip, lives = self.rules.frameskip, self.ale.lives()
        frames = skip if isinstance(skip, int) else int(self.np_random.integers(*skip))
        reward, screens = 0.0, []
        for left in reversed(range(frames)):
            reward += self.ale.act(self._actions[action])
            if left < 2:  # some sprites are drawn on every other frame only
                screens.append(self._screen())
        terminated = self.ale.game_over(with_truncation=False) or (
            self.rules.episodic_life and self.ale.lives() < lives
        )
        self._frames += frames
        truncated = self.rules.is_capped(self._frames) and not terminated
        return self._frame(np.maximum(screens[0], screens[-1])), reward, terminated, truncated, self._info()

    def _screen(self) -> np.ndarray:
        return np.moveaxis(self.ale.getScreenRGB(), -1, 0) if self.colour else self.ale.getScreenGrayscale()

    def _frame(self, screen: np.ndarray) -> np.ndarray:
        return luma_and_chroma(resize(screen, SIDE)) if self.colour else resize(screen, SIDE)

    def _info(self) -> Info:
        frames = {"frame_number": self.ale.getFrameNumber(), "episode_frame_number": self.ale.getEpisodeFrameNumber()}
        return {"lives": self.ale.lives(), **frames}
