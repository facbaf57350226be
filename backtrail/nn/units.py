"""A network's units: the statistics of its inputs, and the size of the rewards that its values are counted in.

They are part of the network, so they are saved and exported with its weights. Only training measures them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backtrail.base.group import Group
from backtrail.nn.device import to_host
from backtrail.nn.sizes import Readings, RewardSizes, densest_quarter, reach_of

KNEE = 4.0  # in standard deviations, or in an image's ranges. Beyond it, an input grows only as a logarithm.
FAR = 8.0  # a plane whose range is within this factor of the usual one is left as it is
INHERITED = 20_000  # the most steps that another agent's statistics count as


class Scaling(nn.Module):
    """`(x − mean) · gain` for arrays of this `shape`, squashed beyond `limit`, so that no input can swamp the others.

    The result is in multiples of `unit`, which the layer after it divides by. `tail` weighs what lies beyond the limit.
    """

    mean: Tensor
    gain: Tensor
    limit: Tensor
    tail: Tensor

    def __init__(self, shape: tuple[int, ...], unit: float) -> None:
        super().__init__()
        self.unit = unit
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("gain", torch.ones(shape))
        self.register_buffer("limit", torch.tensor(KNEE * unit))
        self.register_buffer("tail", torch.tensor(unit))

    def squashed(self, z: Tensor) -> Tensor:
        near = z.clamp(-self.limit, self.limit)
        beyond = (z - near).clamp(-1e30, 1e30)  # the product with the gain may have overflowed
        return torch.addcmul(near, self.tail, (beyond if self.unit == 1 else beyond / self.unit).asinh())

    def unsquashed(self, z: Tensor) -> Tensor:
        near = z.clamp(-self.limit, self.limit)
        return torch.addcmul(near, self.tail, ((z - near) / self.unit).sinh())

    def set(self, **values: Any) -> None:
        for name, value in values.items():
            buffer = getattr(self, name)
            buffer.copy_(torch.as_tensor(value, dtype=torch.float32).reshape(buffer.shape))


class Standardiser(Scaling):
    """Gives each feature a mean of 0 and a deviation of 1. One that has been constant so far is only centred.

    float64 is centred before it is rounded. An infinite count of `readings` fixes the statistics.
    """

    remainder: Tensor  # of the mean, which float32 cannot hold

    def __init__(self, shape: tuple[int, ...], unit: float = 1.0) -> None:
        super().__init__(shape, unit)
        self.register_buffer("remainder", torch.zeros(shape))
        self.readings = Readings(math.prod(shape))

    def forward(self, x: Tensor) -> Tensor:
        z = (x - self.mean).float() - self.remainder if x.dtype == torch.float64 else x - self.mean
        return self.squashed(z * self.gain)

    @property
    def needs_float64(self) -> bool:
        """Whether rounding some feature to float32 would blur it by a hundredth of its deviation."""
        return bool(((self.mean * self.gain).abs() * torch.finfo(torch.float32).eps > 0.01 * self.unit).any())

    def measure(self, values: np.ndarray, group: Group, counted: np.ndarray | bool = True) -> None:
        """Take in every rank's `values` [B, *shape], where they are `counted`."""
        if np.isinf(self.readings.count).any():
            return
        rows = len(values), self.mean.numel()
        for some, where in group.gather((values.reshape(rows), np.broadcast_to(counted, values.shape).reshape(rows))):
            self.readings.add(some.astype(np.float64), where)
        centre, scale = self.readings.centre_and_scale(self.unit)
        resolution = 1e-13 if values.dtype == np.float64 else 1e-7  # a feature that varies by less is constant
        varies = scale > np.maximum(resolution * np.abs(centre), 1e-30)
        mean = centre.astype(np.float32)
        self.set(mean=mean, remainder=centre - mean, gain=self.unit / np.where(varies, scale, self.unit))


