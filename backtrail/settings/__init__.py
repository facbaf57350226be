"""Every setting and its range. Nothing here imports torch, so `backtrail --help` is quick."""

from backtrail.settings.common import Optimization
from backtrail.settings.q import Planning, Priorities, Recurrence

__all__ = ["Optimization", "Planning", "Priorities", "Recurrence"]
