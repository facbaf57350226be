"""From a Q-agent's arguments and its preset to its settings and parts."""

from typing import Any, NamedTuple

import torch
from gymnasium import spaces

from backtrail.agents.building import Model, implied_by, layered, settings_in
from backtrail.agents.parts import read_parts
from backtrail.base.errors import UsageError
from backtrail.base.spaces import is_atari_screen
from backtrail.base.text import MissingPart
from backtrail.compat.pfrl import noisy_layers
from backtrail.explorers import Greedy
from backtrail.learners.head import Head
from backtrail.parts import NStep, Prioritized, Scalar, Uniform
from backtrail.settings.common import PARTS, Family
from backtrail.settings.q import (
    ATARI_PLANNING,
    R2D2_TARGET_UPDATES,
    QSettings,
    planning_method,
    q_preset,
    usual_planning_method,
)
from backtrail.settings.recipes import recipe_preset


class Resolved(NamedTuple):
    settings: QSettings
    model: Model
    explorer: object
    parts: dict[str, list[Any]]


def resolve(
    arguments: dict[str, Any], preset: str, recipe: str | None, family: Family, space: spaces.Space
) -> Resolved:
    """What was given is obeyed or refused. The preset gives way wherever it would clash with that."""
    model, given = arguments.get("model"), settings_in(arguments)
    given |= implied_by(model, given)
    is_atari = family == "screen" and is_atari_screen(space)
    recurrent, double = given.get("recurrent") is True, given.get("double") is True
    layers = q_preset(preset, family, recurrent, double, is_atari, recipe is not None)
    layers += recipe_preset(recipe, preset, family, recurrent, is_atari)
    _, chosen = layered(QSettings(), layers)
    parts = {kind: read_parts(kind, arguments.get(kind, chosen.get(kind))) for kind in PARTS}
    parts["head"], parts["target"] = parts["head"] or [Scalar()], parts["target"] or [NStep()]
    planning = _planning(preset, parts, given, is_atari and not recurrent)
    layers += [_giving_way(model, parts), _implied_by_sampler(parts, given), {"planning": planning}]
    usual, chosen = layered(QSettings(), layers)
    settings = usual.overridden(given)
    if settings.recurrence.period == usual.recurrence.period and settings.period > settings.sequence_length:
        settings = settings.updated({"recurrence": {"period": None}})
    if preset == "paper" and recurrent and "target_update_interval" not in given:
        settings = settings.updated({"target_update_interval": R2D2_TARGET_UPDATES * settings.update_interval})
    settings.check()
    _require_meaning(settings, *parts["head"])
    explorer = Greedy() if settings.noisy or (recipe == "rainbow" and noisy_layers(model)) else chosen["explorer"]
    return Resolved(settings, chosen["model"] if model is None else model, arguments.get("explorer", explorer), parts)


def _giving_way(model: Model | None, parts: dict[str, list[Any]]) -> dict[str, Any]:
    layer: dict[str, Any] = {}
    if isinstance(model, torch.nn.Module):
        layer |= dict(dueling=False, noisy=False, value_rescaling=False)  # its outputs are plain action values
        if hasattr(model, "max_episode_steps"):  # it wants whole episodes, as an encoder-decoder does
            layer |= dict(sequence_length=model.max_episode_steps, burn_in=0, recurrence={"period": None})
    if type(parts["target"][0]) is not NStep:  # a target that the user chose is learned as it is
        layer |= dict(advantage_learning=0.0)
    if parts["reward"]:
        layer |= dict(clip_rewards=False)
    if not parts["head"][0].is_scalar:
        layer |= dict(priorities={"initial": "max"}, loss="huber", advantage_learning=0.0)
    return layer


def _planning(preset: str, parts: dict[str, list[Any]], given: dict[str, Any], is_atari: bool) -> dict[str, Any]:
    """A target that the user chose is left as it is, unless they also ask the planner to teach."""
    method = planning_method(given, usual_planning_method(preset))
    layer: dict[str, Any] = {"method": method}
    if method == "graph" and is_atari and preset != "paper" and given.get("memory_weight"):
        layer |= ATARI_PLANNING
    if method == "graph" and type(parts["target"][0]) is not NStep:
        layer |= {"teach": 0.0}
    return layer


def _implied_by_sampler(parts: dict[str, list[Any]], given: dict[str, Any]) -> dict[str, bool]:
    """A built-in sampler is the same as the setting `prioritized`, and is recorded as that."""
    sampler = next(iter(parts["sampler"]), None)
    if sampler is None or isinstance(sampler, MissingPart):
        return {}
    prioritized = isinstance(sampler, Prioritized)
    if given.get("prioritized", prioritized) != prioritized:
        raise UsageError(f"prioritized={not prioritized} and your sampler disagree. Pass prioritized={prioritized}.")
    if type(sampler) in (Uniform, Prioritized):
        parts["sampler"] = []
    return {"prioritized": prioritized}


def _require_meaning(settings: QSettings, head: Head) -> None:
    name = type(head).__name__
    if head.is_scalar and settings.cvar < 1:
        raise UsageError(f"cvar needs a distribution of returns, and {name} learns only their mean. Give another head.")
    if not head.is_scalar and settings.loss != "huber":
        raise UsageError(f"loss={settings.loss!r} is for the scalar head, and {name} has its own loss. Leave it out.")
    if not head.is_scalar and settings.notes_acting_values:
        raise UsageError(
            f"priorities.initial='acting' gives TD errors, which are on another scale than {name}'s priorities. "
            "Use 'max'."
        )
