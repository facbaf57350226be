"""Score a trained agent with its greedy policy, and with more and more randomness."""

import argparse

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", help="a run folder")
parser.add_argument("--env", default="PongNoFrameskip-v4")
parser.add_argument("--episodes", type=int, default=10)
args = parser.parse_args()

agent = bt.load(args.run)
print(f"{'greedy':<18}{bt.evaluate(agent, args.env, args.episodes, 'greedy')}")
explorers = {
    "stochastic": None,  # ε = 0.01 for a Q-agent; REINFORCE samples
    "ε = 0.05": bt.explorers.ConstantEpsilonGreedy(0.05),
    "Boltzmann 0.01": bt.explorers.Boltzmann(0.01),
}
for name, explorer in explorers.items():
    print(f"{name:<18}{bt.evaluate(agent, args.env, args.episodes, 'stochastic', explorer=explorer)}")
