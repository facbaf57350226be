"""The settings of REINFORCE, A2C and PPO."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from backtrail.base.errors import UsageError
from backtrail.schedules import Schedule
from backtrail.settings.common import AgentSettings, joint_actions_setting
from backtrail.settings.fields import setting
from backtrail.settings.resolution import (
    Initialization,
)


@dataclass(frozen=True, kw_only=True)
class PolicySettings(AgentSettings):
    part_kinds: ClassVar[tuple[str, ...]] = ("augment", *AgentSettings.part_kinds)

    normalize_advantages: bool = setting(True, "Centre each batch's advantages, and scale them to unit size.")
    beta: float | Schedule = setting(0.01, "Weight of the entropy bonus.", low=0)
    initialization: Initialization = setting("pytorch", "How the built-in layers' first weights are drawn.")
    joint_actions: int = joint_actions_setting()
    unbounded_from: float = setting(1e30, "A bound of a Box of actions that is this large counts as none.", above=0)


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(PolicySettings):
    reward_to_go: bool = setting(True, "Weigh each action by the rewards after it, not by its whole episode's.")
    baseline: Literal["none", "mean", "learned"] = setting("learned", "What is subtracted from the returns.")
    baseline_weight: float = setting(0.5, "Weight of the learned baseline's loss.", low=0)
    episodes_per_update: int = setting(
        4, "Episodes that end between updates, rounded up to the same number in each environment.", low=1
    )
    whole_episodes: bool = setting(False, "Drop the episodes that an update would cut, and do not bootstrap them.")
    bootstrap: bool = setting(True, "Let the learned baseline stand for the rest of a truncated or cut episode.")
    max_rollout_steps: int = setting(1000, "Treat an episode as truncated after each so many steps.", low=1)
    backprop_steps: int = setting(
        256, "Steps of a rollout in one backward pass. Recurrent gradients stop there.", low=1
    )

    @property
    def can_bootstrap(self) -> bool:
        return self.bootstrap and self.baseline == "learned" and self.reward_to_go

    def check(self) -> None:
        super().check()
        if not (self.whole_episodes or self.can_bootstrap):
            raise UsageError(
                "whole_episodes=False needs reward_to_go, bootstrap and the learned baseline, to value an episode that "
                "is cut. Leave whole_episodes out."
            )


@dataclass(frozen=True, kw_only=True)
class A2cSettings(PolicySettings):
    update_interval: int = setting(80, "Environment steps in a rollout, summed over all environments.", low=1)
    gae_lambda: float = setting(0.95, "GAE's λ. 1 is the reward-to-go, and 0 the one-step TD error.", low=0, high=1)
    value_weight: float = setting(0.5, "Weight of the critic's squared error.", low=0)
    separate_critic: bool = setting(False, "Give the critic a dense torso of its own. Not with images or recurrence.")
    first_std: float = setting(0.6, "A Gaussian policy's first deviation, where a Box runs from −1 to 1.", above=0)
    sequence_length: int = setting(16, "Recurrent: the most steps in a window.", low=1)
    end_to_end: bool = setting(False, "Recurrent: lay windows end to end, with their steps from earlier rollouts.")


@dataclass(frozen=True, kw_only=True)
class PpoSettings(A2cSettings):
    update_interval: int = setting(1024, "Environment steps in a rollout, summed over all environments.", low=1)
    epochs: int = setting(4, "Passes over each rollout.", low=1, high=10_000)
    minibatch_size: int = setting(256, "Steps in a gradient step, to the nearest even split of a rollout.", low=1)
    clip_eps: float | Schedule = setting(0.2, "How far from 1 the probability ratio may go and still gain.", low=0)
    target_kl: float | Schedule | None = setting(
        None, "Scale the learning rate down while a rollout's approx_kl is above this. None: never.", above=0
    )
