"""From named tables of defaults, and what the user gave, to an agent's settings. All of it is pure."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from backtrail.base.actions import MOST_COMBINATIONS
from backtrail.base.errors import UsageError
from backtrail.settings.common import JOINT_ACTIONS, PARTS, AgentSettings, Family, ReplaySettings
from backtrail.settings.fields import leaves, nested

CHOICES = ("model", "explorer", "optimizer", "lr_scheduler", *PARTS)  # the arguments that are not settings
GIVEN, DEFAULT = "given", "default"


class Table(NamedTuple):
    """Defaults with a `name`. A group's settings have dotted keys."""

    name: str
    values: Mapping[str, Any]


class Task(NamedTuple):
    """All that tables are chosen by, apart from the arguments: what the spaces are, and what the user's model is."""

    family: Family
    is_atari: bool = False
    continuous: bool = False
    combinations: int = 0  # of the discrete actions, where they have several values
    dimensions: int = 0  # of the continuous actions
    is_one_choice: bool = False  # whether the action space is Discrete
    own_model: Literal["torso", "network"] | None = None
    model_has_state: bool = False
    model_has_noise: bool = False
    model_episode_steps: int | None = None  # if it wants whole episodes, as an encoder-decoder does


@dataclasses.dataclass(frozen=True)
class Resolved:
    """`choices` has the model, the explorer and the parts. `origins` names the table that each value came from."""

    settings: Any
    choices: Mapping[str, Any]
    origins: Mapping[str, str]

    def lines(self) -> Iterator[tuple[str, Any, str]]:
        """Each name, its value and its origin."""
        for name, value in {**self.choices, **dict(leaves(self.settings.as_json()))}.items():
            yield name, value, self.origins.get(name, DEFAULT)

    def consequences(self) -> list[str]:
        """The defaults that follow from another argument, in words."""
        return [f"{name}={value} {origin}" for name, value, origin in self.lines() if origin.startswith("with ")]


Initialization = Literal["pytorch", "orthogonal", "unit_rows", "glorot", "he"]
Rules = Callable[[Resolved], Iterable[Table]]
ATARI_RULES = Table("atari", {"clip_rewards": True, "life_loss_terminal": True})
# Whole episodes lie end to end in a batch, so a gradient reaches from any step back to its episode's start.
ON_A_TAPE = {"sequence_length": 2048, "burn_in": 0, "tape_length": 512, "minibatch_size": 4}
IN_WINDOWS = {"sequence_length": 16, "tape_length": None, "minibatch_size": 32}
PUBLISHED = {"normalize_observations": False, "normalize_returns": False, "small_outputs": False}


def resolve(kind: type[AgentSettings], tables: Iterable[Table], given: Mapping[str, Any], *rules: Rules) -> Resolved:
    """Each table goes over those before it, and what is `given` over all.

    `rules` give the defaults that depend on other settings, as further tables that are named "with" their reason.
    """
    tables, last = list(tables), Table(GIVEN, dict(leaves(given)))
    found = _laid(kind, [*tables, last])
    for rule in (*rules, _common_rules):
        tables += rule(found)
        found = _laid(kind, [*tables, last])
    found.settings.check()
    return found


def own_model_tables(task: Task, given: Mapping[str, Any]) -> Iterator[Table]:
    """Your own module gets observations as they are, and your whole network's outputs are taken as they are."""
    if task.own_model:
        yield Table("with your own model", {"normalize_observations": False})
    if task.own_model == "network":
        has_state = task.model_has_state
        if given.get("recurrent", has_state) != has_state:
            fix = "Leave recurrent out." if has_state else "Pass model=bt.nn.Torso(module), or give it a state_size."
            raise UsageError(f"recurrent={not has_state}, but your model has {'a' if has_state else 'no'} state. {fix}")
        yield Table("with your own whole network", {"recurrent": has_state})
        if JOINT_ACTIONS < task.combinations <= MOST_COMBINATIONS:  # it has an output for each, unless told otherwise
            yield Table("with your own whole network", {"joint_actions": MOST_COMBINATIONS})
        if not task.model_episode_steps:
            yield Table("with your own whole network", {"normalize_returns": False})


def hindsight_tables(task: Task, given: Mapping[str, Any]) -> Iterator[Table]:
    """Later steps were chosen for another goal, so returns are short. Each new step takes two rows of replay."""
    if "Hindsight" in map(name_of, given.get("relabel", ())):
        room = {"replay_capacity": 1_000_000} if task.family in ("vector", "table") else {}
        yield Table("with Hindsight", {"gamma": 0.95, "n_step": 1, **room})


def name_of(part: object) -> str:
    """The class name of a part, or of its text. It is "none" where there is no part."""
    return "none" if part is None else part.partition("(")[0] if isinstance(part, str) else type(part).__name__


def is_prioritized(sampler: object) -> bool:
    """Of a sampler, or of its text."""
    return getattr(sampler, "is_prioritized", name_of(sampler) == "Prioritized")


def _common_rules(found: Resolved) -> Iterator[Table]:
    settings = found.settings
    if callable(settings.lr):
        yield Table("with a schedule for lr", {"optimization.final_lr_ratio": 1.0})
    if (algorithm := settings.optimization.algorithm) not in ("adam", "soap"):
        yield Table(f"with {algorithm}", {"optimization.weight_decay": 0.0, "optimization.momentum": 0.9})
    if name_of(found.choices.get("reward")) != "none":
        yield Table("with a reward part", {"clip_rewards": False})
    if isinstance(settings, ReplaySettings) and settings.tape_length:
        if settings.burn_in or settings.period != settings.sequence_length:
            yield Table("with burn_in or overlapping windows", IN_WINDOWS)
        elif isinstance(found.choices["model"], Callable):  # type: ignore[arg-type]
            yield Table("with your own whole network", IN_WINDOWS)
    if isinstance(settings, ReplaySettings) and settings.replay_capacity < settings.replay_start_size:
        yield Table("with a small replay_capacity", {"replay_start_size": settings.replay_capacity})


def _laid(kind: type[AgentSettings], tables: list[Table]) -> Resolved:
    values: dict[str, Any] = {"model": "small"}
    defaults = dict(leaves(kind().as_json()))
    origins: dict[str, str] = {}
    for table in tables:
        for name, value in table.values.items():
            if table.name == GIVEN or values.get(name, defaults.get(name)) != value:
                values[name], origins[name] = value, table.name
    choices = {name: values.pop(name) for name in CHOICES if name in values}
    return Resolved(kind().updated(nested(values)), choices, origins)
