"""Train REINFORCE on an Atari game. It learns from each step once, so it needs far more steps than a Q-agent."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--steps", type=int, help="default: the preset's")
parser.add_argument("--n-envs", type=int, help="default: the preset's")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/reinforce-atari")
args = parser.parse_args()

agent = bt.agents.REINFORCE(*bt.spaces_of(args.env), seed=args.seed)
result = bt.train(agent, args.env, args.steps, n_envs=args.n_envs, outdir=args.out, resume=True)
print(f"mode     {result.greedy}\nsampled  {result.stochastic}")
