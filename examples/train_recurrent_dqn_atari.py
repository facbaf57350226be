"""Train recurrent double DQN on an Atari game.

With --frame-stack 1 it sees single frames, so only its memory can tell it about motion. With --flicker 0.5,
half of the frames are blank as well (Hausknecht and Stone 2015).
"""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--preset", default="quick", choices=["quick", "light"], help="light suits flickering Pong")
parser.add_argument("--steps", type=int, help="default: the preset's")
parser.add_argument("--flicker", type=float, default=0.0, help="the chance that a frame is blank")
parser.add_argument("--frame-stack", type=int, help="default: 4")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs/recurrent-dqn")
args = parser.parse_args()

screen = {"flicker": args.flicker, "frame_stack": args.frame_stack}
agent = bt.agents.RecurrentDQN(*bt.spaces_of(args.env, **screen), preset=args.preset, seed=args.seed)
result = bt.train(agent, args.env, args.steps, outdir=args.out, **screen)
print(f"greedy      {result.greedy}\nstochastic  {result.stochastic}")
