"""Real Atari frames for the tests of fast paths."""

import functools

import numpy as np

import backtrail as bt


@functools.cache
def played(game, steps=150):
    """[steps, 2, 84, 84]: the newest frame of two games, played at random."""
    envs, rng = bt.make_env(f"{game}NoFrameskip-v4", 2, seed=0), np.random.default_rng(0)
    envs.reset()
    frames = []
    for _ in range(steps):
        obs, _, terminated, truncated, _ = envs.step(rng.integers(envs.single_action_space.n, size=2))
        frames.append(obs[:, -1].copy())
        envs.reset(options={"reset_mask": terminated | truncated})
    envs.close()
    return np.stack(frames)
