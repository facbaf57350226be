"""Every setting and its range. Nothing here imports torch, so `backtrail --help` is quick."""

from backtrail.settings.common import Optimization
from backtrail.settings.planning import Planning
from backtrail.settings.q import Priorities, Recurrence

__all__ = ["Optimization", "Planning", "Priorities", "Recurrence"]
