"""The settings of the Q-agents."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from backtrail.base.errors import UsageError
from backtrail.schedules import Schedule
from backtrail.settings.common import PARTS, ReplaySettings, joint_actions_setting
from backtrail.settings.fields import Settings, setting
from backtrail.settings.planning import Planning


@dataclass(frozen=True, kw_only=True)
class Priorities(Settings):
    """Prioritized replay, where `prioritized` is on."""

    alpha: float = setting(0.6, "Priority exponent. 0 samples uniformly.", low=0, high=1)
    beta: float | Schedule = setting(0.4, "Importance-weight exponent.", low=0, high=1)
    eta: float = setting(0.9, "A window's priority is eta * max + (1 - eta) * mean of its errors.", low=0, high=1)
    epsilon: float = setting(1e-3, "Added to each priority, so that nothing is never sampled.", above=0)
    source: Literal["td", "absolute_reward"] = setting("td", "TD error, or the n-step return of absolute rewards.")
    initial: Literal["max", "acting"] = setting("max", "A new window's priority: the highest, or from acting's Q.")
    normalize: Literal["max", "mean"] = setting("max", "Which importance weight of a batch is scaled to 1.")


@dataclass(frozen=True, kw_only=True)
class Recurrence(Settings):
    """The core's wiring and the spacing of windows, where `recurrent` is on."""

    period: int | None = setting(None, "Steps between the starts of windows. None is sequence_length.", low=1)
    previous_inputs: bool = setting(True, "Feed the core the previous action and reward.")
    skip: bool = setting(True, "Pass the core's input on with its output.")
    hidden_layer: bool = setting(False, "Put a dense layer between the core and the head.")


@dataclass(frozen=True, kw_only=True)
class QSettings(ReplaySettings):
    part_kinds: ClassVar[tuple[str, ...]] = tuple(PARTS)

    double: bool = setting(False, "Double Q: the online network picks the bootstrap action.")
    dueling: bool = setting(False, "A dueling head.")
    prioritized: bool = setting(False, "Prioritized replay.")
    memory_weight: float | Schedule = setting(0.0, "EVA: the planner's share of the action values.", low=0, high=1)
    advantage_learning: float = setting(
        0.0, "The share of an action's gap that is taken off its target.", low=0, high=0.99
    )
    joint_actions: int = joint_actions_setting()
    value_rescaling: bool = setting(False, "Learn R2D2's rescaled values h(Q).")
    noisy: bool = setting(False, "Noisy dense layers, which explore. They are off in greedy evaluation.")
    noisy_sigma: float = setting(0.5, "The noisy layers' first σ₀.", above=0)
    cvar: float = setting(1.0, "Act on the mean of this worst share of returns. 1 is neutral.", above=0, high=1)
    replay_on_device: bool = setting(False, "Keep replay's observations on the GPU.", role="incidental")
    priorities: Priorities = Priorities()
    recurrence: Recurrence = Recurrence()
    planning: Planning = Planning()  # noqa: RUF009

    @property
    def notes_acting_values(self) -> bool:
        """Whether a window's first priority comes from the values seen while acting."""
        return self.prioritized and self.priorities.source == "td" and self.priorities.initial == "acting"

    @property
    def period(self) -> int:
        return self.recurrence.period or self.sequence_length

    def check(self) -> None:
        super().check()
        if self.cvar < 1 and self.memory_weight:
            raise UsageError("The planner backs up expected values, which have no CVaR. Set cvar=1 or memory_weight=0.")
        if self.recurrent and self.period > self.sequence_length:
            raise UsageError(
                f"recurrence.period ({self.period}) is longer than sequence_length ({self.sequence_length}), "
                "so some steps would never be trained on. Shorten the period."
            )
