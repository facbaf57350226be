"""From whatever names an environment to a vector of them."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from backtrail.base.errors import BacktrailError, UsageError
from backtrail.base.machine import usable_cores
from backtrail.base.spaces import TeamSpaces, marked, offering_colour, readable
from backtrail.compat.minigrid import with_codes
from backtrail.compat.old_gym import CurrentApi, as_gymnasium
from backtrail.compat.pettingzoo import OneTeam
from backtrail.envs.atari import AtariEnvs, RawGame, SingleAtariEnvs, SingleGame
from backtrail.envs.base import Envs
from backtrail.envs.colour import in_colour_stacks
from backtrail.envs.games import Game, find_game, kwargs_of, rules_of
from backtrail.envs.local import GymEnvs, make_all
from backtrail.envs.names import is_atari, maker_of
from backtrail.envs.names import resolve as resolve
from backtrail.envs.ready import ReadyEnvs
from backtrail.envs.teams import TeamEnvs
from backtrail.envs.wrappers import Flicker, as_wrapper, stacked
from backtrail.settings.env import EnvSettings
from backtrail.settings.run import EvalSettings


def make_env(env: Any, n_envs: int | None = None, seed: int = 0, **options: Any) -> Envs:
    """`n_envs` copies of an environment, as a Gymnasium vector environment with autoreset disabled.

    `env` is a Gymnasium id, an Atari game's name, a team such as `"mpe2/simple_spread_v4"`, `"module:Name"`, a class
    or function that makes one environment, one environment, or a ready vector environment. `seed` is that of the
    first reset. The `options` are `env_kwargs`, `wrappers`, `sticky`, `flicker`, `frame_stack`, `colour` and
    `subprocess`.
    """
    EvalSettings(n_envs=n_envs, seed=seed)  # checks both
    envs = open_envs(env, n_envs, seed, EnvSettings(**options), usable_cores())
    envs.single_observation_space = marked(envs.single_observation_space, envs.is_atari)
    return envs


def spaces_of(env: Any, **options: Any) -> tuple[Any, Any]:
    """The observation space and action space of one environment, as agents take them. A team's are dicts by name.

    `env` and the `options` are `make_env`'s. A field that no network can read, such as text, is left out with a
    warning. An Atari game leaves `colour` to the agent, unless you give that or a wrapper.
    """
    envs = make_env(env, **{**options, "subprocess": False})
    try:
        observations, actions = spaces_in(envs, warn=True, seen=envs.reset()[0] if envs.is_minigrid else None)
    finally:
        if not is_instance(env):
            envs.close()
    return offering_colour(observations) if leaves_colour_open(env, EnvSettings(**options)) else observations, actions


def spaces_in(envs: Envs, warn: bool = False, seen: Any = None) -> tuple[Any, Any]:
    if isinstance(envs, TeamEnvs):
        return readable(envs.team_spaces[0], warn), envs.team_spaces[1]
    observations = readable(with_codes(envs.single_observation_space, seen), warn)
    mode = envs.mode if isinstance(envs, ReadyEnvs) else None
    return marked(observations, envs.is_atari, mode), envs.single_action_space


def is_instance(env: object) -> bool:
    """Whether this is a live environment, of which no copy can be made, and which is the caller's to close."""
    return hasattr(env, "step") and not isinstance(env, type)


def size_of(env: object) -> int | None:
    """The number of environments, if `env` fixes it."""
    return getattr(env, "num_envs", 1) if is_instance(env) else None


def is_preprocessed(env: object, options: EnvSettings) -> bool:
    """Whether this is an Atari game whose frames are resized and stacked here."""
    return is_atari(env) and "obs_type" not in (options.env_kwargs or {})


def leaves_colour_open(env: object, options: EnvSettings) -> bool:
    """Whether the agent may choose colour. The user's wrappers are likely to be written for grey."""
    return options.colour is None and not options.wrappers and is_preprocessed(env, options)


def open_envs(
    env: Any, n_envs: int | None, seed: int, options: EnvSettings, threads: int, may_rest: bool = False
) -> Envs:
    env = resolve(env)
    options = options.updated({"wrappers": [as_wrapper(wrapper) for wrapper in options.wrappers or ()]})
    if options.colour and not is_preprocessed(env, options):
        raise UsageError("colour is for Atari games given by name, with no obs_type. Leave it out.")
    if isinstance(env, str) and (game := find_game(env)):
        return _open_game(env, game, n_envs or 1, seed, options, threads, may_rest)
    if options.sticky:
        raise UsageError("sticky is for Atari games given by name. Leave it out, or wrap your environment.")
    if is_instance(env):
        return _take_live(env, n_envs, seed, options)
    maker = maker_of(env) or env
    if not callable(maker):
        raise UsageError(f"env must be an id, a game's name, a function or an environment, not {env!r}.")
    name = env if isinstance(env, str) else getattr(env, "__name__", "The environment")
    make = functools.partial(_made_and_wrapped, name, maker, options.env_kwargs or {}, options)
    return _side_by_side(make_all(make, n_envs or 1, options.subprocess, seed), seed)


