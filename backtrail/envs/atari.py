"""Atari games on ale-py's C++ vector environment."""

import functools
import re
from typing import NamedTuple

import ale_py
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv

from backtrail.base.seeding import stream
from backtrail.envs.base import Envs, Info, Seeds, Step

_MULTIPLAYER_ONLY = {"combat", "joust", "maze_craze", "warlords"}  # the emulator aborts on these


class Game(NamedTuple):
    rom: str
    sticky: float


@functools.cache
def _roms() -> dict[str, str]:
    return {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids() if rom not in _MULTIPLAYER_ONLY}


def find_game(name: str) -> Game | None:
    """The game that `ALE/Pong-v5`, `PongNoFrameskip-v4` or `pong` names. Only v4 has no sticky actions."""
    match = re.fullmatch(r"(?:ale/)?(\w+?)(?:noframeskip|deterministic)?(?:-v([045]))?", name.lower())
    rom = _roms().get(match[1].replace("_", "")) if match else None
    # Gymnasium's own Blackjack-v1 has a version that no Atari id has.
    return Game(rom, 0.0 if match[2] == "4" else 0.25) if match and rom else None


def game_names(like: str) -> list[str]:
    """Every game, spelled in the style of `like`."""
    if "/" not in like and "-v" not in like:
        return list(_roms().values())
    pattern = "ALE/{}-v5" if "/" in like or like.endswith("5") else "{}NoFrameskip-v4"
    return [pattern.format(rom.title().replace("_", "")) for rom in _roms().values()]


class AtariEnvs(Envs):
    """Standard 84×84 grey frames, four game frames a step. Rewards are unclipped and an episode is a whole game."""

    reseed_after = 10_000  # seeding reloads the ROM, which takes as long as some 200 steps
    truncation_is_a_cap = True

    def __init__(self, game: Game, n_envs: int, seed: int | None, flicker: float, frame_stack: int, threads: int):
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        # Its same-step autoreset gives a stale last frame. In next-step mode, a reset by hand skips the dummy step.
        self._ale = AtariVectorEnv(
            game.rom,
            n_envs,
            num_threads=min(threads, n_envs),
            repeat_action_probability=game.sticky,
            stack_num=frame_stack,
            reward_clipping=False,
        )
        super().__init__(n_envs, self._ale.single_observation_space, self._ale.single_action_space, seed)
        self.game, self._flicker = game, flicker
        self._blank = np.zeros((n_envs, frame_stack), bool)
        self._rngs = [np.random.default_rng() for _ in range(n_envs)]

    def _reset(self, mask: np.ndarray, seeds: Seeds, partial: bool) -> tuple[np.ndarray, Info]:
        lanes = np.flatnonzero(mask)
        for lane in lanes:
            if (seed := seeds[lane]) is not None:
                self._rngs[lane] = stream(seed, "flicker")
        if len(lanes):
            numbers = np.array([-1 if seeds[lane] is None else seeds[lane] for lane in lanes])
            obs, info = self._ale.reset(seed=numbers, options={"reset_mask": mask})
            self._latest = self._flickered(obs, lanes), info
        return self._latest

    def _send(self, actions: np.ndarray) -> None:
        self._ale.send(actions)

    def _recv(self) -> Step:
        obs, reward, terminated, truncated, info = self._ale.recv()
        self._latest = self._flickered(obs, np.arange(self.num_envs)), info
        return self._latest[0], reward, terminated, truncated, info

    def _flickered(self, obs: np.ndarray, advanced: np.ndarray) -> np.ndarray:
        """A frame that was blank stays blank as it moves down the stack."""
        if self._flicker:
            self._blank[advanced, :-1] = self._blank[advanced, 1:]
            self._blank[advanced, -1] = [self._rngs[lane].random() < self._flicker for lane in advanced]
            obs[self._blank] = 0
        return obs

    def close_extras(self, **kwargs: object) -> None:
        if self._sent:
            self.recv()
        del self._ale
