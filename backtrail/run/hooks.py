"""The user's code inside the training loop."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from backtrail.base.errors import UsageError
from backtrail.base.state import Stateful, by_class

if TYPE_CHECKING:
    from backtrail.learners.results import UpdateResult
    from backtrail.run.evaluation import Evaluation


@dataclasses.dataclass(frozen=True)
class Episode:
    """A finished training episode of `length` steps. `t` is the run's step count at its end.

    `score` is its unclipped return, and in a team `by_agent` has each agent's part of that.
    """

    t: int
    score: float
    length: int
    by_agent: dict[Any, float]


class StopTraining(Exception):
    """Raise this in a hook to end the run as if it had reached its last step."""


class Hook(Stateful):
    """Override what you need. A plain function `(envs, agent, t)` serves as `on_step`.

    The attributes that `state_fields` names are checkpointed. Or write `state_dict` and `load_state_dict`.
    """

    def on_step(self, envs: Any, agent: Any, t: int) -> None:
        """After each step of all the `envs`, when the `agent` has made `t` steps in this run."""

    def on_update(self, agent: Any, result: "UpdateResult") -> None:
        """After each update of the `agent`, on every rank. `result` is a `bt.parts.UpdateResult`."""

    def on_episode(self, agent: Any, episode: Episode) -> None:
        """After each `episode` of the `agent`'s training."""

    def on_evaluation(self, agent: Any, t: int, greedy: "Evaluation", stochastic: "Evaluation") -> None:
        """After the `agent`'s evaluation at step `t`, with its `greedy` and `stochastic` results."""


def by_event(hooks: Any, step_hooks: Any = ()) -> dict[str, list[Callable[..., Any]]]:
    events: dict[str, list[Callable[..., Any]]] = {name: [] for name in vars(Hook) if name.startswith("on_")}
    for hook in listed(hooks):
        methods = {name: getattr(hook, name) for name in events if hasattr(hook, name)}
        if isinstance(hook, type) or not (methods or callable(hook)):
            raise UsageError(f"A hook must be a bt.Hook instance or a function (envs, agent, t), not {hook!r}.")
        for name, method in (methods or {"on_step": hook}).items():
            events[name].append(method)
    events["step_hooks"] = listed(step_hooks)
    for hook in events["step_hooks"]:
        if isinstance(hook, type) or not callable(hook):
            raise UsageError(f"A step hook must be callable as (env, agent, t), not {hook!r}. A bt.Hook goes in hooks.")
    return events


def stateful(*lists: list[Any]) -> dict[str, Any]:
    """The hooks that have a state to checkpoint, by name."""
    return by_class([hook for some in lists for hook in some if hasattr(hook, "load_state_dict")])


def listed(hooks: Any) -> list[Any]:
    return list(hooks) if isinstance(hooks, Iterable) else [] if hooks is None else [hooks]
