"""When updates and target syncs fall."""

import bisect
from collections.abc import Callable

from backtrail.settings.common import ReplaySettings


def due(settings: ReplaySettings, t: int, steps: int, ranks: int) -> tuple[range, range]:
    """The step counts in the next `steps` steps at which to update, and those at which to sync."""
    updates, syncs = (
        range((t // interval + 1) * interval, t + steps + 1, interval)
        for interval in (settings.update_interval * ranks, settings.target_update_interval)
    )
    return updates, syncs


def in_order(updates: range, syncs: range, update: Callable[[range], None], sync: Callable[[], None]) -> None:
    """A sync comes before the update of the same step, as in PFRL."""
    for t in syncs:
        before = bisect.bisect_left(updates, t)
        update(updates[:before])
        updates = updates[before:]
        sync()
    update(updates)
