"""The settings of SAC and TD3."""

from dataclasses import dataclass
from typing import ClassVar

from backtrail.base.errors import UsageError
from backtrail.settings.common import ReplaySettings, joint_actions_setting
from backtrail.settings.fields import setting
from backtrail.settings.q import Priorities
from backtrail.settings.resolution import (
    Initialization,
)


@dataclass(frozen=True, kw_only=True)
class CriticSettings(ReplaySettings):
    part_kinds: ClassVar[tuple[str, ...]] = ("augment", "relabel", *ReplaySettings.part_kinds)

    first_hidden_size: int | None = setting(
        None,
        "Width of the first hidden layer of the policy and each critic. None: hidden_size. 0: no layer.",
        low=0,
        high=1_000_000,
    )
    initialization: Initialization = setting("pytorch", "How the built-in layers' first weights are drawn.")
    layer_norm: bool = setting(True, "Put a LayerNorm in each hidden layer of the critics.")
    prioritized: bool = setting(False, "Prioritized replay.")
    replay_on_device: bool = setting(False, "Keep replay's observations on the GPU.", role="incidental")
    priorities: Priorities = Priorities()  # noqa: RUF009 (it is frozen)

    def check(self) -> None:
        super().check()
        if self.priorities.initial == "acting":
            raise UsageError("SAC and TD3 act without their critics. Set priorities.initial='max'.")


@dataclass(frozen=True, kw_only=True)
class SacSettings(CriticSettings):
    joint_actions: int = joint_actions_setting()
    initial_temperature: float = setting(0.1, "The first α, in the units of reward that are learned in.", above=0)
    learn_temperature: bool = setting(True, "Adjust α so that the policy's entropy nears entropy_target.")
    entropy_target: float | None = setting(
        None, "In nats. None: −1 for each dimension of a Box, and entropy_share for discrete actions."
    )
    entropy_share: float = setting(
        0.3, "Discrete actions: the entropy target, as a share of a uniform legal choice's.", above=0, high=1
    )

    def check(self) -> None:
        super().check()
        if self.entropy_target is not None and not self.learn_temperature:
            raise UsageError("entropy_target needs learn_temperature=True. Leave one of them out.")
        uses_share = self.learn_temperature and self.entropy_target is None
        if self.entropy_share != SacSettings.entropy_share and not uses_share:
            raise UsageError("entropy_share needs learn_temperature=True, and no entropy_target. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class Td3Settings(CriticSettings):
    policy_delay: int = setting(2, "Updates of the critics for each update of the policy.", low=1)
    target_noise: float = setting(0.2, "Deviation of the noise on a target's action, where the bounds are ±1.", low=0)
    target_noise_clip: float = setting(0.5, "The most that this noise can be.", low=0)
    saturation_penalty: float = setting(1e-3, "Weight of the policy's squared output before tanh in its loss.", low=0)
