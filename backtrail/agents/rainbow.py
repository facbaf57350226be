"""Rainbow. Six improvements of DQN together: five below, and the n-step returns of every preset.

The other defaults are in dqn.py.
"""

from typing import Any, ClassVar

from backtrail.agents.dqn import DQN


class Rainbow(DQN):
    """C51 with double Q, dueling, n-step returns, priorities and noisy layers (Hessel et al. 2018)."""

    name = "rainbow"
    defaults: ClassVar[dict[str, Any]] = {
        "head": "Categorical(priority='kl')",
        "double": True,
        "dueling": True,
        "noisy": True,
        "prioritized": True,
        "priorities.alpha": 0.5,
        "priorities.beta": "Linear(0.4, 1.0)",
    }
