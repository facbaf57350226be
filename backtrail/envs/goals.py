"""Asking a goal environment, as Gymnasium-Robotics defines one, what steps would have paid under other goals."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from backtrail.base.errors import UsageError
from backtrail.compat.old_gym import wrapped_attribute
from backtrail.envs.base import Envs
from backtrail.envs.normalisers import appliers_of

Question = tuple[Any, Any, dict[str, Any]]  # the achieved goal, the desired goal and the step's info


class Verdicts(NamedTuple):
    rewards: np.ndarray
    terminations: np.ndarray | None  # None where the environment has no `compute_terminated`


class Judge:
    """Calls the first environment's `compute_reward` and `compute_terminated`, in whichever process that is."""

    def __init__(self, env: Any) -> None:
        layers = appliers_of(env) if isinstance(env, Envs) else [[lambda function: function(env)]]
        found = [appliers[0] for appliers in layers if appliers[0](_has_goals)]
        if not found:
            raise UsageError(
                "Hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info), and found none. "
                "Add that method. In place of an AsyncVectorEnv, give a function that makes one environment, with "
                "subprocess=True."
            )
        self._apply = found[0]

    def __call__(self, questions: Sequence[Question]) -> Verdicts:
        return self._apply(functools.partial(_verdicts, questions))


def _has_goals(env: object) -> bool:
    return callable(wrapped_attribute(env, "compute_reward"))


def _verdicts(questions: Sequence[Question], env: object) -> Verdicts:
    rewards = _answers(env, "compute_reward", questions)
    if rewards is None:
        raise UsageError("The environment's compute_reward is not implemented. Hindsight needs it to give the reward.")
    terminations = _answers(env, "compute_terminated", questions)
    return Verdicts(rewards, None if terminations is None else terminations != 0)


def _answers(env: object, name: str, questions: Sequence[Question]) -> np.ndarray | None:
    """One step at a time, as the environment's own `step` asks. None if it lacks the method, or leaves it abstract."""
    if (method := wrapped_attribute(env, name)) is None:
        return None
    try:
        return np.array([np.asarray(method(*question)).item() for question in questions], np.float64)
    except NotImplementedError:
        return None
    except (TypeError, ValueError, LookupError) as error:
        raise UsageError(
            f"The environment's {name} failed ({type(error).__name__}: {error}). Let it take one achieved goal, one "
            "desired goal and that step's info, and give one number."
        ) from error
