"""A count bonus (Strehl and Littman 2008): the agent learns from a reward of its own, and is scored on the real one.

A combination lock has 10 tumblers, and a wrong digit starts it again. Chance opens it once in 59,049 tries.
"""

import collections

import gymnasium
import numpy as np

import backtrail as bt

STEPS, CODE = 6000, (2, 0, 1, 1, 2, 0, 0, 2, 1, 0)


class CountBonus(bt.parts.Part):
    state_fields = ("visits",)  # so the counts are checkpointed

    def __init__(self, scale):
        self.scale, self.visits = scale, collections.Counter()

    def __call__(self, step):
        self.visits.update(step.next_obs.tolist())
        return step.reward + self.scale / np.sqrt([self.visits[state] for state in step.next_obs.tolist()])


class Lock(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(len(CODE) + 1), gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.right = 0
        return self.right, {}

    def step(self, action):
        self.right = self.right + 1 if action == CODE[self.right] else 0
        is_open = self.right == len(CODE)
        return self.right, 5.0 * is_open, is_open, False, {}


def make_env():
    return gymnasium.wrappers.TimeLimit(Lock(), 30)


def make_agent(seed=0, changed=True):
    settings = dict(gamma=0.8, n_step=1, lr=3e-3, hidden_size=32, minibatch_size=64, replay_capacity=1000, seed=seed)
    settings |= dict(replay_start_size=100, target_update_interval=40, explorer="ConstantEpsilonGreedy(0.1)")
    return bt.agents.DQN(*bt.spaces_of(make_env), reward=CountBonus(scale=1.0) if changed else None, **settings)


def score(agent):
    return bt.train(agent, make_env, STEPS, eval_episodes=1, progress=False).greedy.mean


if __name__ == "__main__":
    print(f"With the bonus {score(make_agent())}, without {score(make_agent(changed=False))}. The best is 5.")
