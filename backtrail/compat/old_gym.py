"""Environments written for the `gym` package, or for its API, as Gymnasium environments."""

import inspect
from typing import Any

import gymnasium

from backtrail.base.errors import UsageError
from backtrail.base.spaces import modernise


def as_gymnasium(env: Any) -> gymnasium.Env:
    if isinstance(env, gymnasium.Env) and _takes_seed(env):
        return env
    missing = [name for name in ("reset", "step", "observation_space", "action_space") if not hasattr(env, name)]
    if missing:
        raise UsageError(f"{env!r} is not an environment: it has no {', '.join(missing)}. Give a gymnasium.Env.")
    return OldGymEnv(env)


def _takes_seed(env: Any) -> bool:
    """Wrappers pass on any keyword, so the environment inside them decides."""
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters
    return "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


class OldGymEnv(gymnasium.Env):
    """Takes `reset() -> obs` or `(obs, info)`, and a 4-tuple or a 5-tuple from `step`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = modernise(env.observation_space)
        self.action_space = modernise(env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and _takes_seed(self.env):
            result = self.env.reset(seed=seed)
        else:
            if seed is not None and callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            result = self.env.reset()
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space  # a pair that ends in a dict may also be one observation
        if isinstance(space, gymnasium.spaces.Tuple) and len(space) == 2 and hasattr(space[1], "keys"):
            return result[1].keys() != set(space[1].keys())
        return True

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if len(result) == 5:
            return result
        obs, reward, done, info = result
        timed_out = bool(done and info.get("TimeLimit.truncated", False))
        return obs, reward, bool(done) and not timed_out, timed_out or bool(info.get("needs_reset", False)), info

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()
