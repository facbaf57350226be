"""Train IQN, which learns any quantile of the returns, on an Atari game."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--steps", type=int, help="default: the preset's")
parser.add_argument("--cvar", type=float, default=1.0, help="act on this worst share of the returns")
parser.add_argument("--preset", default="quick", choices=["quick", "paper"])
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/iqn")
args = parser.parse_args()

agent = bt.agents.IQN(*bt.spaces_of(args.env), preset=args.preset, seed=args.seed, cvar=args.cvar)
result = bt.train(agent, args.env, args.steps, outdir=args.out)
print(f"greedy      {result.greedy}\nstochastic  {result.stochastic}")
