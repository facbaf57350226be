"""Train a speaker and a listener with MADDPG, then play them in PettingZoo's own loop. Needs the marl extra."""

import argparse

from mpe2 import simple_speaker_listener_v4

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--continuous", action="store_true")
parser.add_argument("--recurrent", action="store_true")
parser.add_argument("--model-others", action="store_true", help="use learned models in place of the true policies")
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--out", default="runs/maddpg")
args = parser.parse_args()


def make():
    return simple_speaker_listener_v4.parallel_env(continuous_actions=args.continuous)


agent = bt.agents.MADDPG(*bt.spaces_of(make), recurrent=args.recurrent, model_others=args.model_others)
print(f"team: {bt.train(agent, make, args.steps, outdir=args.out).greedy}")

env, total = make(), 0.0
obs, _ = env.reset(seed=0)
with agent.eval_mode():
    while env.agents:
        obs, rewards, terminated, truncated, _ = env.step(agent.act(obs))
        agent.observe(obs, rewards, terminated, truncated)
        total += sum(rewards.values())
print(f"one more episode: {total:.2f}")
