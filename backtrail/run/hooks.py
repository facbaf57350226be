"""The user's code inside the training loop."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from backtrail.base.errors import UsageError

if TYPE_CHECKING:
    from backtrail.learners.base import UpdateResult
    from backtrail.run.evaluation import Evaluation


@dataclasses.dataclass(frozen=True)
class Episode:
    """A finished training episode. `t` is the run's step count at its end, and `score` its unclipped return."""

    t: int
    score: float
    length: int
    by_agent: dict[Any, float]  # in a team, each agent's part of the score


class StopTraining(Exception):
    """Raise this in a hook to end the run as if it had reached its last step."""


class Hook:
    """Override what you need. A plain function `(envs, agent, t)` serves as `on_step`, as PFRL's hooks do."""

    def on_step(self, envs: Any, agent: Any, t: int) -> None:
        """After each step of the vector of environments."""

    def on_update(self, agent: Any, result: "UpdateResult") -> None:
        """After each update of the `agent`, on every rank. `result` is a `bt.parts.UpdateResult`."""

    def on_episode(self, agent: Any, episode: Episode) -> None:
        """After each training episode."""

    def on_evaluation(self, agent: Any, t: int, greedy: "Evaluation", stochastic: "Evaluation") -> None:
        """After each evaluation."""


def by_event(hooks: Any) -> dict[str, list[Callable[..., Any]]]:
    events: dict[str, list[Callable[..., Any]]] = {name: [] for name in vars(Hook) if name.startswith("on_")}
    for hook in hooks if isinstance(hooks, Iterable) else [] if hooks is None else [hooks]:
        methods = {name: getattr(hook, name) for name in events if hasattr(hook, name)}
        if isinstance(hook, type) or not (methods or callable(hook)):
            raise UsageError(f"A hook must be a bt.Hook instance or a function (envs, agent, t), not {hook!r}.")
        for name, method in (methods or {"on_step": hook}).items():
            events[name].append(method)
    return events
