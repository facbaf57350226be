"""Train QMIX, VDN or independent learners to spread out over landmarks. Needs the marl extra."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="mpe2/simple_spread_v4")
parser.add_argument("--mixer", default="qmix", choices=["qmix", "vdn", "independent"])
parser.add_argument("--neighbours", action="store_true", help="let each agent read the next one's observation")
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--out", default="runs/qmix")
args = parser.parse_args()

observation_spaces, action_spaces = bt.spaces_of(args.env)
names = list(observation_spaces)
ring = {name: [following] for name, following in zip(names, names[1:] + names[:1])}
agent = bt.agents.QMIX(
    observation_spaces, action_spaces, mixer=args.mixer, neighbours=ring if args.neighbours else None
)
result = bt.train(agent, args.env, args.steps, outdir=args.out)

print(f"team: {result.greedy}")
for name, returns in result.greedy.by_agent.items():
    print(f"{name}: {sum(returns) / len(returns):.2f}")
