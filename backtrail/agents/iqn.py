"""IQN. It has QR-DQN's loss, at fractions τ that are drawn afresh and are an input of the network.

That is `ImplicitQuantile` in parts/heads.py. The other defaults are in dqn.py.
"""

from typing import Any, ClassVar

from backtrail.agents.dqn import DQN


class IQN(DQN):
    """DQN with `head="ImplicitQuantile()"` (Dabney et al. 2018)."""

    name = "iqn"
    defaults: ClassVar[dict[str, Any]] = {"head": "ImplicitQuantile()"}
