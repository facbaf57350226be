"""Stepping environments for an agent: masks, lives and each episode's score."""

from typing import Any

import numpy as np

from backtrail.envs.base import Envs, Info, Seeds


class Player:
    def __init__(self, envs: Envs) -> None:
        self.envs = envs
        self.returns = np.zeros((envs.num_envs, len(envs.agent_names) or 1))  # so far, for each agent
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
        self.returns[lanes] = self.lengths[lanes] = 0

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
        ended = terminated | self.truncated
        if agent is not None:
            life_lost = None if lives is None or self._lives is None else self._lives < lives
            reset = self.truncated | (ended[last].all() if last is not None else False)
            agent.batch_observe(self.obs, reward, terminated, reset, self.mask, life_lost, idle=idle)
        self.returns += (reward if idle is None else reward * ~idle).reshape(self.returns.shape)
        self.lengths += 1 if idle is None else ~idle
        return ended

    def _read(self, info: Info) -> None:
        lives = info.get("lives", info.get("ale.lives"))
        self._lives = None if lives is None else np.array(lives)
        mask = info.get("action_mask")
        if mask is not None:
            given = np.asarray(info.get("_action_mask", np.ones(len(mask), bool)))
            rows = np.array(list(mask[given]) if mask.dtype == object else mask[given], bool)
            mask = np.ones((len(given), *rows.shape[1:]), bool) if given.any() else None
            if mask is not None:
                mask[given] = rows
        self.mask = mask
