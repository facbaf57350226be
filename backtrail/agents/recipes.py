"""The named Q-agents. Each is DQN with other defaults, and takes the same arguments."""

from typing import Any, ClassVar

from backtrail.agents.dqn import DQN


class DoubleDQN(DQN):
    """DQN with `double=True` (van Hasselt et al. 2016)."""

    name = "double-dqn"
    defaults: ClassVar[dict[str, Any]] = {"double": True}


class RecurrentDQN(DQN):
    """Double DQN with `recurrent=True`, trained as R2D2 is (Kapturowski et al. 2019)."""

    name = "recurrent-dqn"
    defaults: ClassVar[dict[str, Any]] = {"double": True, "recurrent": True}


class EVA(DQN):
    """DQN that plans backwards through its replay.

    The quick preset plans on a graph of equal states, with `memory_weight=1`. The paper preset, or
    `planning={"method": "trajectories"}`, gives EVA as published (Hansen et al. 2018), with `memory_weight=0.4`.
    """

    name = "eva"
    defaults: ClassVar[dict[str, Any]] = {"memory_weight": 0.4}


class CategoricalDQN(DQN):
    """C51: DQN with `head="Categorical()"` (Bellemare et al. 2017)."""

    name = recipe = "c51"


class QRDQN(DQN):
    """DQN with `head="Quantile()"` (Dabney et al. 2018)."""

    name = recipe = "qr-dqn"


class IQN(DQN):
    """DQN with `head="ImplicitQuantile()"` (Dabney et al. 2018)."""

    name = recipe = "iqn"


class Rainbow(DQN):
    """C51 with double Q, dueling, n-step returns, priorities and noisy layers (Hessel et al. 2018)."""

    name = recipe = "rainbow"