def _open_game(
    name: str, game: Game, n_envs: int, seed: int, options: EnvSettings, threads: int, may_rest: bool
) -> Envs:
    kwargs = kwargs_of(name, game, options)
    if "obs_type" in kwargs:
        if "noframeskip" in name.lower() and "frameskip" not in (options.env_kwargs or {}):
            kwargs["frameskip"] = 1
        kwargs = {key: tuple(value) if isinstance(value, list) else value for key, value in kwargs.items()}
        kwargs = {"max_num_frames_per_episode": 108_000, "render_mode": "rgb_array", **kwargs}
        make = functools.partial(_made_and_wrapped, name, functools.partial(RawGame, game.rom), kwargs, options)
    else:
        rules, frames, colour = rules_of(kwargs), options.frame_stack or 4, bool(options.colour)
        if rules.suit_vector_emulator and not options.wrappers:
            return AtariEnvs(game.rom, rules, n_envs, seed, options.flicker, frames, threads, colour, may_rest)
        make = functools.partial(_stacked_game, functools.partial(SingleGame, game.rom, rules, colour), options, frames)
    return SingleAtariEnvs(make_all(make, n_envs, options.subprocess, seed), seed)


def _stacked_game(make: Callable[[], gymnasium.Env], options: EnvSettings, frames: int) -> gymnasium.Env:
    env = _wrapped(make(), options.updated({"frame_stack": None}))
    env = gymnasium.wrappers.FrameStackObservation(env, frames, padding_type="zero")  # as the vector emulator pads
    return in_colour_stacks(env) if options.colour else env


def _take_live(env: Any, n_envs: int | None, seed: int, options: EnvSettings) -> Envs:
    if n_envs not in (None, size_of(env)):
        raise UsageError(
            f"n_envs is {n_envs}, but the environment given is {size_of(env)}. Leave n_envs out, or give a function "
            "that makes one environment."
        )
    if isinstance(env, VectorEnv):
        changed = [name for name, value in vars(options).items() if value and not name.startswith("_")]
        if changed:
            raise UsageError(
                f"{' and '.join(changed)} cannot change a ready vector environment. Give its id or a function instead."
            )
        return env if isinstance(env, Envs) else ReadyEnvs(env, seed)
    if hasattr(env, "num_envs"):
        raise UsageError(
            f"{type(env).__name__} is not a Gymnasium VectorEnv. Give a function that makes one environment."
        )
    if options.env_kwargs:
        raise UsageError("env_kwargs cannot change an environment that is already made. Give its class or id instead.")
    return _side_by_side([_wrapped(env, options)], seed)


def _side_by_side(envs: list[Any], seed: int) -> Envs:
    return (TeamEnvs if isinstance(envs[0].observation_space, TeamSpaces) else GymEnvs)(envs, seed)


def _made_and_wrapped(name: str, maker: Callable[..., Any], kwargs: dict[str, Any], options: EnvSettings) -> Any:
    made = _made(name, maker, kwargs)
    with contextlib.ExitStack() as on_error:
        on_error.callback(getattr(made, "close", lambda: None))
        if isinstance(made, VectorEnv):
            raise UsageError("The function made a vector environment. Let it make one environment, or pass its result.")
        env = _wrapped(made, options)
        on_error.pop_all()
    return env


def _made(name: str, maker: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    try:
        inspect.signature(maker).bind(**kwargs)
    except TypeError as error:
        raise UsageError(
            f"{name}{inspect.signature(maker)} cannot be made: {error}. Its arguments are env_kwargs (--env-kwargs)."
        ) from None
    # An environment may change a list that it was given. Large objects, such as a data set, stay shared.
    own = {key: copy.copy(value) if isinstance(value, list | dict | set) else value for key, value in kwargs.items()}
    try:
        return maker(**own)
    except (TypeError, ValueError, LookupError, AssertionError, gymnasium.error.Error) as error:
        if not kwargs or isinstance(error, BacktrailError):
            raise
        raise UsageError(
            f"{name} cannot be made with these env_kwargs ({', '.join(kwargs)}). {type(error).__name__}: {error}"
        ) from error


def _wrapped(env: Any, options: EnvSettings) -> Any:
    is_team = hasattr(env, "possible_agents")
    for wrap in options.wrappers or ():
        is_for_old_gym = isinstance(wrap, type) and not issubclass(wrap, gymnasium.Wrapper)
        env = wrap(env if is_team or is_for_old_gym else as_gymnasium(env))
        if not hasattr(env, "step"):
            raise UsageError(f"A wrapper returned {env!r}. Let it return the environment that it has wrapped.")
    if hasattr(env, "possible_agents"):
        if options.flicker or (options.frame_stack or 1) > 1:
            raise UsageError("flicker and frame_stack are for single agents. Leave them out, or wrap your environment.")
        return OneTeam(env)
    env = CurrentApi(env)
    if options.flicker:
        env = Flicker(env, options.flicker)
    if (options.frame_stack or 1) > 1:
        env = stacked(env, options.frame_stack or 1)
    return env
