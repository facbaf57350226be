"""Gymnasium-Robotics 1.4.2 asks whether a NumPy integer is among MuJoCo's joint types. Since MuJoCo 3.12 none is."""

import enum
import importlib
import types

import numpy as np


def mend_joint_types() -> None:
    """Gives the one module that asks a MuJoCo whose joint types are plain integers. All others keep the real one."""
    utilities = importlib.import_module("gymnasium_robotics.utils.mujoco_utils")
    joints = utilities.mujoco.mjtJoint
    if np.int32(int(joints.mjJNT_HINGE)) not in (joints.mjJNT_HINGE,):
        plain = enum.IntEnum("mjtJoint", {name: int(x) for name, x in joints.__members__.items()})  # type: ignore[misc]
        vars(utilities)["mujoco"] = types.SimpleNamespace(**vars(utilities.mujoco) | {"mjtJoint": plain})
