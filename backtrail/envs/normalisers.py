"""The running statistics of normalising wrappers, such as Gymnasium's NormalizeObservation and NormalizeReward.

They are part of what an agent has learned: without them, the same observation reaches it as different numbers.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from backtrail.base.errors import UsageError
from backtrail.compat.old_gym import layers_of
from backtrail.envs.base import Envs
from backtrail.envs.local import GymEnvs
from backtrail.envs.ready import ReadyEnvs

T = TypeVar("T")
# By the wrapper's attribute, such as "obs_rms": its "mean", "var", "count" and "dtype", as plain numbers and lists.
Statistics = dict[str, dict[str, Any]]
_MOMENTS = ("mean", "var", "count")


class Normalisers:
    """Those of a vector of environments. Each copy keeps its own, and they are pooled for evaluation."""

    def __init__(self, envs: Envs) -> None:
        self._appliers = _appliers_of(envs)
        self.names = list(self._appliers[0](_read)) if self._appliers else []

    def __bool__(self) -> bool:
        return bool(self.names)

    def are_blank(self) -> bool:
        """Whether observations are normalised, by statistics that have seen nothing yet."""
        return "obs_rms" in self.names and self.pooled()["obs_rms"]["count"] < 1

    def warn_of_hidden_statistics(self) -> None:
        hidden = self._appliers[0](_hiding_statistics) if self._appliers else []
        if hidden:
            warnings.warn(
                f"If the wrapper {hidden[0]} keeps running statistics, evaluation and the saved agent will lack them. "
                "Keep them in an attribute that has mean, var and count, as gymnasium.wrappers.NormalizeObservation "
                "does, and they are shared and saved.",
                stacklevel=2,
            )

    def pooled(self) -> Statistics:
        """The statistics of all the copies' data together."""
        copies = [apply(_read) for apply in self._appliers] if self else []
        return {name: _pool([copy[name] for copy in copies if name in copy]) for name in self.names}

    def adopt(self, statistics: Statistics) -> None:
        """Go on from these, in every copy that has seen less. Each takes its share of the count."""
        share = {
            name: {**moments, "count": moments["count"] / len(self._appliers)} for name, moments in statistics.items()
        }
        if not self:
            return
        for apply in self._appliers:
            apply(functools.partial(_write, share, only_if_newer=True))

    @contextlib.contextmanager
    def frozen_at(self, statistics: Statistics) -> Iterator[None]:
        """Normalise by these and learn nothing, and afterwards be as before."""
        if "obs_rms" in statistics and "obs_rms" not in self.names:
            warnings.warn(
                "The agent was trained on normalized observations, but this environment has no such wrapper. Unless "
                "it normalises in another way, add gymnasium.wrappers:NormalizeObservation.",
                stacklevel=2,
            )
        with contextlib.ExitStack() as stack:
            if self and statistics:
                for apply in self._appliers:
                    stack.callback(apply, _thaw)
                    apply(functools.partial(_freeze, statistics))
            yield

    def snapshot(self, lane: int) -> Statistics:
        """All that one copy's wrappers need to repeat what they do next."""
        return self._appliers[lane](_read)

    def restore(self, lane: int, snapshot: Statistics) -> None:
        self._appliers[lane](functools.partial(_write, snapshot))

    @property
    def copies(self) -> int:
        return len(self._appliers) if self else 0


def _appliers_of(envs: Envs) -> list[Callable[[Callable[[Any], Any]], Any]]:
    """For each holder of statistics, a way to call a function on it."""
    if isinstance(envs, GymEnvs):
        return [functools.partial(envs.apply, lane) for lane in range(envs.num_envs)]
    if not isinstance(envs, ReadyEnvs):
        return []
    inner = envs.envs.unwrapped
    if isinstance(inner, SyncVectorEnv) and not _read(envs.envs):
        return [functools.partial(_call_on, env) for env in inner.envs]
    return [functools.partial(_call_on, envs.envs)]


def _call_on(env: object, function: Callable[[Any], T]) -> T:
    return function(env)


