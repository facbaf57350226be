"""An agent's parts: reading them from arguments, describing them, and keeping their state."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from backtrail.base.errors import NonFiniteError, UsageError
from backtrail.base.seeding import derive_seed, stream
from backtrail.base.state import in_memory, plain_state
from backtrail.base.text import OWN, MissingPart, describe, missing_parts_error, parse
from backtrail.learners.base import Auxiliary
from backtrail.learners.head import Head
from backtrail.learners.part import Context, Part
from backtrail.nn.seeding import SeededWeights
from backtrail.parts import BUILT_IN, Step
from backtrail.replay.replay import Replay
from backtrail.settings.common import LISTS_OF_PARTS, PARTS

OnePart = str | Part | Callable[..., object] | None
SomeParts = OnePart | Sequence[OnePart]


@dataclasses.dataclass
class _Entry:
    kind: str
    part: Any
    description: str
    rng: np.random.Generator
    saved: object = None  # the weights of a missing part, which are saved again as they came

    @property
    def name(self) -> str:
        return _name_in(self.description)


def read_parts(kind: str, given: object) -> list[Any]:
    """The parts that an argument gives: an instance or text, or a list of those. "none" gives none."""
    if isinstance(given, list | tuple) and kind not in LISTS_OF_PARTS:
        raise UsageError(f"{kind} takes one part, not a list. Give it alone.")
    built_in, parts = {cls.__name__: cls for cls in BUILT_IN[kind]}, []
    for item in given if isinstance(given, list | tuple) else [given]:
        if item is None or (isinstance(item, str) and item.lower() == "none"):
            continue
        if type(item) in BUILT_IN[kind]:  # a copy, so that agents can share one
            item = describe(item, built_in)
        part = parse(item, built_in, kind) if isinstance(item, str) else item
        if isinstance(part, MissingPart) and kind == "head":
            raise missing_parts_error([part])
        of_another_kind = any(isinstance(part, some) for other, some in BUILT_IN.items() if other != kind)
        fits = isinstance(part, Head) if kind == "head" else callable(part) and not isinstance(part, type)
        if of_another_kind or not fits:
            example = f"such as bt.parts.{BUILT_IN[kind][-1].__name__}(...)" if built_in else "or a function"
            raise UsageError(f"{kind} must be an instance of a {kind} part, {example}, not {part!r}.")
        interval = getattr(part, "interval", None)
        if (
            kind == "periodic"
            and not isinstance(part, MissingPart)
            and not (isinstance(interval, int) and interval > 0)
        ):
            raise UsageError(f"A periodic part needs an `interval` of at least 1 step, but {part!r} has {interval}.")
        parts.append(part)
    return parts


def checked_sample(drawn: object, replay: Replay, count: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The ids and the weights, from what the user's sampler returned."""
    starts, weights = drawn if isinstance(drawn, tuple) else (drawn, None)
    starts, weights = np.asarray(starts), None if weights is None else np.asarray(weights, np.float32)
    if starts.shape != (count,) or starts.dtype.kind != "i" or not replay.index.are_ready(starts).all():
        raise UsageError(f"Your sampler must return {count} of the ids in replay.starts(), and did not.")
    if weights is not None and weights.shape != (count,):
        raise UsageError(f"Your sampler's weights have shape {weights.shape}, where ({count},) is needed.")
    return starts, weights


