"""Write the training loop yourself, with batch_act and batch_observe."""

import argparse

import numpy as np

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--steps", type=int, default=50_000)
args = parser.parse_args()

agent = bt.agents.DoubleDQN(*bt.spaces_of(args.env), seed=0)
envs = bt.make_env(args.env, n_envs=8, seed=0)
scores, finished = np.zeros(envs.num_envs), []

obs, _ = envs.reset()
while agent.t < args.steps:
    obs, reward, terminated, truncated, _ = envs.step(agent.batch_act(obs))
    agent.batch_observe(obs, reward, terminated, truncated)  # obs is the true last one where an episode ended

    ended = terminated | truncated
    scores += reward
    finished += scores[ended].tolist()
    scores[ended] = 0
    obs, _ = envs.reset(options={"reset_mask": ended})
    if agent.t % 5000 == 0 and finished:
        print(f"step {agent.t}: {np.mean(finished[-20:]):.1f}")

envs.close()
print(f"greedy {bt.evaluate(agent, args.env)}")
