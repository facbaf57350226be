"""A new sampler, which favours recent steps (Wang and Ross 2019).

The lever that pays has changed. Most of replay is from before that, and uniform sampling believes it.
"""

import dataclasses

import numpy as np
from gymnasium import spaces

import backtrail as bt

UPDATES = 100


@dataclasses.dataclass
class Recent(bt.parts.Part):
    """A window's chance halves with every `half_life` windows that came after it."""

    half_life: float

    def __call__(self, replay, count):
        starts = np.sort(replay.starts())
        chances = 0.5 ** (np.arange(len(starts))[::-1] / self.half_life)
        return self.context.rng.choice(starts, count, p=chances / chances.sum())  # or (starts, weights)


def pulls(count, paying):
    return [
        dict(observations=[0, 0], actions=[lever], rewards=[lever == paying], terminations=[True], truncations=[False])
        for lever in np.arange(count) % 2
    ]


def make_agent(seed=0, changed=True):
    sampler, settings = Recent(half_life=20) if changed else None, dict(lr=3e-3, hidden_size=32, seed=seed)
    agent = bt.agents.DQN(spaces.Discrete(1), spaces.Discrete(2), sampler=sampler, **settings)
    agent.replay.add_episodes(pulls(900, paying=0) + pulls(100, paying=1))
    return agent


def score(agent):
    """What the greedy choice pays today."""
    agent.learn(updates=UPDATES)
    return float(agent.q_values([0]).argmax() == 1)


if __name__ == "__main__":
    print(f"Recent steps {score(make_agent())}, uniform {score(make_agent(changed=False))}. The best is 1.")
