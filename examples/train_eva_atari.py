"""Train the published EVA on an Atari game, then score the same network with its planning switched off."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--steps", type=int, help="default: the preset's")
parser.add_argument("--memory-weight", type=float, default=0.4, help="the planner's share of the action values")
parser.add_argument("--recurrent", action="store_true", help="plan on top of recurrent double DQN")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/eva")
args = parser.parse_args()

core = {"recurrent": True, "double": True} if args.recurrent else {}
published = {"memory_weight": args.memory_weight, "planning": {"method": "trajectories"}}
agent = bt.agents.EVA(*bt.spaces_of(args.env, colour=True), seed=args.seed, **published, **core)
result = bt.train(agent, args.env, args.steps, outdir=args.out)
print(result.stochastic)
