"""Recurrent DQN. A core carries a state through each episode, and the learner trains on whole episodes.

Its loss is DQN's, and its defaults are EPISODES, both in dqn.py. nn/cores.py has the cores.
"""

from typing import Any, ClassVar

from backtrail.agents.dqn import DQN


class RecurrentDQN(DQN):
    """Double DQN with `recurrent=True`. With `preset="paper"` it is R2D2 (Kapturowski et al. 2019)."""

    name = "recurrent-dqn"
    defaults: ClassVar[dict[str, Any]] = {"double": True, "recurrent": True}
