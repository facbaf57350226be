"""Small tasks with sparse rewards, for `sparse.py`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
MAZE = """
#############
#S..#.......#
#.#.#.###.#.#
#.#...#...#.#
#.#####.###.#
#.....#.#...#
#.###.#.#.###
#...#...#..G#
#############
"""


class Maze(gym.Env):
    """The agent sees the number of its cell. Only the goal pays, and an episode is cut at 200 steps."""

    def __init__(self):
        self.cells = np.array([list(row) for row in MAZE.split()])
        self.observation_space, self.action_space = spaces.Discrete(self.cells.size), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = np.argwhere(self.cells == "S")[0], 0
        return self.seen(), {}

    def step(self, action):
        if self.cells[tuple(self.place + MOVES[action])] != "#":
            self.place = self.place + MOVES[action]
        self.steps += 1
        won = bool(self.cells[tuple(self.place)] == "G")
        return self.seen(), float(won), won, self.steps == 200 and not won, {}

    def seen(self):
        return int(np.ravel_multi_index(self.place, self.cells.shape))


class CoinGrid(gym.Env):
    """After Hansen et al. 2018: a field of 5×13 pixels, with the agent and its coins anywhere in it.

    A coin pays 1 and a step costs 0.01. An episode ends with the last coin, or is cut at `limit` steps.
    """

    observation_space, action_space = spaces.Box(0, 255, (5, 13, 3), np.uint8), spaces.Discrete(4)

    def __init__(self, coins=1, limit=100):
        self.count, self.limit = coins, limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, *coins = (divmod(int(cell), 13) for cell in self.np_random.choice(65, 1 + self.count, False))
        self.coins, self.steps = set(coins), 0
        return self.seen(), {}

    def step(self, action):
        row, column = (self.place + MOVES[action]).tolist()
        self.place, self.steps = (min(max(row, 0), 4), min(max(column, 0), 12)), self.steps + 1
        reward = (self.place in self.coins) - 0.01
        self.coins.discard(self.place)
        return self.seen(), reward, not self.coins, self.steps == self.limit and bool(self.coins), {}

    def seen(self):
        picture = np.zeros((5, 13, 3), np.uint8)
        for coin in self.coins:
            picture[coin] = 255, 255, 0
        picture[self.place] = 0, 255, 255
        return picture


class DeepSea(gym.Env):
    """By bsuite's rules (Osband et al. 2020). The agent sinks one row a step, and sees its cell as a one-hot vector.

    Moving right costs `0.01 / size`, and pays 1 in the last column. Each cell has its own action for right.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, size=20):
        self.size, self.right = size, np.random.default_rng(0).integers(2, size=(size, size))
        self.observation_space = spaces.Box(0, 1, (size * size,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return self.seen(), {}

    def step(self, action):
        right = action == self.right[self.row, self.column]
        reward = right * ((self.column == self.size - 1) - 0.01 / self.size)
        self.row, self.column = self.row + 1, min(max(self.column + (1 if right else -1), 0), self.size - 1)
        return self.seen(), float(reward), self.row == self.size, False, {}

    def seen(self):
        return (np.arange(self.size**2) == self.row * self.size + self.column).astype(np.float32)


class PointMaze(gym.Env):
    """A point in the corridors of `Maze`. A step is half a cell, with Gaussian noise of 0.1 cells on both axes.

    The agent sees its position. An episode is cut at 300 steps.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,), np.float32), spaces.Discrete(4)
    cells = np.array([list(row) for row in MAZE.split()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = np.argwhere(self.cells == "S")[0] + self.np_random.uniform(0.25, 0.75, 2), 0
        return self.seen(), {}

    def step(self, action):
        for move in np.diag(0.5 * MOVES[action] + self.np_random.normal(0, 0.1, 2)):  # so that it slides along walls
            if self.cell(self.place + move) != "#":
                self.place = self.place + move
        self.steps += 1
        won = bool(self.cell(self.place) == "G")
        return self.seen(), float(won), won, self.steps == 300 and not won, {}

    def cell(self, place):
        return self.cells[int(place[0]), int(place[1])]

    def seen(self):
        return self.place[::-1].astype(np.float32)


class CountBonus:
    """A reward part for MiniGrid, which adds `bonus` for each view that is new in its episode."""

    def __init__(self, bonus):
        self.bonus, self.seen = bonus, {}

    def __call__(self, step):
        reward = step.reward.copy()
        for lane, (view, next_view) in enumerate(zip(step.obs["image"], step.next_obs["image"])):
            seen = self.seen.setdefault(lane, set())
            seen.add(view.tobytes())
            reward[lane] += self.bonus * (next_view.tobytes() not in seen)
            if step.ended[lane]:
                seen.clear()
        return reward
