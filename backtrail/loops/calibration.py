"""Measuring what a network needs to know of its data: its units, and the range and background of its frames."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from backtrail.base.group import Group
from backtrail.base.state import Stateful
from backtrail.nn.device import to_host
from backtrail.nn.network import Network
from backtrail.nn.pixels import Sceneries
from backtrail.nn.torsos import pixel_inputs
from backtrail.replay.replay import Replay

FRAMES = 255  # the most that a background is taken from
ROWS = 4096  # observations that are read at once
INTERVAL = 256  # steps between measurements of the units, once there have been as many
SCENERY_INTERVAL, RECENT = 2048, 8192  # steps between looks for new sceneries, and how far back each goes
SURPRISE = 30  # a reward of so many times the usual size is measured before it is learned from


class ReplayUnits(Stateful):
    """Keeps a network's units up to date with the steps in replay. Each step is measured once."""

    state_fields = ("measured", "due")

    def __init__(self, network: Network) -> None:
        self.network, self.units = network, network.units
        self.measured: np.ndarray | None = None  # each lane's first id that is not yet measured
        self.due = 0

    def attach(self, replay: Replay) -> None:
        self.measured, self.due = replay.store.lane_ids.copy(), 0

    def is_due(self, t: int, reward: np.ndarray, group: Group) -> bool:
        """Ranks measure together, so they go by the time alone."""
        if t >= self.due or group.size > 1 or not self.units.scales_returns or not reward.any():
            return t >= self.due
        return bool(np.abs(reward).max() > SURPRISE * self.units.reward_sizes.root_mean_square)

    def measure(self, replay: Replay, t: int, group: Group) -> None:
        store = replay.store
        first = store.oldest_id() if self.measured is None else np.maximum(self.measured, store.oldest_id())
        slots = replay.windows.between(first, store.newest - store.lanes) % store.size
        slots = slots[store.has_action[slots]]
        self.measured, self.due = np.maximum(store.newest, first), t + min(t, INTERVAL)
        self.units.measure_rewards(store.reward[slots], group)
        state = store.columns.get("state")
        for some in pieces(slots, group) if self.units.inputs else ():
            obs = [to_host(x) for x in store.read(some)]
            self.network.measure_inputs(obs, group, None if state is None else state[some])


def measure_background(
    networks: Sequence[Network], rows: np.ndarray, read: Callable[..., Any], group: Group, is_new: bool
) -> None:
    """From the observations that `read` gives at some of `rows`, if it has not been measured.

    An agent that `is_new` checks what it has, as that may be from its first frames, or from another agent's task.
    """
    frames = functools.cache(lambda: [to_host(x) for x in read(spread(rows, FRAMES))])
    for place, one in networks[0].units.images.items():  # which the networks share
        if is_new or not one.count:
            one.measure(frames()[int(place)], group)
    for place, pixels in (item for network in networks for item in pixel_inputs(network).items()):
        if pixels.centred and (is_new or not pixels.calibrated):
            pixels.calibrate(torch.from_numpy(frames()[place]).float())
            group.average([*pixels.state_dict().values()])


def add_sceneries(networks: Sequence[Network], rows: np.ndarray, read: Callable[..., Any], group: Group) -> None:
    """Those that the observations at `rows` show. Every rank goes by the same frames, and so adds the same."""
    for place, pixels in pixel_inputs(networks[0]).items():
        if isinstance(pixels, Sceneries):
            frames = to_host(read(spread(rows, max(FRAMES // group.size, 1)))[place])
            pixels.add_sceneries(torch.from_numpy(np.concatenate(group.gather(frames))))
            for other in networks[1:]:
                pixel_inputs(other)[place].load_state_dict(pixels.state_dict())


def guess_background(network: Network, obs: Sequence[np.ndarray], group: Group) -> None:
    """Where nothing has been measured, go by these few observations until `measure_background` is next called."""
    guessed = [pixels for pixels in pixel_inputs(network).values() if pixels.centred and not pixels.calibrated]
    measure_background([network], np.arange(len(obs[0])), lambda rows: [x[rows] for x in obs], group, is_new=False)
    for pixels in guessed:
        pixels.calibrated.zero_()


def pieces(rows: np.ndarray, group: Group) -> list[np.ndarray]:
    """Parts of `rows` that can be read at once. Every rank has as many."""
    return np.array_split(rows, max(*group.gather(math.ceil(len(rows) / ROWS)), 1))


def spread(rows: np.ndarray, most: int) -> np.ndarray:
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]