class _Frozen:
    """Stands in for a wrapper's running statistics."""

    def __init__(self, live: object, moments: dict[str, Any]) -> None:
        self.live = live
        self.mean, self.var, self.count = _moments_for(live, moments)

    def __getattr__(self, name: str) -> object:
        if name.startswith("update"):
            return lambda *data, **more: None
        raise AttributeError(name)


def _found_in(env: object) -> dict[str, tuple[Any, str]]:
    """The layers and their attributes that hold running statistics. The innermost has the plain name."""
    found: dict[str, tuple[Any, str]] = {}
    for layer in reversed(list(layers_of(env))):
        for attribute, value in getattr(layer, "__dict__", {}).items():
            held = getattr(value, "__dict__", {})
            if all(isinstance(held.get(key), np.ndarray | np.number | int | float) for key in _MOMENTS):
                found[attribute if attribute not in found else f"{attribute}.{len(found)}"] = layer, attribute
    return found


def _hiding_statistics(env: Any) -> list[str]:
    holders = [layer for layer, _ in _found_in(env).values()]
    layers = [layer for layer in layers_of(env) if not any(layer is holder for holder in holders)]
    names = [type(layer).__name__ for layer in layers if hasattr(layer, "env")]
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, AsyncVectorEnv) and any(inner.call("has_wrapper_attr", "obs_rms")):
        return ["NormalizeObservation, inside an AsyncVectorEnv and so out of reach,"]
    return [name for name in names if re.search("normali[sz]|standardi[sz]|runningnorm", name, re.IGNORECASE)]


def _read(env: object) -> Statistics:
    statistics = {}
    for name, (layer, attribute) in _found_in(env).items():
        live = getattr(layer, attribute)
        statistics[name] = {key: np.asarray(getattr(live, key)).tolist() for key in _MOMENTS}
        statistics[name]["dtype"] = np.result_type(live.mean, np.float32).name
        if hasattr(layer, "discounted_reward"):  # NormalizeReward carries this over a truncation
            statistics[name]["discounted_reward"] = np.asarray(layer.discounted_reward).tolist()
    return statistics


def _write(statistics: Statistics, env: object, only_if_newer: bool = False) -> None:
    for name, (layer, attribute) in _found_in(env).items():
        live, moments = getattr(layer, attribute), statistics.get(name)
        if moments is None or (only_if_newer and live.count >= moments["count"]):
            continue
        live.mean, live.var, live.count = _moments_for(live, moments)
        if "discounted_reward" in moments:
            layer.discounted_reward = np.array(moments["discounted_reward"])


def _freeze(statistics: Statistics, env: object) -> None:
    for name, (layer, attribute) in _found_in(env).items():
        if name in statistics:
            setattr(layer, attribute, _Frozen(getattr(layer, attribute), statistics[name]))


def _thaw(env: object) -> None:
    for layer, attribute in _found_in(env).values():
        if isinstance(frozen := getattr(layer, attribute), _Frozen):
            setattr(layer, attribute, frozen.live)


def _moments_for(live: Any, moments: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, float]:
    mean, var = (np.array(moments[key], moments["dtype"]) for key in ("mean", "var"))
    if np.shape(live.mean) not in (mean.shape, ()) and mean.shape:
        raise UsageError(
            f"The agent's normalising statistics have shape {mean.shape}, but this environment's wrapper has "
            f"{np.shape(live.mean)}. Wrap the environment as it was in training."
        )
    return mean, var, moments["count"]


def _pool(copies: list[dict[str, Any]]) -> dict[str, Any]:
    mean, var, count = (np.array([copy[key] for copy in copies], np.float64) for key in _MOMENTS)
    weights = count if count.sum() else None
    overall = np.average(mean, 0, weights)
    spread = np.average(var + (mean - overall) ** 2, 0, weights)
    return {"mean": overall.tolist(), "var": spread.tolist(), "count": float(count.sum()), "dtype": copies[0]["dtype"]}
