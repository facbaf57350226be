"""The graph planner's CPU time a step against DQN's, where that is least: a small network and a trivial environment.

python benchmarks/graph_cost.py [CASE ...]
"""

import sys
import time
from statistics import median

import gymnasium as gym
import numpy as np
import torch

import backtrail as bt

MOVES, LENGTH, LANES, STEPS, ROUNDS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)]), 999, 8, 400, 10
WARM_UP, OFF_WARM_UP = 5, 33  # rounds. The second ends between two of the planner's looks at whether states repeat.
CASES = {  # replay's capacity, the torus's side and noise, and the planner's settings
    "equal": (100_000, 30, 0, {}),
    "equal-large": (1_000_000, 400, 0, {}),
    "links": (20_000, 30, 1, {}),
    "links-large": (1_000_000, 30, 1, {}),
    "off": (20_000, 30, 1, {"links": 0}),
}


class Torus(gym.Env):
    """A walk on side × side cells. With `noise`, no observation repeats."""

    observation_space, action_space = gym.spaces.Box(0, 2, (2,)), gym.spaces.Discrete(4)

    def __init__(self, side, noise):
        self.side, self.noise = side, noise

    def seen(self, places):
        return np.float32((places % self.side + self.noise * self.np_random.random(places.shape)) / self.side)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(self.side, size=2)
        return self.seen(self.place), {}

    def step(self, action):
        self.place += MOVES[action]
        return self.seen(self.place), float(action == 0), False, False, {}

    def random_episode(self):
        self.reset()
        actions = self.np_random.integers(4, size=LENGTH)
        places = self.place + np.cumsum([(0, 0), *MOVES[actions]], 0)
        ends = dict(terminations=np.zeros(LENGTH, bool), truncations=np.arange(LENGTH) == LENGTH - 1)
        return dict(observations=self.seen(places), actions=actions, rewards=1.0 * (actions == 0), **ends)


def seconds_for(agent, envs, obs):
    began, never = time.process_time(), np.zeros(LANES, bool)
    for _ in range(STEPS // LANES):
        obs[:], rewards, *_ = zip(*(env.step(action) for env, action in zip(envs, agent.batch_act(obs))))
        agent.batch_observe(obs, rewards, never, never)
    return time.process_time() - began


def filled(agent, episodes):
    """The longest that adding one episode took, which includes any pause for growing or forgetting."""
    agent.prepare(LANES)
    times = []
    for episode in episodes:
        began = time.process_time()
        agent.replay.add_episodes([episode])
        times.append(time.process_time() - began)
    return max(times[2:])  # the first load the compiled code


def main(names):
    torch.set_num_threads(1)
    for name in names or CASES:
        capacity, side, noise, planning = CASES[name]
        source, players, pauses = Torus(side, noise), [], []
        episodes = [source.random_episode() for _ in range(capacity // (LENGTH + 1))]
        for cls, more in ((bt.agents.EVA, {"planning": planning}), (bt.agents.DQN, {})):
            agent = cls(Torus.observation_space, Torus.action_space, replay_capacity=capacity, device="cpu", **more)
            pauses.append(filled(agent, episodes))
            envs = [Torus(side, noise) for _ in range(LANES)]
            players.append((agent, envs, [env.reset(seed=i)[0] for i, env in enumerate(envs)]))
        warm_up = OFF_WARM_UP if name == "off" else WARM_UP
        times = [[seconds_for(*player) for player in players] for _ in range(warm_up + ROUNDS)][warm_up:]
        low, middle, high = np.quantile([eva / dqn for eva, dqn in times], [0.25, 0.5, 0.75])
        states = dict(players[0][0].get_statistics())["planning_states"]
        print(
            f"{name}: {capacity:,} steps, {states:,} states: {middle:.2f}x (quartiles {low:.2f} to {high:.2f}) DQN's "
            f"{1e6 * median(dqn for _, dqn in times) / STEPS:.0f} µs. Longest pause: {pauses[0]:.2f} s.",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
