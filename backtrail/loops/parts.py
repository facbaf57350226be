"""An agent's parts at work: their streams, their layers, their state, and the steps that they hear of."""

import copy
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from backtrail.base.errors import NonFiniteError, UsageError
from backtrail.base.seeding import derive_seed, stream
from backtrail.base.state import StateOf
from backtrail.base.text import OWN, MissingPart, describe, is_own
from backtrail.learners.base import LearnerParts
from backtrail.learners.part import Context
from backtrail.nn.seeding import SeededWeights
from backtrail.parts import BUILT_IN, Step
from backtrail.replay.replay import Outcome
from backtrail.settings.common import LISTS_OF_PARTS


@dataclasses.dataclass
class _Entry:
    kind: str
    part: Any
    description: str
    rng: np.random.Generator
    state: Any = None  # a `StateOf` the part, once it is set up
    layers: nn.Module | None = None  # the part if it is a module, or else a module over those of its attributes
    saved: Any = None  # what a missing part had in a saved agent, which is saved again as it came

    @property
    def name(self) -> str:
        return re.split(r"[(: ]", self.description.removeprefix(f"{OWN} "))[0]


class Parts:
    """`chosen` has the parts of each kind. They are described as they are now, before training changes them.

    The built-in sampler and the learner have the `streams` of those names.
    """

    def __init__(self, chosen: Mapping[str, list[Any]], seed: int) -> None:
        self.seed, self.kinds = seed, list(chosen)
        self.streams = {name: stream(seed, name, 0) for name in ("sampler", "learner")}
        self._entries = {
            f"{kind}/{index}": _Entry(
                kind, part, describe(part, {cls.__name__: cls for cls in BUILT_IN[kind]}), stream(seed, kind, index, 0)
            )
            for kind, parts in chosen.items()
            for index, part in enumerate(parts)
        }
        self._by_kind = {kind: list(parts) for kind, parts in chosen.items()}
        others = [entry.part for entry in self._entries.values() if entry.kind != "columns"]
        self._columns = [*self.of("columns"), *filter(callable, (getattr(part, "columns", None) for part in others))]
        self._listeners = [entry.part.on_step for entry in self._entries.values() if hasattr(entry.part, "on_step")]
        self.read_steps = bool(self.of("reward") or self._columns or self._listeners)

    def of(self, kind: str) -> list[Any]:
        return self._by_kind.get(kind, [])

    def streams_of(self, kind: str) -> list[np.random.Generator]:
        return [entry.rng for entry in self._entries.values() if entry.kind == kind]

    def setup(self, context: Context) -> LearnerParts:
        """Give each part the `context`, with a stream of its own."""
        auxiliary: dict[str, Any] = {}
        for slot, entry in self._entries.items():
            part = entry.part
            if hasattr(part, "setup"):
                with SeededWeights(derive_seed(self.seed, "weights", slot)):
                    part.setup(dataclasses.replace(context, rng=entry.rng))
            entry.state = StateOf(part)
            entry.layers = part if isinstance(part, nn.Module) else _layers_of(part, entry.kind, context.network)
            if entry.layers is not None:
                entry.layers.to(context.device)
            if entry.kind == "auxiliary":
                name = "_".join(["loss", *re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", entry.name)]).lower()
                auxiliary[f"{name}_{len(auxiliary)}" if name in auxiliary else name] = part
            if _has_loss(part, entry.kind):
                auxiliary["loss_planner"] = part.loss
        self.state_dict()  # a state that no checkpoint could keep should show now
        return LearnerParts(auxiliary, self.modules(), context.copies)

    def modules(self) -> list[nn.Module]:
        entries = sorted(self._entries.values(), key=lambda entry: entry.layers is not entry.part)
        return [entry.layers for entry in entries if entry.layers is not None]

    def parameters(self) -> Iterator[nn.Parameter]:
        return (p for module in self.modules() for p in module.parameters())

    def steps(self) -> int:
        """How far ahead of a trained step the parts read."""
        return max([getattr(part, "steps", 1) for kind in ("target", "auxiliary") for part in self.of(kind)], default=1)

    def of_step(self, step: Step, with_columns: bool = True) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The reward to learn from, and the user's columns. Each part gets a copy, so none can change replay."""
        columns: dict[str, np.ndarray] = {}
        for function in self._columns if with_columns else ():
            if not isinstance(found := function(_copied(step)), Mapping):
                raise UsageError(f"A columns function must return a dict of arrays by name, not {found!r}.")
            columns |= {str(name): np.asarray(values) for name, values in found.items()}
        reward = step.reward
        for part in self.of("reward"):
            reward = np.asarray(part(_copied(step)), np.float32)
            if reward.shape != step.reward.shape:
                raise UsageError(f"Your reward part gave shape {reward.shape}, where {step.reward.shape} is needed.")
            if not np.isfinite(reward).all():
                raise NonFiniteError(f"Your reward part gave a non-finite reward for {step.reward}. Keep it finite.")
        for listener in self._listeners:
            listener(_copied(step._replace(reward=reward)))
        return reward, columns

    def relabelled(self, replay: Any, outcome: Outcome) -> list[Any]:
        """What the `relabel` parts make of the episodes that have just ended."""
        found: list[Any] = []
        for part in self.of("relabel"):
            for lane in np.flatnonzero(outcome.ended if outcome.idle is None else outcome.ended & ~outcome.idle):
                if isinstance(episodes := part(replay.last_episode(lane)), Mapping) or episodes is None:
                    raise UsageError("A relabel part must return a list of episodes, which may be empty.")
                found += episodes
        return found

    def missing(self) -> list[MissingPart]:
        return [entry.part for entry in self._entries.values() if isinstance(entry.part, MissingPart)]

    def join(self, rank: int) -> None:
        """Give this rank streams of its own."""
        for slot, rng in (self.streams | {slot: entry.rng for slot, entry in self._entries.items()}).items():
            rng.bit_generator.state = stream(self.seed, *slot.split("/"), rank).bit_generator.state

    def description(self) -> dict[str, str | list[str]]:
        found = {kind: [x.description for x in self._entries.values() if x.kind == kind] for kind in self.kinds}
        return {kind: some if kind in LISTS_OF_PARTS else next(iter(some), "none") for kind, some in found.items()}

    def weights(self) -> dict[str, Any]:
        """What a saved agent keeps of the parts: their layers, and all of your own planner, which acting needs."""
        found = {slot: entry.saved for slot, entry in self._entries.items() if entry.saved is not None}
        for slot, entry in self._entries.items():
            if entry.layers is not None:
                found[slot] = {"name": entry.name, _key_of_layers(entry): entry.layers.state_dict()}
            if entry.kind == "planner" and entry.saved is None and is_own(entry.description):
                found[slot] = {**found.get(slot, {}), "name": entry.name, "tensors": _packed(entry.state.state_dict())}
        return found

    def state_dict(self) -> dict[str, Any]:
        found: dict[str, Any] = {"learner": {"rng": self.streams["learner"].bit_generator.state}}
        for slot, entry in self._entries.items():
            found[slot] = {"name": entry.name, "rng": entry.rng.bit_generator.state, "state": entry.state.state_dict()}
            if entry.layers is not None and entry.layers is not entry.part:
                found[slot]["layers"] = entry.layers.state_dict()
        return found

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also takes `weights`. A part that was put in another's place starts afresh."""
        if "learner" in state:
            self.streams["learner"].bit_generator.state = state["learner"]["rng"]
        for slot, saved in state.items():
            entry = self._entries.get(slot)
            if entry is None or entry.name != saved["name"]:
                continue
            if "rng" in saved:
                entry.rng.bit_generator.state = saved["rng"]
            if isinstance(entry.part, MissingPart):
                entry.saved = None if "rng" in saved else saved
                continue
            entry.state.load_state_dict(_unpacked(saved["tensors"]) if "tensors" in saved else saved.get("state"))
            if "layers" in saved and entry.layers is not None:
                entry.layers.load_state_dict(saved["layers"])


def _has_loss(part: Any, kind: str) -> bool:
    return kind == "planner" and part.loss is not None


def _key_of_layers(entry: _Entry) -> str:
    return "state" if entry.layers is entry.part else "layers"


def _layers_of(part: object, kind: str, network: nn.Module) -> nn.Module | None:
    """Those that a loss's part holds in its attributes, unless they are the network's or it optimises them itself."""
    held = dict(getattr(part, "__dict__", {})) if kind in ("auxiliary", "head") or _has_loss(part, kind) else {}
    for name, value in list(held.items()):
        if isinstance(value, list | tuple | dict):
            held |= {f"{name}_{i}": x for i, x in enumerate(value.values() if isinstance(value, dict) else value)}
    optimizers = [value for value in held.values() if isinstance(value, torch.optim.Optimizer)]
    taken = {*network.parameters(), *(p for one in optimizers for group in one.param_groups for p in group["params"])}
    layers = nn.Module()
    for name, value in held.items():
        weights = (
            [value] if isinstance(value, nn.Parameter) else value.parameters() if isinstance(value, nn.Module) else ()
        )
        if (some := set(weights)) and not some <= taken:
            setattr(layers, f"own_{name}", value)
    return layers if layers.state_dict() else None


def _packed(state: Any) -> Any:
    """With arrays as marked tensors, because a saved agent's files may hold only those."""
    if isinstance(state, dict):
        return {key: _packed(item) for key, item in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(map(_packed, state))
    return {"as array": torch.tensor(state)} if isinstance(state, np.ndarray) else state


def _unpacked(state: Any) -> Any:
    if isinstance(state, dict):
        return state["as array"].numpy() if "as array" in state else {key: _unpacked(x) for key, x in state.items()}
    return type(state)(map(_unpacked, state)) if isinstance(state, list | tuple) else state


def _copied(step: Step) -> Step:
    return Step._make((*copy.deepcopy(step[:-2]), *step[-2:]))
