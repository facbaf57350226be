"""Learn to reach goals with hindsight experience replay, and print the share of new goals that are reached.

By default DQN flips 20 bits to match a goal, which chance hardly ever does. With --env FetchReach-v4 and the robotics
extra, SAC moves a robot's arm.
"""

import argparse
import functools

import gymnasium
import numpy as np

import backtrail as bt


class FlipBits(gymnasium.Env):
    """Andrychowicz et al. 2017, section 3.1. Each action flips one bit, and each step away from the goal costs 1."""

    def __init__(self, bits=20):
        self.size, self.action_space = bits, gymnasium.spaces.Discrete(bits)
        goal = gymnasium.spaces.MultiBinary(bits)
        self.observation_space = gymnasium.spaces.Dict(achieved_goal=goal, desired_goal=goal)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float((achieved_goal != desired_goal).any())

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).all())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, (self.bits, self.goal) = 0, self.np_random.integers(2, size=(2, self.size), dtype=np.int8)
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.steps += 1
        self.bits[action] ^= 1
        obs = {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}
        reward = self.compute_reward(self.bits, self.goal, {})
        return obs, reward, reward == 0, self.steps == self.size, {"is_success": reward == 0}


def success_rate(agent, env, episodes):
    """The share of greedy episodes whose last step is a success."""
    successes = 0
    with bt.make_env(env, seed=1000) as envs, agent.eval_mode():
        for _ in range(episodes):
            (obs, info), ended = envs.reset(), False
            while not ended:
                obs, reward, terminated, truncated, info = envs.step(agent.batch_act(obs))
                agent.batch_observe(obs, reward, terminated, truncated, idle=False)
                ended = terminated[0] or truncated[0]
            successes += info.get("is_success", info.get("success"))[0]
    return successes / episodes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", help="one of Gymnasium-Robotics' goal environments")
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--no-hindsight", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    env, kind = (args.env, bt.agents.SAC) if args.env else (functools.partial(FlipBits, args.bits), bt.agents.DQN)
    agent = kind(*bt.spaces_of(env), relabel=[] if args.no_hindsight else ["Hindsight"], seed=args.seed)
    bt.train(agent, env, args.steps, eval_interval=None)
    print(f"It reaches {success_rate(agent, env, args.episodes):.0%} of new goals.")
