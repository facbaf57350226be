"""Settings and presets of REINFORCE."""

from dataclasses import dataclass
from typing import Any, Literal

from backtrail.schedules import Schedule
from backtrail.settings.common import AgentSettings, Family
from backtrail.settings.fields import setting


@dataclass(frozen=True, kw_only=True)
class PolicySettings(AgentSettings):
    reward_to_go: bool = setting(True, "Weigh each action by the rewards after it, not by its whole episode's.")
    baseline: Literal["none", "mean", "learned"] = setting("learned", "What is subtracted from the returns.")
    normalize_advantages: bool = setting(True, "Scale each batch's advantages to unit size.")
    beta: float | Schedule = setting(0.01, "Weight of the entropy bonus.", low=0)
    baseline_weight: float = setting(0.5, "Weight of the learned baseline's loss.", low=0)
    episodes_per_update: int = setting(
        4, "Episodes in an update, rounded up to the same number from each environment.", low=1
    )
    max_rollout_steps: int = setting(1000, "Treat an episode as truncated after each so many steps.", low=1)
    backprop_steps: int = setting(
        256, "Steps of a rollout in one backward pass. Recurrent gradients stop there.", low=1
    )


# Once every episode succeeds, what is left of the gradient is noise. Normalised advantages, a tight clip and the
# baseline's loss each keep that noise at full size, and a core forgets what it has learned to carry.
_QUICK_RECURRENT = dict(lr=5e-4, normalize_advantages=False, baseline_weight=0.1, optimization=dict(max_grad_norm=10.0))


def policy_preset(preset: str, family: Family, continuous: bool, recurrent: bool = False) -> list[dict[str, Any]]:
    if preset == "paper":  # Williams 1992, with the reward-to-go and baseline of Sutton and Barto's section 13.4
        layer: dict[str, Any] = dict(normalize_advantages=False, beta=0.0, episodes_per_update=1, lr=1e-3)
        return [layer, dict(model="nature", clip_rewards=True, max_rollout_steps=5000) if family == "screen" else {}]
    if family == "screen":
        return [dict(lr=1e-3, clip_rewards=True, life_loss_terminal=True, backprop_steps=32, max_rollout_steps=5000)]
    optimization = dict(max_grad_norm=1.0, final_lr_ratio=0.2, lr_decay_steps=200_000)
    quick = dict(lr=3e-3, beta=0.0 if continuous else 0.01, optimization=optimization)
    return [quick, _QUICK_RECURRENT] if recurrent else [quick]
