"""Remember one cue for hundreds of steps, and draw what the agent's last decision depends on."""

import argparse

import gymnasium
import numpy as np

import backtrail as bt


class Corridor(gymnasium.Env):
    """The first observation says which of two doors pays. The corridor then carries the agent to them."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (3,)), gymnasium.spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door, self.place = int(self.np_random.integers(2)), 0
        return np.float32([self.door, 1 - self.door, 0]), {}

    def step(self, action):
        chooses, self.place = self.place == self.length, self.place + 1
        reward = (1.0 if action == self.door else -1.0) * chooses
        return np.float32([0, 0, self.place == self.length]), reward, chooses, False, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=300, help="The steps between the cue and the doors.")
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--out", default="memory.png")
    arguments = parser.parse_args()

    options = dict(env_kwargs={"length": arguments.length})
    agent = bt.agents.RecurrentDQN(*bt.spaces_of(Corridor, **options))
    result = bt.train(agent, Corridor, arguments.steps, eval_episodes=20, **options)
    bt.plot_memory(agent, Corridor, arguments.out, **options)
    print(f"The score is {result.greedy.mean:.2f}, where guessing gets 0 and the best is 1. See {arguments.out}.")
