"""Gymnasium spaces: from old Gym's, and to and from JSON."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from backtrail.base.errors import UsageError

SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict"


class TeamSpaces(dict):
    """A space for each agent, by name. Those of observations also know the space of the global `state`, if any."""

    def __init__(self, by_agent: Any = (), state: spaces.Space | None = None) -> None:
        super().__init__(by_agent)
        self.state = state


class Codes(spaces.Box):
    """Bytes that are declared as an image, but are categories. Channel `i`, on the last axis, has `sizes[i]`."""

    def __init__(self, shape: Sequence[int], sizes: Sequence[int]) -> None:
        super().__init__(0, 255, tuple(shape), np.uint8)
        self.sizes = list(sizes)

    def sample(self, mask: None = None, probability: None = None) -> np.ndarray:
        return self.np_random.integers(self.sizes, size=self.shape, dtype=np.uint8)


class ColourStack(spaces.Box):
    """Bytes [frames + 2, height, width]: grey frames, oldest first, and then the newest one's two planes of chroma."""

    CHROMA = 2

    def __init__(self, frames: int, height: int, width: int) -> None:
        super().__init__(0, 255, (frames + self.CHROMA, height, width), np.uint8)
        self.frames = frames


def modernise(space: Any) -> spaces.Space:
    """The same space as a Gymnasium object, whether it came from Gymnasium or from old Gym."""
    return space if isinstance(space, spaces.Space) else from_json(to_json(space))


def readable(space: Any, warn: bool = True) -> Any:
    """An observation space without the fields that no network can read, such as text. A warning names each."""
    left_out: list[str] = []
    kept = _without_unreadable(space, "", left_out)
    if warn and left_out:
        warnings.warn(
            f"The agent does not see the observation's field {' or '.join(left_out)}. "
            f"If the task needs that, encode it in a wrapper as a {SUPPORTED}.",
            stacklevel=1,
        )
    return kept if left_out else space


def _without_unreadable(space: Any, path: str, left_out: list[str]) -> Any:
    if isinstance(space, TeamSpaces):
        parts = {name: _without_unreadable(part, "", left_out) for name, part in space.items()}
        left_out[:] = dict.fromkeys(left_out)
        return TeamSpaces(parts, space.state)
    if isinstance(space, spaces.Dict):
        parts = {key: _without_unreadable(part, f"{path}[{key!r}]", left_out) for key, part in space.spaces.items()}
        return spaces.Dict([(key, part) for key, part in parts.items() if part is not None])
    if isinstance(space, spaces.Tuple):  # an empty part keeps the others in their places
        items = [_without_unreadable(part, f"{path}[{i}]", left_out) for i, part in enumerate(space.spaces)]
        return spaces.Tuple([spaces.Tuple(()) if item is None else item for item in items])
    if not path or isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return space
    left_out.append(f"{path} ({type(space).__name__})")
    return None


def marked(space: spaces.Space, is_atari: bool, autoreset_mode: AutoresetMode | None = None) -> spaces.Space:
    """A copy that knows whether it came from an Atari game, and how the vector environment that it came from resets."""
    space = copy.copy(space)
    vars(space).update(from_atari=is_atari, autoreset_mode=autoreset_mode)
    return space


def offering_colour(grey: spaces.Box) -> spaces.Box:
    """A copy of a game's grey stack that says that the game can be played in colour too."""
    grey = copy.copy(grey)
    vars(grey).update(in_colour=marked(ColourStack(*grey.shape), is_atari=True))
    return grey


def for_model(space: Any, model: object) -> Any:
    """The networks that were tuned in colour get colour where it is on offer."""
    return getattr(space, "in_colour", space) if model in ("places", "pooled84") else space


def is_atari_screen(space: spaces.Space) -> bool:
    """Whether Atari's conventions, such as clipped rewards, are meant for these large images."""
    return getattr(space, "from_atari", isinstance(space, ColourStack))


def rows_of(batch: Any, count: int) -> list[Any]:
    """Gymnasium's batched form as a list with an entry for each environment."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row)) for row in zip(*(rows_of(part, count) for part in batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*(rows_of(part, count) for part in batch)))
    if len(batch) != count:
        raise UsageError(f"A batch has {len(batch)} entries where there are {count} environments. Give one for each.")
    return batch.tolist() if isinstance(batch, np.ndarray) and batch.ndim == 1 else list(batch)


def indexed(batch: Any, rows: Any) -> Any:
    """Gymnasium's batched form, indexed by `rows` in each of its arrays."""
    if isinstance(batch, dict):
        return {key: indexed(part, rows) for key, part in batch.items()}
    return tuple(indexed(part, rows) for part in batch) if isinstance(batch, tuple) else batch[rows]


