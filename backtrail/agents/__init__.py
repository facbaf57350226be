"""Agents with PFRL's protocol. Each takes `(observation_space, action_space, **settings)`."""

from backtrail.agents.a2c import A2C
from backtrail.agents.c51 import CategoricalDQN
from backtrail.agents.dqn import DQN, DoubleDQN
from backtrail.agents.eva import EVA
from backtrail.agents.iqn import IQN
from backtrail.agents.maddpg import MADDPG
from backtrail.agents.ppo import PPO
from backtrail.agents.qmix import QMIX
from backtrail.agents.qr_dqn import QRDQN
from backtrail.agents.rainbow import Rainbow
from backtrail.agents.recurrent_dqn import RecurrentDQN
from backtrail.agents.reinforce import REINFORCE
from backtrail.agents.sac import SAC
from backtrail.agents.td3 import TD3

__all__ = [
    "A2C",
    "DQN",
    "EVA",
    "IQN",
    "MADDPG",
    "PPO",
    "QMIX",
    "QRDQN",
    "REINFORCE",
    "SAC",
    "TD3",
    "CategoricalDQN",
    "DoubleDQN",
    "Rainbow",
    "RecurrentDQN",
]
