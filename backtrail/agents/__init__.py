"""Agents with PFRL's protocol. Each takes `(observation_space, action_space, **settings)`."""

from backtrail.agents.dqn import DQN
from backtrail.agents.maddpg import MADDPG
from backtrail.agents.qmix import QMIX
from backtrail.agents.recipes import EVA, IQN, QRDQN, CategoricalDQN, DoubleDQN, Rainbow, RecurrentDQN
from backtrail.agents.reinforce import REINFORCE

__all__ = [
    "DQN",
    "EVA",
    "IQN",
    "MADDPG",
    "QMIX",
    "QRDQN",
    "REINFORCE",
    "CategoricalDQN",
    "DoubleDQN",
    "Rainbow",
    "RecurrentDQN",
]
