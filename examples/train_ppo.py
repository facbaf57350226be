"""Train PPO on Pendulum, on an Atari game, or on any other environment."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="Pendulum-v1")
parser.add_argument("--steps", type=int, help="default: the preset's")
parser.add_argument("--recurrent", action="store_true", help="give the policy a memory")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/ppo")
args = parser.parse_args()

agent = bt.agents.PPO(*bt.spaces_of(args.env), recurrent=args.recurrent, seed=args.seed)
result = bt.train(agent, args.env, args.steps, outdir=args.out, resume=True)
print(f"mode     {result.greedy}\nsampled  {result.stochastic}")
