"""MiniGrid declares its view to be an image of bytes, but each cell holds three codes: object, colour and state."""

import importlib

import numpy as np
from gymnasium import spaces

from backtrail.base.spaces import Codes
from backtrail.compat.old_gym import layers_of

_LARGEST_GRID = 31  # its rendered pictures are larger than this, and its grids no larger
_STATES = 4  # a door has three, and the agent's cell holds its direction


def is_minigrid(env: object) -> bool:
    return any(cls.__name__ == "MiniGridEnv" for layer in layers_of(env) for cls in type(layer).__mro__)


def with_codes(space: spaces.Space, from_minigrid: bool = False) -> spaces.Space:
    """The space with MiniGrid's view declared as codes. Its mission field also gives it away."""
    if isinstance(space, spaces.Dict) and "image" in space.spaces:
        from_minigrid |= type(space.get("mission")).__module__.startswith("minigrid.")
        view = with_codes(space["image"], from_minigrid)
        return space if view is space["image"] else spaces.Dict(list({**space.spaces, "image": view}.items()))
    if not (from_minigrid and type(space) is spaces.Box and space.dtype == np.uint8 and space.high.min() == 255):
        return space
    if len(space.shape) < 3 or space.shape[-1] != 3 or max(space.shape[-3:]) > _LARGEST_GRID:
        return space
    constants = importlib.import_module("minigrid.core.constants")
    objects, colours = (max(table.values()) + 1 for table in (constants.OBJECT_TO_IDX, constants.COLOR_TO_IDX))
    return Codes(space.shape, [objects, colours, _STATES])
