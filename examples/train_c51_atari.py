"""Train C51, which learns a categorical distribution of returns, on an Atari game."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--steps", type=int, help="default: the preset's")
parser.add_argument("--preset", default="quick", choices=["quick", "paper"])
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/c51")
args = parser.parse_args()

colour = args.preset == "quick"
agent = bt.agents.CategoricalDQN(*bt.spaces_of(args.env, colour=colour), preset=args.preset, seed=args.seed)
result = bt.train(agent, args.env, args.steps, outdir=args.out)
print(f"greedy      {result.greedy}\nstochastic  {result.stochastic}")
bt.plot_returns(agent, bt.make_env(args.env, colour=colour).reset()[0][0], f"{args.out}/returns.png")
