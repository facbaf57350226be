"""What a name means: a Gymnasium id, a team's id, or `module:Name`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from backtrail.base.errors import UsageError, did_you_mean, import_extra
from backtrail.base.imports import callable_in, import_named
from backtrail.compat.pettingzoo import find_team, is_team_id
from backtrail.compat.robotics import mend_joint_types
from backtrail.envs.games import find_game, game_names, is_ale, registered

# Ids that begin so are registered by importing the package, which the extra of that name brings.
PACKAGES = {"MinAtar/": "minatar", "popgym-": "popgym", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}
PACKAGES |= dict.fromkeys(
    ("Fetch", "HandReach", "HandManipulate", "PointMaze_", "AntMaze_", "AdroitHand", "FrankaKitchen"),
    "gymnasium_robotics",
)


def is_atari(env: object) -> bool:
    return isinstance(env, str) and find_game(env) is not None


def resolve(env: Any) -> Any:
    """For `"module:Name"`, that class or function, or the id that the module registers. All else stays as it is."""
    if not isinstance(env, str) or ":" not in env:
        return env
    module_name, _, name = env.rpartition(":")
    module = import_named(module_name, env)
    if name in gymnasium.registry or (registered(name) and not callable(getattr(module, name, None))):
        return name
    old_gym = sys.modules.get("gym")
    if old_gym is not None and not name.isidentifier() and name in old_gym.envs.registry:
        return functools.partial(old_gym.make, name, disable_env_checker=True)  # its checker fails on NumPy 2
    return callable_in(module, name) if name.isidentifier() else name


def maker_of(env: object) -> Callable[..., Any] | None:
    """For the id of a Gymnasium or PettingZoo environment, the function that makes one."""
    if not isinstance(env, str) or is_atari(env):
        return None
    return find_team(env) if is_team_id(env) else functools.partial(_make, _spec_of(env))


def is_stock(env: object) -> bool:
    """Whether this names one of Gymnasium's, ale-py's or PettingZoo's own, of which any number can be open."""
    if not isinstance(env, str):
        return False
    spec = registered(env)
    return is_atari(env) or is_team_id(env) or (spec is not None and str(spec.entry_point).startswith("gymnasium."))


def package_of(name: str) -> str | None:
    return next((package for prefix, package in PACKAGES.items() if name.startswith(prefix)), None)


def _spec_of(name: str) -> EnvSpec:
    if registered(name) is None and (package := package_of(name)):
        import_extra(package, package.removeprefix("gymnasium_"))
        if package == "minatar":
            import_extra("minatar.gym", package).register_envs()
    spec = registered(name)
    if spec is None:
        known = [key for key, other in gymnasium.registry.items() if not is_ale(other)]
        hint = did_you_mean(name, [*known, *game_names(name)])
        raise UsageError(
            f"There is no game or environment called {name!r}.{hint} Name another package's as package:{name}."
        )
    return spec


def _make(spec: EnvSpec, **kwargs: Any) -> gymnasium.Env:
    try:
        if str(spec.entry_point).startswith("gymnasium_robotics."):
            mend_joint_types()
        return gymnasium.make(spec, **{"disable_env_checker": True, **kwargs})  # agents check every step anyway
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"{spec.id} cannot start: {error}") from error