class Parts:
    """`chosen` has the parts of each kind. They are described as they are now, before training changes them."""

    def __init__(self, chosen: Mapping[str, list[Any]], seed: int) -> None:
        self.seed = seed
        self._entries = {
            f"{kind}/{index}": _Entry(
                kind, part, describe(part, {cls.__name__: cls for cls in BUILT_IN[kind]}), stream(seed, kind, index, 0)
            )
            for kind, parts in chosen.items()
            for index, part in enumerate(parts)
        }

    def of(self, kind: str) -> list[Any]:
        return [part for part, _ in self.with_streams(kind)]

    def with_streams(self, kind: str) -> list[tuple[Any, np.random.Generator]]:
        return [(entry.part, entry.rng) for entry in self._entries.values() if entry.kind == kind]

    def auxiliary(self) -> dict[str, Auxiliary]:
        """By the name that each loss is logged under."""
        named: dict[str, Auxiliary] = {}
        for entry in (entry for entry in self._entries.values() if entry.kind == "auxiliary"):
            words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", entry.name)
            name = "_".join(["loss", *words]).lower()
            named[f"{name}_{len(named)}" if name in named else name] = entry.part
        return named

    def column_functions(self) -> list[Callable[[Step], object]]:
        """Those given as `columns`, and the `columns` method of any other part."""
        methods = [getattr(entry.part, "columns", None) for entry in self._entries.values() if entry.kind != "columns"]
        return [*self.of("columns"), *filter(callable, methods)]

    def columns_of(self, step: Step) -> dict[str, np.ndarray]:
        columns: dict[str, np.ndarray] = {}
        for function in self.column_functions():
            if not isinstance(found := function(step), Mapping):
                raise UsageError(f"A columns function must return a dict of arrays by name, not {found!r}.")
            columns |= {str(name): np.asarray(values) for name, values in found.items()}
        return columns

    def reward_of(self, step: Step) -> np.ndarray:
        """The reward to learn from."""
        if "reward/0" not in self._entries:
            return step.reward
        reward = np.asarray(self._entries["reward/0"].part(step._replace(reward=step.reward.copy())), np.float32)
        if reward.shape != step.reward.shape:
            raise UsageError(f"Your reward part gave shape {reward.shape}, where {step.reward.shape} is needed.")
        if not np.isfinite(reward).all():
            raise NonFiniteError(f"Your reward part gave a non-finite reward for {step.reward}. Keep it finite.")
        return reward

    def missing(self) -> list[MissingPart]:
        return [entry.part for entry in self._entries.values() if isinstance(entry.part, MissingPart)]

    def steps(self) -> int:
        """How far ahead of a trained step the parts read."""
        return max([getattr(part, "steps", 1) for kind in ("target", "auxiliary") for part in self.of(kind)], default=1)

    def setup(self, context: Callable[[np.random.Generator], Context]) -> None:
        for slot, entry in self._entries.items():
            own = context(entry.rng)
            if hasattr(entry.part, "setup"):
                with SeededWeights(derive_seed(self.seed, "weights", slot)):
                    entry.part.setup(own)
            if isinstance(entry.part, nn.Module):
                entry.part.to(own.device)
        self.state_dict()  # a state that no checkpoint could keep should show now

    def join(self, rank: int) -> None:
        """Give this rank streams of its own."""
        for slot, entry in self._entries.items():
            entry.rng.bit_generator.state = stream(self.seed, *slot.split("/"), rank).bit_generator.state

    def modules(self) -> dict[str, nn.Module]:
        return {slot: entry.part for slot, entry in self._entries.items() if isinstance(entry.part, nn.Module)}

    def parameters(self) -> Iterator[nn.Parameter]:
        return (p for module in self.modules().values() for p in module.parameters())

    def description(self) -> dict[str, str | list[str]]:
        found = {kind: [entry.description for entry in self._entries.values() if entry.kind == kind] for kind in PARTS}
        return {kind: some if kind in LISTS_OF_PARTS else next(iter(some), "none") for kind, some in found.items()}

    def weights(self) -> dict[str, Any]:
        """What a saved agent keeps of the parts: those that are modules."""
        found = {slot: entry.saved for slot, entry in self._entries.items() if entry.saved is not None}
        found |= {slot: module.state_dict() for slot, module in self.modules().items()}
        return {slot: {"name": self._entries[slot].name, "state": state} for slot, state in found.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            slot: {
                "name": entry.name,
                "rng": entry.rng.bit_generator.state,
                "state": plain_state(entry.part.state_dict(), entry.name)
                if hasattr(entry.part, "state_dict")
                else None,
            }
            for slot, entry in self._entries.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also takes `weights`. A part that was put in another's place starts afresh."""
        for slot, saved in state.items():
            entry = self._entries.get(slot)
            if entry is None or entry.name != saved["name"]:
                continue
            if "rng" in saved:
                entry.rng.bit_generator.state = saved["rng"]
            if isinstance(entry.part, MissingPart):
                entry.saved = None if "rng" in saved else saved["state"]
            elif saved["state"] is not None:
                entry.part.load_state_dict(in_memory(saved["state"]))


def _name_in(description: str) -> str:
    return re.split(r"[(: ]", description.removeprefix(f"{OWN} "))[0]
