"""What the off-policy and the on-policy loop share."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from torch import nn

from backtrail.base.actions import ActionLayout
from backtrail.base.errors import NonFiniteError, ProtocolError
from backtrail.base.group import Group
from backtrail.base.seeding import stream
from backtrail.base.state import Stateful
from backtrail.explorers.base import Decision, Explorer
from backtrail.learners.base import Learner, with_gradients
from backtrail.learners.results import UpdateResult
from backtrail.loops.actor import Actor
from backtrail.loops.codec import Codec
from backtrail.loops.parts import Parts
from backtrail.loops.statistics import Statistics
from backtrail.loops.team_layout import TeamLayout
from backtrail.replay.replay import Outcome, Seen
from backtrail.schedules import Clock
from backtrail.settings.common import AgentSettings
from backtrail.tracing.traced import Traced

C = TypeVar("C", bound=Codec | TeamLayout)


@dataclasses.dataclass(eq=False, kw_only=True)
class Loop(Stateful, Generic[C]):
    """All that an agent is made of. The agent checks what comes in, and calls `act` and `observe` in turn.

    `make_actor(lanes, rng, explorer, policy)` makes an actor, and `explorers` has each policy's usual explorer.
    `codec` converts observations and actions between the environment's form and the network's.
    """

    settings: AgentSettings
    clock: Clock
    codec: C
    parts: Parts
    learner: Learner
    make_actor: Callable[..., Actor]
    explorers: dict[str, Explorer]

    state_fields: ClassVar[dict[str, str]] = {
        name: name for name in ("clock", "network", "gradient_step", "actor", "statistics", "parts", "traced")
    }

    def __post_init__(self) -> None:
        self.network, self.gradient_step = self.learner.network, self.learner.gradient_step
        self.device = self.gradient_step.parameters[0].device
        self.group, self.statistics = Group(), Statistics()
        self.traced: list[Traced] = [self.network.traced, self.learner.executor.traced]
        self.actor: Actor | None = None  # training's, once that has begun
        self.may_have_been_reset = False  # whether the environments were out of sight since the last step
        self.on_update: list[Callable[[UpdateResult], object]] = []

    def act(self, actor: Actor, seen: Seen) -> Decision:
        """Choose the actions of a step of training."""
        raise NotImplementedError

    def observe(self, actor: Actor, outcome: Outcome) -> None:
        steps = (actor.lanes - (0 if outcome.idle is None else int(outcome.idle.sum()))) * self.group.size
        self.record(actor, outcome, steps)
        self.clock.steps += steps

    def record(self, actor: Actor, outcome: Outcome, steps: int) -> None:
        """Take in what they led to, make the updates that fall in these `steps`, and advance the actor."""
        raise NotImplementedError

    def learn_ahead(self) -> None:
        """Make the updates of `record` now, if they do not depend on the outcome."""

    def end_episodes(self) -> None:
        """The episodes under way count as truncated."""
        raise NotImplementedError

    def end_changed_episodes(self, actor: Actor, seen: Seen) -> None:
        """The same, only where the observation is not the one that the last step led to."""

    def logged(self) -> list[tuple[str, float]]:
        raise NotImplementedError

    def allocate(self, lanes: int) -> None:
        """Make room for the training data of this many environments."""
        raise NotImplementedError

    def saved_modules(self) -> dict[str, nn.Module]:
        """What a saved agent keeps the weights of, by the name of its file."""
        network = self.network
        has_units_apart = network.model is not network and bool(network.units.state_dict())
        return {"model": network.model} | ({"units": network.units} if has_units_apart else {})

    def saved_extras(self) -> dict[str, Any]:
        """What else a saved agent keeps."""
        return {"parts": weights} if (weights := self.parts.weights()) else {}

    def load_extras(self, files: Mapping[str, Any]) -> None:
        """The modules among these files have just been loaded."""
        self.parts.load_state_dict(files.get("parts", {}))

    def new_actor(self, lanes: int, rng: np.random.Generator, explorer: Explorer | None, policy: str) -> Actor:
        actor = self.make_actor(lanes, rng, explorer or self.explorers[policy], policy)
        if isinstance(actions := self.codec.actions, ActionLayout) and actions.in_parts:
            actor.in_parts = actions
        return actor

    def training_actor(self, lanes: int) -> Actor:
        if self.actor is None:
            actor = self.new_actor(lanes, stream(self.settings.seed, "actor", self.group.rank), None, "training")
            self.allocate(lanes)
            self.actor = actor
        if self.actor.lanes != lanes:
            raise ProtocolError(
                f"This agent has trained on a batch size of {self.actor.lanes} environments, and now got {lanes}. "
                "It keeps each one's history, so keep the batch size, act inside eval_mode(), or save and bt.load it."
            )
        return self.actor

    def join(self, group: Group) -> None:
        """Train together with the other ranks of `group`, from rank 0's weights."""
        self.group = self.gradient_step.group = group
        if group.rank and self.actor is None:
            self.parts.join(group.rank)
        self._share_weights()

    def state_dict(self) -> dict[str, Any]:
        return {"n_envs": self.actor and self.actor.lanes, **super().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.actor, self.may_have_been_reset = None, True
        if state["n_envs"]:
            self.training_actor(state["n_envs"])
        super().load_state_dict({"traced": [x.state_dict() for x in self.traced], **state})

    def _run_periodic(self, part: Callable[[Any, Any], object], data: object) -> None:
        with_gradients(part, self.learner, data)
        if self.group.size > 1:  # it may have gone by this rank's own data or stream
            self._share_weights()
            optimizer = self.group.gather(self.gradient_step.optimizer.state_dict())[0]
            self.gradient_step.load_optimizer(optimizer, keep_settings=False)

    def _share_weights(self) -> None:
        for module in [*self.saved_modules().values(), *self.parts.modules()] if self.group.size > 1 else ():
            module.load_state_dict(self.group.gather({name: x.cpu() for name, x in module.state_dict().items()})[0])

    def _report(self, result: UpdateResult, envs_at_fault: Callable[[UpdateResult], np.ndarray]) -> None:
        """Log an update and show it to the listeners, or refuse it if it was not finite."""
        if not math.isfinite(result.loss + result.grad_norm):
            which = ", ".join(map(str, np.unique(envs_at_fault(result))[:8])) or "none in particular"
            raise NonFiniteError(
                f"The loss is non-finite ({result.loss}, with a gradient of norm {result.grad_norm}) at step "
                f"{self.clock.steps}, on data from environment {which}. Lower lr, or check your model and your parts."
            )
        result.statistics["grad_norm"] = result.grad_norm
        self.statistics.add(result.statistics)
        for listener in self.on_update:
            listener(result)


def due(t: int, steps: int, interval: float) -> list[int]:
    """Among the next `steps` step counts, the one at which each multiple of `interval` is reached."""
    first, last = (math.floor(time / interval + 1e-6 / max(interval, 1)) for time in (t, t + steps))
    return [math.ceil(k * interval - 1e-6) for k in range(first + 1, last + 1)]
