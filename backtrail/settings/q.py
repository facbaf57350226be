"""Settings and presets of the Q-agents."""

from dataclasses import dataclass
from typing import Any, Literal

from backtrail.base.errors import UsageError
from backtrail.explorers import EpsilonZGreedy, LinearDecayEpsilonGreedy, PerEnvEpsilonGreedy
from backtrail.schedules import Schedule
from backtrail.settings.common import SCREEN_PRESETS, Family, ReplaySettings
from backtrail.settings.fields import Settings, setting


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
    skip: bool = setting(True, "Add the core's input to its output.")


GRAPH_SETTINGS = ("backups", "teach", "doubt", "min_repeats", "min_tries")
TRAJECTORY_SETTINGS = ("interval", "trajectories", "length", "neighbours", "buffer_size", "values", "key_size")


@dataclass(frozen=True, kw_only=True)
class Planning(Settings):
    """EVA, where `memory_weight` is above 0. From `interval` to `key_size`, they are for the trajectories method."""

    method: Literal["trajectories", "graph"] = setting(
        "trajectories", "Plan along the nearest trajectories, as published, or on a graph that joins equal states."
    )
    backups: int = setting(100, "Graph: edges that are backed up for each step.", low=0)
    teach: float = setting(1.0, "Graph: the planner's share of the targets, times memory_weight.", low=0, high=1)
    doubt: float = setting(0.2, "Graph: lower the value of an untried action by this share of its size.", low=0, high=1)
    min_repeats: float = setting(0.5, "Graph: rest while a smaller share of steps come to known states.", low=0, high=1)
    min_tries: int = setting(2, "Graph: teach only in states that have been left at least this often.", low=1)
    interval: int = setting(20, "An environment's own steps between plans.", low=1)
    trajectories: int = setting(10, "Remembered trajectories that each plan follows (M).", low=1)
    length: int = setting(50, "The most steps that a trajectory is followed for.", low=1)
    neighbours: int = setting(5, "Value-buffer rows that are averaged when acting (k).", low=1)
    buffer_size: int = setting(2000, "Rows in each environment's value buffer.", low=1)
    values: Literal["stored", "fresh"] = setting("stored", "Q along trajectories: from stored embeddings, or frames.")
    key_size: int | None = setting(64, "Search on this many random projections. None: whole embeddings.", low=1)
    saved_rows: int | None = setting(None, "Save only this many of the newest rows in memory.pt.", low=1)

    def unused(self) -> list[str]:
        """The other method's settings that are not at their defaults."""
        others = TRAJECTORY_SETTINGS if self.method == "graph" else GRAPH_SETTINGS
        return [name for name in others if getattr(self, name) != getattr(Planning(), name)]


@dataclass(frozen=True, kw_only=True)
class QSettings(ReplaySettings):
    double: bool = setting(False, "Double Q: the online network picks the bootstrap action.")
    dueling: bool = setting(False, "A dueling head.")
    prioritized: bool = setting(False, "Prioritized replay.")
    memory_weight: float | Schedule = setting(0.0, "EVA: the planner's share of the action values.", low=0, high=1)
    advantage_learning: float = setting(
        0.0, "The share of an action's gap that is taken off its target.", low=0, high=0.99
    )
    value_rescaling: bool = setting(False, "Learn R2D2's rescaled values h(Q).")
    noisy: bool = setting(False, "Noisy dense layers, which explore. They are off in greedy evaluation.")
    noisy_sigma: float = setting(0.5, "The noisy layers' first σ₀.", above=0)
    cvar: float = setting(1.0, "Act on the mean of this worst share of the returns. 1: of all.", above=0, high=1)
    replay_on_device: bool = setting(False, "Keep replay's observations on the GPU.")
    priorities: Priorities = Priorities()
    recurrence: Recurrence = Recurrence()
    planning: Planning = Planning()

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
        if self.memory_weight and (unused := self.planning.unused()):
            other = "trajectories" if self.planning.method == "graph" else "graph"
            raise UsageError(
                f"planning.{unused[0]} means nothing to planning.method={self.planning.method!r}. Leave it out, or "
                f"set planning.method={other!r}."
            )
        if self.recurrent and self.period > self.sequence_length:
            raise UsageError(
                f"recurrence.period ({self.period}) is longer than sequence_length ({self.sequence_length}), "
                "so some steps would never be trained on. Shorten the period."
            )


Layer = dict[str, Any]  # settings to lay over those so far; "model", "explorer" and parts may be among them

