"""Learning with demonstrations (Hester et al. 2018): a column marks their steps, and a margin loss imitates them.

Random play hardly ever crosses the large frozen lake, so one demonstration makes all the difference.
"""

import gymnasium
import numpy as np
import torch

import backtrail as bt

STEPS = 1200
DOWN, RIGHT = 1, 2


def make_env():
    return gymnasium.make("FrozenLake8x8-v1", is_slippery=False)


def large_margin(batch, values):
    """In a demonstration, the action taken should be worth 0.8 more than any other."""
    q, action = values.online.q, batch.action[: batch.length]
    margins = 0.8 * (1 - torch.nn.functional.one_hot(action, q.shape[-1]))
    shortfall = (q + margins).amax(-1) - bt.ops.select(q, action)
    return batch.mean(shortfall * batch.column("demonstration")[: batch.length])


def demonstration():
    env, actions = make_env(), [RIGHT] * 7 + [DOWN] * 7
    first, _ = env.reset()
    observations, rewards, terminations, truncations, _ = map(np.array, zip(*map(env.step, actions)))
    return dict(
        observations=[first, *observations],
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
        columns={"demonstration": np.ones(len(actions))},  # the agent's own steps will have 0
    )


def make_agent(seed=0, changed=True):
    settings = dict(lr=3e-3, minibatch_size=64, replay_start_size=100, explorer="ConstantEpsilonGreedy(0.1)", seed=seed)
    agent = bt.agents.DQN(*bt.spaces_of(make_env), auxiliary=[large_margin] if changed else [], **settings)
    if changed:
        agent.replay.add_episodes([demonstration()] * 20)  # so that most minibatches hold some of it
        agent.learn(updates=100)
    return agent


def score(agent):
    return bt.train(agent, make_env, STEPS, eval_episodes=1, progress=False).greedy.mean


if __name__ == "__main__":
    print(f"With a demonstration {score(make_agent())}, without {score(make_agent(changed=False))}. The best is 1.")
