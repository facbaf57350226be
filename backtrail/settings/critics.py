"""The settings of SAC and TD3."""

from dataclasses import dataclass
from typing import ClassVar

from backtrail.base.errors import UsageError
from backtrail.settings.common import ReplaySettings, joint_actions_setting
from backtrail.settings.fields import setting
from backtrail.settings.q import Priorities
from backtrail.settings.resolution import Initialization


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
    policy_delay: int = setting(1, "Updates of the critics for each update of the policy.", low=1)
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
    batch_norm: bool = setting(False, "Batch normalisation in the critics, as in CrossQ, and LayerNorm in the policy.")
    initial_temperature: float = setting(0.1, "The first α, in the units of reward that are learned in.", above=0)
    learn_temperature: bool = setting(True, "Adjust α so that the policy's entropy nears entropy_target.")
    entropy_target: float | None = setting(
        None, "In nats. None: it follows from entropy_per_dimension and entropy_share."
    )
    entropy_per_dimension: float = setting(
        -1.0, "Continuous actions: the entropy target for each number, in nats. At most log 2.", high=0.69
    )
    entropy_share: float = setting(
        0.3, "Discrete actions: the entropy target, as a share of a uniform legal choice's.", above=0, high=1
    )

    @property
    def needs_target_network(self) -> bool:
        """Not if it is copied whole before every update."""
        return self.soft_update_tau < 1 or self.target_update_interval > self.update_interval

    def check(self) -> None:
        super().check()
        if self.batch_norm and self.layer_norm:
            raise UsageError("The critics have batch_norm or layer_norm, and not both. Switch one off.")
        if self.batch_norm and self.minibatch_size == 1:
            raise UsageError("batch_norm needs a minibatch_size above 1. Raise that, or set batch_norm=False.")
        if self.entropy_target is not None and not self.learn_temperature:
            raise UsageError("entropy_target needs learn_temperature=True. Leave one of them out.")
        follows = self.learn_temperature and self.entropy_target is None
        for name in ("entropy_share", "entropy_per_dimension"):
            if getattr(self, name) != getattr(SacSettings, name) and not follows:
                raise UsageError(f"{name} needs learn_temperature=True, and no entropy_target. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class Td3Settings(CriticSettings):
    policy_delay: int = setting(2, "Updates of the critics for each update of the policy.", low=1)
    target_noise: float = setting(0.2, "Deviation of the noise on a target's action, where the bounds are ±1.", low=0)
    target_noise_clip: float = setting(0.5, "The most that this noise can be.", low=0)
    saturation_penalty: float = setting(1e-3, "Weight of the policy's squared output before tanh in its loss.", low=0)
