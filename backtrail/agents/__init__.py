"""Agents with PFRL's protocol. Each takes `(observation_space, action_space, **settings)`."""

from backtrail.agents.dqn import DQN, EVA, DoubleDQN, RecurrentDQN
from backtrail.agents.maddpg import MADDPG
from backtrail.agents.qmix import QMIX
from backtrail.agents.reinforce import REINFORCE

__all__ = ["DQN", "EVA", "MADDPG", "QMIX", "REINFORCE", "DoubleDQN", "RecurrentDQN"]
