"""Tasks whose only difficulty is memory."""

import gymnasium
import numpy as np


class TMaze(gymnasium.Env):
    """Bakker 2001. The first observation says which arm at the corridor's end pays 4. Standing still costs 0.1.

    The actions are up, down, forwards and back. If `passive`, the corridor carries the agent, and the arms pay ±1.
    """

    observation_space = gymnasium.spaces.Box(0, 1, (3,))

    def __init__(self, length=30, passive=False):
        self.length, self.passive = length, passive
        self.action_space = gymnasium.spaces.Discrete(2 if passive else 4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.arm, self.place, self.steps = int(self.np_random.integers(2)), 0, 0
        return self.view(), {}

    def step(self, action):
        if self.place == self.length and action < 2:
            right, wrong = (1.0, -1.0) if self.passive else (4.0, -0.1)
            return self.view(), right if action == self.arm else wrong, True, False, {}
        before, move = self.place, 1 if self.passive else (0, 0, 1, -1)[action]
        self.place, self.steps = min(max(before + move, 0), self.length), self.steps + 1
        return self.view(), -0.1 * (self.place == before), False, self.steps >= 4 * self.length + 20, {}

    def view(self):
        if self.place == 0:
            return np.float32([self.arm, 1, 1 - self.arm])
        return np.float32([0, 1, 0] if self.place == self.length else [1, 0, 1])


def long_t_maze():
    return TMaze(100)


class NoisyCue(gymnasium.Env):
    """A cue of ±1 comes in one of the first 20 steps, and is asked for `delay` steps later. The rest is noise."""

    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (5,)), gymnasium.spaces.Discrete(2)

    def __init__(self, delay=150):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.since = int(self.np_random.integers(2)), -int(self.np_random.integers(20))
        return self.view(), {}

    def step(self, action):
        if self.since == self.delay:
            return self.view(), 1.0 if action == self.cue else -1.0, True, False, {}
        self.since += 1
        return self.view(), 0.0, False, False, {}

    def view(self):
        signs = [(2 * self.cue - 1) * (self.since == 0), self.since == self.delay]
        return np.float32([*signs, *self.np_random.standard_normal(3)])
