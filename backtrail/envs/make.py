"""From whatever names an environment to a vector of them."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from backtrail.base.errors import UsageError, did_you_mean, import_extra
from backtrail.base.machine import usable_cores
from backtrail.base.seeding import stream
from backtrail.base.spaces import TeamSpaces
from backtrail.compat.old_gym import as_gymnasium
from backtrail.compat.pettingzoo import OneTeam, find_team, is_team_id
from backtrail.envs.atari import AtariEnvs, find_game, game_names
from backtrail.envs.base import Envs
from backtrail.envs.local import GymEnvs, make_all
from backtrail.envs.ready import ReadyEnvs
from backtrail.envs.teams import TeamEnvs
from backtrail.settings.run import EnvSettings, EvalSettings


def make_env(env: Any, n_envs: int | None = None, seed: int = 0, **options: Any) -> Envs:
    """`n_envs` copies of an environment, as a Gymnasium vector environment with autoreset disabled.

    `env` is a Gymnasium id, an Atari game's name, a team such as `"mpe2/simple_spread_v4"`, `"module:function"`, a
    function that makes one environment, one environment, or a ready vector environment. The options are `sticky`,
    `flicker`, `frame_stack` and `subprocess`.
    """
    EvalSettings(n_envs=n_envs, seed=seed)  # checks both
    return open_envs(env, n_envs, seed, EnvSettings(**options), usable_cores())


def spaces_of(env: Any, **options: Any) -> tuple[Any, Any]:
    """The observation space and action space of one environment, as agents take them. A team's are dicts by name."""
    envs = make_env(env, **{**options, "subprocess": False})
    if not is_instance(env):
        envs.close()
    return getattr(envs, "team_spaces", (envs.single_observation_space, envs.single_action_space))


def is_atari(env: Any) -> bool:
    return isinstance(env, str) and env not in _gymnasium_ids() and find_game(env) is not None


def is_instance(env: Any) -> bool:
    """Whether this is a live environment, of which no copy can be made, and which is the caller's to close."""
    return hasattr(env, "step") and not isinstance(env, type)


def size_of(env: Any) -> int | None:
    """The number of environments, if `env` fixes it."""
    return getattr(env, "num_envs", 1) if is_instance(env) else None


def resolve(env: Any) -> Any:
    """For `"module:function"`, that function. Anything else stays as it is."""
    if not isinstance(env, str) or ":" not in env:
        return env
    module_name, _, name = env.partition(":")
    if os.getcwd() not in sys.path:  # as `python -m` would have it
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot import {module_name!r} for {env!r}: {error}. Run from the folder that holds it."
        ) from error
    if name in gymnasium.registry or not name.isidentifier():  # Gymnasium's own form, module:Id-v0
        return name
    if not callable(getattr(module, name, None)):
        raise UsageError(f"The module {module_name} has no function {name!r}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def open_envs(env: Any, n_envs: int | None, seed: int, options: EnvSettings, threads: int) -> Envs:
    env = resolve(env)
    if is_atari(env) and (game := find_game(env)):
        game = game if options.sticky is None else game._replace(sticky=options.sticky)
        return AtariEnvs(game, n_envs or 1, seed, options.flicker, options.frame_stack or 4, threads)
    if options.sticky:
        raise UsageError("sticky is for Atari games given by name. Leave it out, or wrap your environment.")
    if (fixed := size_of(env)) is not None and n_envs not in (None, fixed):
        raise UsageError(
            f"n_envs is {n_envs}, but the environment given is {fixed}. Leave n_envs out, or give a function that "
            "makes one environment."
        )
    if isinstance(env, VectorEnv):
        if options != EnvSettings():
            raise UsageError("flicker, frame_stack and subprocess cannot change a ready vector environment.")
        return env if isinstance(env, Envs) else ReadyEnvs(env, seed)
    if hasattr(env, "num_envs") and is_instance(env):
        raise UsageError(
            f"{type(env).__name__} is not a Gymnasium VectorEnv. Give a function that makes one environment."
        )
    if is_instance(env):
        return _side_by_side([_wrapped(lambda: env, options)], seed)
    env = maker_of(env) or env
    if not callable(env):
        raise UsageError(f"env must be an id, a game's name, a function or an environment, not {env!r}.")
    return _side_by_side(make_all(functools.partial(_wrapped, env, options), n_envs or 1, options.subprocess), seed)


def maker_of(env: Any) -> Callable[..., Any] | None:
    """For the id of a Gymnasium or PettingZoo environment, the function that makes one."""
    if not isinstance(env, str) or is_atari(env):
        return None
    return find_team(env) if is_team_id(env) else _registered(env)


def _side_by_side(envs: list[Any], seed: int) -> Envs:
    return (TeamEnvs if isinstance(envs[0].observation_space, TeamSpaces) else GymEnvs)(envs, seed)


def _gymnasium_ids() -> list[str]:
    return [key for key, spec in gymnasium.registry.items() if "ale_py" not in str(spec.entry_point)]


def _registered(name: str) -> Callable[[], gymnasium.Env]:
    if name.startswith("MinAtar/") and name not in gymnasium.registry:
        import_extra("minatar.gym", "minatar").register_envs()
    if name.startswith("popgym-"):
        import_extra("popgym", "popgym")
    if name not in gymnasium.registry:
        hint = did_you_mean(name, [*_gymnasium_ids(), *game_names(name)])
        raise UsageError(f"There is no game or environment called {name!r}.{hint or ' Try pong or CartPole-v1.'}")
    return functools.partial(_make, gymnasium.spec(name))


def _make(spec: Any, **options: Any) -> gymnasium.Env:
    try:
        return gymnasium.make(spec, disable_env_checker=True, **options)  # agents check every step anyway
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"{spec.id} cannot start: {error}") from error


def _wrapped(make: Callable[[], Any], options: EnvSettings) -> Any:
    made = make()
    if isinstance(made, VectorEnv):
        raise UsageError("The function made a vector environment. Let it make one environment, or pass its result.")
    if hasattr(made, "possible_agents"):
        if options.flicker or (options.frame_stack or 1) > 1:
            raise UsageError("flicker and frame_stack are for single agents. Leave them out, or wrap your environment.")
        return OneTeam(made)
    env = as_gymnasium(made)
    if options.flicker:
        env = Flicker(env, options.flicker)
    if (options.frame_stack or 1) > 1:
        env = gymnasium.wrappers.FrameStackObservation(env, options.frame_stack)  # type: ignore[arg-type]
    return env


class Flicker(gymnasium.ObservationWrapper):
    """Blanks each observation with some probability (Hausknecht and Stone 2015)."""

    def __init__(self, env: gymnasium.Env, probability: float) -> None:
        if not isinstance(env.observation_space, spaces.Box):
            raise UsageError(f"flicker needs Box observations, not {env.observation_space}.")
        super().__init__(env)
        self._probability, self._rng = probability, np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = stream(seed, "flicker")
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> Any:
        return np.zeros_like(observation) if self._rng.random() < self._probability else observation
