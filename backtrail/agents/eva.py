"""EVA. It acts on a mixture of the network's values and those that a planner backs up through remembered steps:

    values = (1 − memory_weight)·Q + memory_weight·planned

The planners are planning/graph_planner.py and planning/trajectory_planner.py.
"""

from typing import Any, ClassVar

from backtrail.agents.dqn import DQN


class EVA(DQN):
    """DQN with a `planner`, which works backwards through its replay.

    The quick preset has "GraphPlanner", with `memory_weight=1`. The paper preset has "TrajectoryPlanner", which is
    EVA as published (Hansen et al. 2018), with `memory_weight=0.4`. On Atari, only the paper preset plans unless you
    name a planner or set it up.
    """

    name = "eva"
    defaults: ClassVar[dict[str, Any]] = {"planner": "auto"}
