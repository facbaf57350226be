"""Gymnasium spaces: from old Gym's, and to and from JSON."""

from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.base.errors import UsageError

SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict"


class TeamSpaces(dict):
    """A space for each agent, by name. Those of observations also know the space of the global `state`, if any."""

    def __init__(self, by_agent: Any = (), state: spaces.Space | None = None) -> None:
        super().__init__(by_agent)
        self.state = state


def modernise(space: Any) -> spaces.Space:
    """The same space as a Gymnasium object, whether it came from Gymnasium or from old Gym."""
    return space if isinstance(space, spaces.Space) else from_json(to_json(space))


def to_json(space: Any) -> dict[str, Any]:
    kinds = {cls.__name__ for cls in type(space).__mro__}  # by name, so that old Gym's classes count too
    if isinstance(space, TeamSpaces):
        state = None if space.state is None else to_json(space.state)
        return {"type": "Team", "spaces": [[name, to_json(part)] for name, part in space.items()], "state": state}
    if "Box" in kinds:
        bounds = {name: _bound(getattr(space, name)) for name in ("low", "high")}
        return {"type": "Box", "shape": list(space.shape), "dtype": np.dtype(space.dtype).name, **bounds}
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
        case "Box":
            shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"])
            low, high = (np.broadcast_to(np.array(data[name], object).astype(dtype), shape) for name in ("low", "high"))
            return spaces.Box(low.copy(), high.copy(), shape, dtype.type)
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


def signature(space: Any) -> Any:
    """What two spaces must share for one agent to serve both: structure, shapes and counts, but not bounds."""

    def strip(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: strip(item) for key, item in data.items() if key not in ("low", "high", "dtype")}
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
