"""Train C51, which learns a categorical distribution of returns, on an Atari game, and draw one screen's."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--steps", type=int, help="default: the preset's")
parser.add_argument("--preset", default="quick", choices=["quick", "paper"])
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/c51")
args = parser.parse_args()

agent = bt.agents.CategoricalDQN(*bt.spaces_of(args.env), preset=args.preset, seed=args.seed)
result = bt.train(agent, args.env, args.steps, outdir=args.out)
print(f"greedy      {result.greedy}\nstochastic  {result.stochastic}")
first_screens, _ = bt.make_env(args.env, colour=args.preset == "quick").reset()
bt.plot_returns(agent, first_screens[0], f"{args.out}/returns.png")