def with_rows(batch: Any, which: np.ndarray, rows: Any) -> Any:
    """A copy of Gymnasium's batched form, with the entry of `rows` for each environment that `which` marks."""
    batch = copy.deepcopy(batch)
    for lane in np.flatnonzero(which).tolist():
        batch = _with_row(batch, lane, rows[lane])
    return batch


def _with_row(batch: Any, lane: int, row: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _with_row(part, lane, row[key]) for key, part in batch.items()}
    if isinstance(batch, tuple) and isinstance(row, str):  # a batch of text is a tuple too
        return *batch[:lane], row, *batch[lane + 1 :]
    if isinstance(batch, tuple):
        return tuple(_with_row(part, lane, item) for part, item in zip(batch, row))
    batch[lane] = row
    return batch


def to_json(space: Any) -> dict[str, Any]:
    kinds = {cls.__name__ for cls in type(space).__mro__}  # by name, so that old Gym's classes count too
    if isinstance(space, TeamSpaces):
        state = None if space.state is None else to_json(space.state)
        return {"type": "Team", "spaces": [[name, to_json(part)] for name, part in space.items()], "state": state}
    if "Box" in kinds:
        bounds = {name: _bound(getattr(space, name)) for name in ("low", "high")}
        codes = {"codes": space.sizes} if isinstance(space, Codes) else {}
        more = {"colour": True} if isinstance(space, ColourStack) else codes
        box = {"type": "Box", "shape": list(space.shape), "dtype": np.dtype(space.dtype).name, **bounds, **more}
        is_atari = is_atari_screen(space)
        return box if len(space.shape) < 2 or is_atari == _saved_as_atari(box) else box | {"atari": is_atari}
    if "Discrete" in kinds:
        return {"type": "Discrete", "n": int(space.n), "start": int(getattr(space, "start", 0))}
    if "MultiDiscrete" in kinds:
        start = getattr(space, "start", np.zeros_like(space.nvec))
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": start.tolist()}
    if "MultiBinary" in kinds:
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if "Tuple" in kinds:
        return {"type": "Tuple", "spaces": [to_json(part) for part in space.spaces]}
    if "Dict" in kinds:
        return {"type": "Dict", "spaces": [[key, to_json(part)] for key, part in space.spaces.items()]}
    raise UsageError(f"{space!r} is not a space that Backtrail can use. Give a {SUPPORTED}, as bt.spaces_of(env) does.")


def from_json(data: dict[str, Any]) -> Any:
    match data["type"]:
        case "Team":
            state = data["state"] and from_json(data["state"])
            return TeamSpaces([(name, from_json(part)) for name, part in data["spaces"]], state)
        case "Box" if "codes" in data:
            return Codes(data["shape"], data["codes"])
        case "Box" if "colour" in data:
            return ColourStack(data["shape"][0] - ColourStack.CHROMA, *data["shape"][1:])
        case "Box":
            shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"])
            low, high = (np.broadcast_to(np.array(data[name], object).astype(dtype), shape) for name in ("low", "high"))
            return marked(spaces.Box(low.copy(), high.copy(), shape, dtype.type), _saved_as_atari(data))
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
        case "Tuple":
            return spaces.Tuple([from_json(part) for part in data["spaces"]])
        case "Dict":
            return spaces.Dict([(key, from_json(part)) for key, part in data["spaces"]])
    raise UsageError(f"The saved space type {data['type']!r} is unknown. Upgrade Backtrail to open it.")


def _saved_as_atari(box: dict[str, Any]) -> bool:
    """A saved Box leaves "atari" out where its shape agrees. Formats 1 to 3 always do."""
    sides = [side for side in box["shape"] if side > 16]
    has_its_shape = sides == [210, 160] or (sides == [84, 84] and 3 not in box["shape"])
    return box.get("atari", "colour" in box or (box["dtype"] == "uint8" and has_its_shape))


def signature(space: Any) -> Any:
    """What two spaces must share for one agent to serve both: structure, shapes and counts, but not bounds."""

    def strip(data: Any) -> Any:
        if isinstance(data, dict):
            left_out = ("low", "high", "dtype", "codes", "atari")
            return {key: strip(item) for key, item in data.items() if key not in left_out}
        return [strip(item) for item in data] if isinstance(data, list) else data

    return strip(to_json(space))


def _bound(values: np.ndarray) -> Any:
    """One number where all are equal. JSON has no infinity, so that is the string 'inf'."""
    values = np.asarray(values)
    if values.size and (values == values.flat[0]).all():
        values = np.asarray(values.flat[0])
    if values.dtype.kind != "f":
        return values.tolist()
    return np.where(np.isinf(values), values.astype(str).astype(object), values.astype(object)).tolist()
