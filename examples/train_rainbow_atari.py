"""Train Rainbow on an Atari game."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--steps", type=int, help="default: the preset's")
parser.add_argument("--recurrent", action="store_true")
parser.add_argument("--preset", default="quick", choices=["quick", "paper"])
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/rainbow")
args = parser.parse_args()

agent = bt.agents.Rainbow(*bt.spaces_of(args.env), preset=args.preset, seed=args.seed, recurrent=args.recurrent)
result = bt.train(agent, args.env, args.steps, outdir=args.out)
print(f"greedy      {result.greedy}\nstochastic  {result.stochastic}")
