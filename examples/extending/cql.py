"""Conservative Q-learning (Kumar et al. 2020) on stored data: one more loss, and no acting.

Every step of CliffWalking costs, so an action that the data never tried looks best to plain DQN.
"""

import gymnasium
import numpy as np

import backtrail as bt

ENV, UPDATES = "CliffWalking-v1", 200
UP, RIGHT, DOWN = 0, 1, 2


def conservative(batch, values):
    """Pushes all actions' values down, and those of the data's actions back up."""
    q = values.online.q  # [T, B, A]
    return batch.mean(q.logsumexp(-1) - bt.ops.select(q, batch.action[: batch.length]))


def walk(rows):
    """An episode that keeps so many rows away from the cliff."""
    env, actions = gymnasium.make(ENV), [UP] * rows + [RIGHT] * 11 + [DOWN] * rows
    first, _ = env.reset()
    observations, rewards, terminations, truncations, _ = map(np.array, zip(*map(env.step, actions)))
    return dict(
        observations=[first, *observations],
        actions=actions,
        rewards=rewards,
        terminations=terminations,
        truncations=truncations,
    )


def make_agent(seed=0, changed=True):
    settings = dict(lr=3e-3, minibatch_size=32, n_step=1, target_update_interval=40, seed=seed)
    agent = bt.agents.DQN(*bt.spaces_of(ENV), auxiliary=[conservative] if changed else [], **settings)
    agent.replay.add_episodes([walk(1), walk(1), walk(1), walk(3)])
    return agent


def score(agent):
    agent.learn(updates=UPDATES)
    return bt.evaluate(agent, ENV, 1, max_episode_steps=50).mean


if __name__ == "__main__":
    print(f"CQL {score(make_agent())}, plain DQN {score(make_agent(changed=False))}. The best is -13.")
