"""Stepping environments for an agent: masks, lives and each episode's score."""

from typing import Any

import numpy as np

from backtrail.base.masks import masks_in
from backtrail.envs.base import Envs, Info, Seeds
from backtrail.envs.game_scores import points_reader
from backtrail.envs.rewards import reward_reader


class Player:
    def __init__(self, envs: Envs) -> None:
        self.envs = envs
        self.returns = np.zeros((envs.num_envs, len(envs.agent_names) or 1))  # so far, for each agent
        self.wrapped_returns = self.returns.copy()  # the same, as a wrapper such as NormalizeReward has left them
        self._read_points, self._read_rewards = points_reader(envs), reward_reader(envs)
        self.lengths = np.zeros(envs.num_envs, np.int64)
        self.obs: Any = None
        self.mask: np.ndarray | None = None
        self.truncated = np.zeros(envs.num_envs, bool)
        self._lives: np.ndarray | None = None

    @property
    def scores(self) -> np.ndarray:
        return self.returns.sum(1)

    def reset(self, seeds: Seeds | None, which: np.ndarray | None = None) -> None:
        """Start new episodes, in all environments or in some."""
        self.obs, info = self.envs.reset(seed=seeds, options=None if which is None else {"reset_mask": which})
        self._read(info)
        lanes = slice(None) if which is None else which
        self.returns[lanes] = self.wrapped_returns[lanes] = self.lengths[lanes] = 0
        if self._read_points:  # a wrapper may take steps while it resets
            self._read_points()
        if self._read_rewards:
            self._read_rewards(self.truncated)

    def step(self, action: Any, agent: Any = None, last: np.ndarray | None = None) -> np.ndarray:
        """Take the actions, let the agent observe, and return which episodes ended.

        The agent is told that all episodes are over if those in `last` all end now.
        """
        envs, idle, lives = self.envs, self.envs.idle, self._lives
        envs.send(action)
        if agent is not None and idle is None:
            agent.learn_ahead()
        self.obs, reward, terminated, self.truncated, info = envs.recv()
        self._read(info)
        ended, own, wrapped = terminated | self.truncated, reward, reward
        points = self._read_points() if self._read_points else None
        if self._read_rewards:
            own, scale = self._read_rewards(terminated)
            if getattr(agent, "normalize_returns", False):  # it scales them itself, and so keeps the user's units
                reward = reward * scale
        if agent is not None:
            life_lost = None if lives is None or self._lives is None else self._lives < lives
            reset = self.truncated | (ended[last].all() if last is not None else False)
            told = False if idle is None else idle
            agent.batch_observe(self.obs, reward, terminated, reset, self.mask, life_lost, idle=told, info=info)
        for total, paid in ((self.returns, own if points is None else points), (self.wrapped_returns, wrapped)):
            total += (paid if idle is None else paid * ~idle).reshape(total.shape)
        self.lengths += 1 if idle is None else ~idle
        return ended

    def _read(self, info: Info) -> None:
        self._lives = _lives_in(info)
        self.mask = masks_in(info, self.envs.single_action_space)


def _lives_in(info: Info) -> np.ndarray | None:
    """NaN for an environment that did not say. Anything but one number each is not a count of lives."""
    key = "lives" if "lives" in info else "ale.lives"
    lives = info.get(key)
    if not isinstance(lives, np.ndarray) or lives.ndim != 1 or lives.dtype.kind not in "iuf":
        return None
    return np.where(info.get(f"_{key}", True), lives, np.nan)
