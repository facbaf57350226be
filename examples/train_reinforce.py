"""Train REINFORCE on CartPole, or on any other environment with Discrete or Box actions."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--baseline", default="learned", choices=["none", "mean", "learned"])
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/reinforce")
args = parser.parse_args()

agent = bt.agents.REINFORCE(*bt.spaces_of(args.env), baseline=args.baseline, seed=args.seed)
result = bt.train(agent, args.env, args.steps, outdir=args.out)
print(f"mode     {result.greedy}\nsampled  {result.stochastic}")
