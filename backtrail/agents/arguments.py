"""Reading an agent's arguments: its parts, its explorer, and what its spaces and its model say of the task."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gymnasium.spaces import Discrete
from torch import nn

from backtrail import explorers
from backtrail.base.actions import ActionLayout
from backtrail.base.errors import UsageError, did_you_mean
from backtrail.base.observations import ObservationLayout
from backtrail.base.spaces import is_atari_screen
from backtrail.base.text import MissingPart, describe, missing_parts_error, parse
from backtrail.compat.pfrl import PfrlExplorer, is_pfrl_recurrent, noisy_layers
from backtrail.explorers import Explorer
from backtrail.nn.custom import Torso
from backtrail.nn.torsos import SMALL_FROM, width_of_images
from backtrail.parts import BUILT_IN, Head, Part, Planner
from backtrail.settings.common import LISTS_OF_PARTS, PARTS, AgentSettings, Family
from backtrail.settings.resolution import Task

Model = str | nn.Module | Torso
OnePart = str | Part | Callable[..., object] | None
SomeParts = OnePart | Sequence[OnePart]

GPU_FROM_WIDTH = 512


def task_of(observation_space: Any, action_space: Any, arguments: Mapping[str, Any]) -> Task:
    if isinstance(observation_space, dict):
        return Task("team")
    read_as = AgentSettings(**{name: x for name, x in arguments.items() if name == "read_as"}).read_as
    layout, model = ObservationLayout(observation_space, read_as=read_as), arguments.get("model")
    width, is_table = width_of_images(layout), all(leaf.kind == "category" for leaf in layout.leaves)
    family: Family = "table" if is_table else "screen" if width >= SMALL_FROM else "grid" if width else "vector"
    actions, is_atari = ActionLayout(action_space), family == "screen" and is_atari_screen(observation_space)
    combinations = actions.combinations if len(actions.sizes) > 1 else 0
    task = Task(family, is_atari, not actions.choices, combinations, len(actions.numbers))
    task = task._replace(is_one_choice=isinstance(action_space, Discrete))
    if not isinstance(model, nn.Module):
        return task._replace(own_model="torso") if isinstance(model, Torso) else task
    return task._replace(
        own_model="network",
        model_has_state=is_pfrl_recurrent(model) or getattr(model, "state_size", 0) > 0,
        model_has_noise=bool(noisy_layers(model)),
        model_episode_steps=getattr(model, "max_episode_steps", None),
    )


def is_worth_a_gpu(task: Task, settings: AgentSettings, model: object) -> bool:
    """Whether the network is likely to be faster there, or the user has put it or replay there."""
    if task.family == "screen" or model in ("nature", "impala") or getattr(settings, "replay_on_device", False):
        return True
    if isinstance(own := model.module if isinstance(model, Torso) else model, nn.Module):
        weights = list(own.parameters())
        return any(p.is_cuda for p in weights) or sum(p.numel() for p in weights) >= GPU_FROM_WIDTH**2
    return (settings.hidden_size or 0) >= GPU_FROM_WIDTH


def with_parts_read(arguments: Mapping[str, Any], kinds: Sequence[str], agent: str) -> dict[str, Any]:
    """The arguments, with each part that was given as text made."""
    if refused := [kind for kind in PARTS if kind in arguments and kind not in kinds]:
        raise UsageError(f"{agent} takes no {refused[0]}. Its parts are {', '.join(kinds)}.")
    found = {kind: read_parts(kind, arguments[kind]) for kind in kinds if kind in arguments}
    return {**arguments, **{kind: x if kind in LISTS_OF_PARTS else [*x, "none"][0] for kind, x in found.items()}}


def read_parts(kind: str, given: object) -> list[Any]:
    """The parts that an argument gives: an instance or text, or a list of those. "none" gives none."""
    if isinstance(given, list | tuple) and kind not in LISTS_OF_PARTS:
        raise UsageError(f"{kind} takes one part, not a list. Give it alone.")
    items = given if isinstance(given, list | tuple) else [given]
    return [_read_part(kind, x) for x in items if x is not None and not (isinstance(x, str) and x.lower() == "none")]


def _read_part(kind: str, item: Any) -> Any:
    if kind == "planner" and item == "auto":
        return item
    built_in = {cls.__name__: cls for cls in BUILT_IN[kind]}
    if type(item) in built_in.values():  # a copy, so that agents can share one
        item = describe(item, built_in)
    part = parse(item, built_in, kind) if isinstance(item, str) else item
    if isinstance(part, MissingPart):
        if kind == "head":
            raise missing_parts_error([part])
        return part
    of_another_kind = any(isinstance(part, some) for other, some in BUILT_IN.items() if other != kind)
    base = {"head": Head, "planner": Planner}.get(kind)
    if of_another_kind or not (isinstance(part, base) if base else callable(part) and not isinstance(part, type)):
        example = f"such as bt.parts.{[*built_in][-1]}(...)" if built_in else "or a function"
        raise UsageError(f"{kind} must be an instance of a {kind} part, {example}, not {part!r}.")
    if kind == "planner" and hasattr(part, "targets"):
        raise UsageError("A planner's `targets` is never called. Give its values to the learner with target= instead.")
    interval = getattr(part, "interval", None)
    if kind == "periodic" and not (isinstance(interval, int) and interval > 0):
        raise UsageError(f"A periodic part needs an `interval` of at least 1 step, but {part!r} has {interval}.")
    return part


def planners_in_use(chosen: list[Any], settings: Any) -> list[Any]:
    """With no `memory_weight` there is none. One that is in use cannot be done without, even to act."""
    if settings.memory_weight and isinstance(chosen[0], MissingPart):
        raise missing_parts_error(chosen)
    if gone := [name for name in ("share", "targets") for planner in chosen if callable(getattr(planner, name, None))]:
        raise UsageError(f"A planner's `{gone[0]}` is never called. Remove it, and see bt.parts.Arbiter.")
    return chosen if settings.memory_weight else []


def as_explorer(explorer: object, continuous: bool | None = False) -> Explorer:
    """`continuous` is None where either kind will do."""
    if isinstance(explorer, str):
        explorer = parse(explorer, explorers.BUILT_IN, "explorer")
    if not isinstance(explorer, Explorer):
        if isinstance(explorer, type) or not hasattr(explorer, "select_action"):
            raise UsageError(f"explorer must be an instance from bt.explorers or pfrl.explorers, not {explorer!r}.")
        explorer = PfrlExplorer(explorer)
    if continuous not in (None, explorer.continuous):
        kind, example = ("continuous", "AdditiveGaussian") if continuous else ("discrete", "ConstantEpsilonGreedy")
        raise UsageError(f"{type(explorer).__name__} cannot explore {kind} actions. Use {example}, for one.")
    return explorer


def require_choice(name: str, value: object, choices: Iterable[str], otherwise: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise UsageError(
            f"{name} must be one of {listed}{otherwise}, not {value!r}.{did_you_mean(str(value), choices)}"
        )
