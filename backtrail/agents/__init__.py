"""Agents with PFRL's protocol. Each takes `(observation_space, action_space, **settings)`."""

from backtrail.agents.dqn import DQN, EVA, DoubleDQN, RecurrentDQN

__all__ = ["DQN", "EVA", "DoubleDQN", "RecurrentDQN"]
