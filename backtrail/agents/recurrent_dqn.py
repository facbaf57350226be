"""Recurrent DQN. An LSTM carries a state through each episode, and the learner trains on windows of steps.

Each window starts from a stored state and a burn-in: see `QLearner.prepare` in learners/q.py. The other defaults
are the RECURRENT tables in dqn.py.
"""

from typing import Any, ClassVar

from backtrail.agents.dqn import DQN


class RecurrentDQN(DQN):
    """Double DQN with `recurrent=True`, trained as R2D2 is (Kapturowski et al. 2019)."""

    name = "recurrent-dqn"
    defaults: ClassVar[dict[str, Any]] = {"double": True, "recurrent": True}
