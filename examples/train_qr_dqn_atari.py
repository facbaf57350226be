"""Train QR-DQN, which learns fixed quantiles of the returns, on an Atari game."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--steps", type=int, help="default: the preset's")
parser.add_argument("--munchausen", action="store_true", help="learn from the Munchausen target")
parser.add_argument("--preset", default="quick", choices=["quick", "paper"])
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/qr-dqn")
args = parser.parse_args()

target = "Munchausen()" if args.munchausen else None
agent = bt.agents.QRDQN(*bt.spaces_of(args.env), preset=args.preset, seed=args.seed, target=target)
result = bt.train(agent, args.env, args.steps, outdir=args.out)
print(f"greedy      {result.greedy}\nstochastic  {result.stochastic}")