_QUICK: dict[Family, Layer] = {
    "screen": dict(
        explorer=LinearDecayEpsilonGreedy(1.0, 0.01, 20_000),
        lr=1.5e-3,
        dueling=True,
        prioritized=True,
        n_step=8,
        loss="squared",
        minibatch_size=64,
        update_interval=16,
        target_update_interval=1600,
        replay_start_size=2000,
        priorities=dict(normalize="mean"),
        optimization=dict(final_lr_ratio=0.2, lr_decay_steps=200_000),
    ),
    "grid": dict(
        explorer=LinearDecayEpsilonGreedy(1.0, 0.02, 100_000),
        lr=5e-4,
        dueling=True,
        n_step=3,
        minibatch_size=64,
        update_interval=16,
        target_update_interval=2000,
        replay_start_size=5000,
    ),
    "vector": dict(
        explorer=LinearDecayEpsilonGreedy(1.0, 0.05, 15_000),
        lr=1e-3,
        dueling=True,
        n_step=8,
        minibatch_size=128,
        update_interval=8,
        target_update_interval=400,
        replay_start_size=1000,
        optimization=dict(final_lr_ratio=0.05, lr_decay_steps=80_000),
    ),
}
# Where one random action can cost much, as in Taxi, long uncorrected returns do more harm than good.
_QUICK["table"] = dict(_QUICK["vector"], n_step=3, optimization=dict(final_lr_ratio=0.1, lr_decay_steps=100_000))
# Laid over the settings for screens, which alone are the light preset. An Atari action is worth little more than the
# next best, so advantage learning widens that gap until it stands out from the network's error.
_ATARI: Layer = dict(
    model="pooled",
    explorer=EpsilonZGreedy(1.0, 0.01, 12_000),
    lr=1e-3,
    n_step=3,
    advantage_learning=0.9,
    update_interval=8,
    target_update_interval=400,
    replay_capacity=500_000,
    optimization=dict(weight_decay=0.1, lr_decay_steps=None),
)
# Few Atari states repeat, so the graph is mostly single trajectories. A backup along one keeps its luck, and so gets
# only half of the target.
ATARI_PLANNING: Layer = dict(min_repeats=0.0, min_tries=1, teach=0.5)
_LONG: Layer = dict(replay_capacity=1_000_000, optimization=dict(lr_decay_steps=None))
_R2D2: Layer = dict(value_rescaling=True, priorities=dict(initial="acting"))
_QUICK_RECURRENT: dict[Family, Layer] = {
    "screen": dict(minibatch_size=16, update_interval=64),
    "grid": dict(minibatch_size=16, update_interval=64),
    "vector": dict(minibatch_size=16, update_interval=16, sequence_length=20, burn_in=4, n_step=3),
}
# A long horizon's noise drowns the small differences in value that a memory has to be learned from.
_QUICK_RECURRENT["table"] = dict(
    _QUICK_RECURRENT["vector"],
    gamma=0.95,
    lr=3e-3,
    n_step=1,
    hidden_size=64,
    optimization=dict(epsilon=1e-7, final_lr_ratio=0.2),
)

# Mnih et al. 2015, in the units of its released code: intervals count steps. Its ε of 0.01 is for a loss that is
# summed over the 32 samples, and ours is their mean.
_PAPER: Layer = dict(
    explorer=LinearDecayEpsilonGreedy(1.0, 0.1, 1_000_000),
    lr=2.5e-4,
    replay_capacity=1_000_000,
    replay_start_size=50_000,
    target_update_interval=10_000,
    optimization=dict(algorithm="rmsprop", epsilon=0.01 / 32**2, max_grad_norm=None),
    planning=dict(values="fresh", key_size=None),
)
# van Hasselt et al. 2016, the tuned version.
_PAPER_DOUBLE: Layer = dict(explorer=LinearDecayEpsilonGreedy(1.0, 0.01, 1_000_000), target_update_interval=30_000)
# Kapturowski et al. 2019. Its 256 actors ran beside the learner; here one update follows every 5,120 steps,
# which replays each step about once, and the target network is copied every 2,500 updates.
R2D2_TARGET_UPDATES = 2500
_PAPER_RECURRENT: Layer = dict(
    explorer=PerEnvEpsilonGreedy(0.4, 7.0),
    gamma=0.997,
    lr=1e-4,
    double=True,
    dueling=True,
    prioritized=True,
    n_step=5,
    loss="squared",
    clip_rewards=False,
    life_loss_terminal=False,
    minibatch_size=64,
    sequence_length=80,
    burn_in=40,
    update_interval=5120,
    target_update_interval=R2D2_TARGET_UPDATES * 5120,
    optimization=dict(algorithm="adam", epsilon=1e-3),
    priorities=dict(alpha=0.9, beta=0.6),
    recurrence=dict(period=40, skip=False),
)


def usual_planning_method(preset: str) -> str:
    return "trajectories" if preset == "paper" else "graph"


def planning_method(given: dict[str, Any], usual: str) -> str:
    """The method that is `given`, or the published one if a setting of that is, or else the `usual` one."""
    planning = given.get("planning")
    planning = planning.given() if isinstance(planning, Planning) else planning if isinstance(planning, dict) else {}
    return planning.get("method", "trajectories" if planning.keys() & TRAJECTORY_SETTINGS else usual)


def q_preset(
    preset: str, family: Family, recurrent: bool, double: bool, is_atari: bool, has_own_layers: bool
) -> list[Layer]:
    """C51, QR-DQN, IQN and Rainbow have layers of their own, which go over these."""
    layers: list[Layer] = [dict(read_as="auto", clip_rewards=is_atari, life_loss_terminal=is_atari)]
    if preset in SCREEN_PRESETS and family != "screen":
        raise UsageError(f"preset={preset!r} is for screens, such as Atari's. Use 'quick' or 'paper'.")
    if preset != "paper":
        layers.append(_QUICK[family])
        if recurrent:
            layers += [_R2D2, _QUICK_RECURRENT[family]]
        elif is_atari and preset != "light" and not has_own_layers:
            layers.append(_ATARI)
        return [*layers, _LONG] if preset == "long" else layers
    layers += [_PAPER, {"model": "nature" if family == "screen" else "small"}]
    if recurrent:
        return [*layers, _R2D2, _PAPER_RECURRENT]
    return [*layers, _PAPER_DOUBLE] if double and not has_own_layers else layers
