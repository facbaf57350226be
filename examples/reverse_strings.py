"""Learn to reverse strings of up to 6 symbols from reward alone, and test on strings that were held out."""

import argparse
import random

import backtrail as bt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--agent", default="reinforce", choices=["reinforce", "double-dqn"])
parser.add_argument("--steps", type=int, default=1_200_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

SYMBOLS, rng = "abcdef", random.Random(0)
drawn = ["".join(rng.choices(SYMBOLS, k=rng.randint(1, 6))) for _ in range(20_000)]
held_out = {text for text in sorted(set(drawn)) if len(text) > 1 and rng.random() < 0.1}


def reward(source, output):
    """The number of places that are right, the end of the string being one."""
    target, written = [*source[::-1], None], [*output, None]
    return sum(a == b for a, b in zip(target, written))


vocabulary = bt.Vocabulary(SYMBOLS)
envs = bt.TokenEnvs([text for text in drawn if text not in held_out], reward, vocabulary, vocabulary, max_length=7)
model = bt.nn.EncoderDecoder(*bt.spaces_of(envs), hidden_size=64, seed=args.seed)
shared = {"model": model, "gamma": 1.0, "lr": 3e-3, "seed": args.seed}
schedule = bt.Optimization(final_lr_ratio=0.3, lr_decay_steps=args.steps)
if args.agent == "reinforce":
    agent = bt.agents.REINFORCE(*bt.spaces_of(envs), beta=0.2, optimization=schedule, **shared)
else:  # whole-sequence returns from a small, recent replay: one step at a time, the reward spreads too slowly
    replay = {"replay_capacity": 10_000, "minibatch_size": 128, "update_interval": 256, "target_update_interval": 1000}
    learning = {"n_step": 7, "loss": "squared", "explorer": bt.explorers.Boltzmann(0.3), "optimization": schedule}
    agent = bt.agents.DoubleDQN(*bt.spaces_of(envs), **replay, **learning, **shared)
bt.train(agent, envs, args.steps, eval_interval=None)

tests = sorted(held_out)
exact = sum("".join(output) == text[::-1] for text, output in zip(tests, envs.generate(agent, tests)))
print(f"{args.agent}: {exact / len(tests):.1%} of {len(tests)} held-out strings reversed exactly")