class PixelRange(Scaling):
    """Brings each of an image's `planes` to [0, `unit`], if its values are far from that.

    The data decide, because spaces often state no bounds, or 0 to 255 for a map of 0s and 1s. Planes that are known to
    be `alike` share a range.
    """

    count: Tensor
    is_needed: bool

    def __init__(self, planes: int, unit: float, alike: bool = False) -> None:
        super().__init__((planes, 1, 1), unit)
        self.alike = alike
        self.register_buffer("count", torch.tensor(0.0))
        self.register_load_state_dict_post_hook(PixelRange.read_buffers)
        self.set(limit=math.inf)

    def set(self, **values: Any) -> None:
        super().set(**values)
        self.read_buffers()

    def read_buffers(self, incompatible_keys: object = None) -> None:
        """So that asking never waits for a GPU."""
        self.is_needed = bool(self.mean.any() or (self.gain != 1).any() or self.limit < math.inf)

    def measure(self, frames: np.ndarray, group: Group) -> None:
        """A plane that already comes out near the usual range keeps its scaling. An infinite `count` fixes all."""
        if self.count.isinf():
            return
        ends = np.array(group.gather([self._ends(plane) for plane in frames.swapaxes(0, 1)]))
        over, unit = (0, 1) if self.alike else 0, self.unit
        (least, low), (high, most) = ends[..., :2].min(over).T, ends[..., 2:].max(over).T
        mean, gain = to_host(self.mean).ravel(), to_host(self.gain).ravel()
        varies, has_wild = np.broadcast_to(high > low, gain.shape), np.any((least < low) | (most > high))

        def is_near(mean: Any, gain: Any) -> np.ndarray:
            span = np.where(varies, (high - low) * gain / unit, 1)
            return (span >= 1 / FAR) & (span <= FAR) & (np.abs(low - mean) * gain / unit <= FAR * span)

        is_kept, is_plain = is_near(mean, gain), is_near(0, 1)
        if has_wild or not is_kept.all():
            mean = np.select([is_kept, is_plain], [mean, 0], low)
            gain = np.select([is_kept, is_plain], [gain, 1], unit / np.where(varies, high - low, unit))
            gain[~varies] = gain.max(where=varies, initial=1)  # what a blank plane may show later must not vanish
            is_needed = has_wild or mean.any() or (gain != 1).any()
            self.set(mean=mean, gain=gain, limit=KNEE * unit if is_needed else math.inf, tail=unit)
        self.set(count=len(frames))

    def _ends(self, plane: np.ndarray) -> list[float]:
        """The least value, the least and the most that are not wild, and the most."""
        usual = plane
        if plane.dtype.kind == "f" and float(plane.max()) - float(plane.min()) > FAR * self.unit:
            middle, width = densest_quarter(np.sort(plane.astype(np.float64), None)[:, None], np.zeros(1))
            usual = plane[np.abs(plane - middle) <= reach_of(width, self.unit)]
        return [float(x) for x in (plane.min(), usual.min(), usual.max(), plane.max())]


class Units(nn.Module):
    """`inputs` standardise some arrays of an observation, by name. A single agent's are named by their place in it.

    If it `scales_returns`, the network's values count in units of `reward_scale`: the usual size of the rewards so far
    that were not 0. That is 1 for rewards of ±1 however sparse they are, and 1 until there has been any.
    """

    rewards: Tensor  # their scale, and how many it was measured on. An infinite count fixes it.

    def __init__(self, inputs: Mapping[str, Standardiser] | None = None, scales_returns: bool = False) -> None:
        super().__init__()
        self.inputs: Any = nn.ModuleDict(inputs)
        self.images: Any = nn.ModuleDict()  # a `PixelRange` for each, which its `Pixels` applies
        self.scales_returns = scales_returns
        self.loaded_gap_share: float | None = None  # the `advantage_learning` of loaded weights, until they train on
        self._on_host = np.array([1.0, 0.0])  # the buffer's, so that reading them never waits for a GPU
        if scales_returns:
            self.reward_sizes = RewardSizes()
            self.register_buffer("rewards", torch.tensor([1.0, 0.0]))
            self.register_load_state_dict_post_hook(_read_rewards)

    @property
    def reward_scale(self) -> float:
        return self._on_host.item(0)

    @property
    def reward_count(self) -> float:
        return self._on_host.item(1)

    def forward(self, obs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple([self.standardised(str(place), x) for place, x in enumerate(obs)]) if self.inputs else obs

    def standardised(self, name: str, x: Tensor) -> Tensor:
        return self.inputs[name](x) if name in self.inputs else x

    def scaled(self, reward: Tensor) -> Tensor:
        """Rewards as an input of the network."""
        return reward / self.rewards[0] if self.scales_returns else reward

    def scale_for(self, values: object) -> Any:
        """`reward_scale`, to compute with these values. For a tensor it is the buffer, which a trace follows."""
        if not self.scales_returns:
            return 1.0
        return self.rewards[0] if isinstance(values, Tensor) and values.device == self.rewards.device else self._scale()

    def _scale(self) -> float:
        """Apart from `scale_for`, so that a trace does not take it for something that it has read."""
        return self.reward_scale

    def measure_rewards(self, rewards: np.ndarray, group: Group) -> None:
        if not self.scales_returns or math.isinf(self.reward_count):
            return
        if len(paid := np.concatenate(group.gather(rewards[rewards != 0]))):
            self.reward_sizes.add(paid)
            found = torch.tensor([max(self.reward_sizes.scale(), 1e-30), self.reward_sizes.count], dtype=torch.float32)
            self.rewards.copy_(found)
            self._on_host[:] = found.tolist()

    def inherit(self, frozen: bool) -> None:
        """These came with another agent's weights. They follow a new task in time, unless the weights are `frozen`."""
        for standardiser in self.inputs.values():
            count = standardiser.readings.count
            count[np.isfinite(count) & (count > INHERITED)] = INHERITED
            if frozen and count.any():
                count[:] = math.inf
        if self.scales_returns:
            self.reward_sizes.table /= max(self.reward_sizes.count / INHERITED, 1)


def _read_rewards(units: Units, incompatible_keys: object) -> None:
    units._on_host[:] = units.rewards.tolist()
