"""The loop of every agent that learns from the steps of its present policy."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import nn

from backtrail.explorers.base import Decision
from backtrail.learners.base import CUT_SHARE, with_gradients
from backtrail.learners.episodes import Episodes
from backtrail.learners.policy import PolicyLearner
from backtrail.loops.base import Loop, due
from backtrail.loops.calibration import SCENERY_INTERVAL, add_sceneries, guess_background, measure_background, pieces
from backtrail.loops.codec import Codec
from backtrail.loops.policy_actor import PolicyActor
from backtrail.loops.rollout import Rollout
from backtrail.loops.statistics import Statistics
from backtrail.nn.device import to_host
from backtrail.parts import Step
from backtrail.replay.batch import USER_COLUMN
from backtrail.replay.replay import Outcome, Seen


@dataclasses.dataclass(eq=False, kw_only=True)
class OnPolicyLoop(Loop[Codec]):
    """`make_rollout(lanes, ranks)` makes what collects the steps, and says when they make an update.

    The policy changes only in an update. So the units are measured, and periodic parts run, right after one.
    Until the first, the policy hardly depends on what it sees, and each observation is measured as it comes.
    """

    learner: PolicyLearner
    make_rollout: Callable[[int, int], Rollout]

    state_fields: ClassVar[dict[str, str]] = Loop.state_fields | {
        name: name for name in ("extras", "rollout", "expected", "updated_at")
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.extras, self.statistics = self.learner.extras, Statistics(self.learner.recent_updates)
        self.rollout: Any = None
        self.expected: list[np.ndarray] = []  # the observations that the last step led to
        self.updated_at = 0
        self._acted_on: Seen = Seen((), None)

    def act(self, actor: PolicyActor, seen: Seen) -> Decision:  # type: ignore[override]
        if not (self.expected or self.clock.steps):
            guess_background(self.network, seen.obs, self.group)
        if not self.gradient_step.count:
            self._measure_inputs(seen.obs)
        self._acted_on = Seen(tuple(x.copy() for x in seen.obs), seen.mask)
        return actor.act(seen.obs, seen.mask, self.clock.steps)

    def record(self, actor: PolicyActor, outcome: Outcome, steps: int) -> None:  # type: ignore[override]
        rollout, (obs, mask, _), decision = self.rollout, self._acted_on, actor.decision
        idle = np.zeros(actor.lanes, bool) if outcome.idle is None else outcome.idle
        row = {
            "action": decision.action,
            "legal": np.ones(decision.values.shape, bool) if mask is None else mask,
            "previous_action": actor.last_action,
            "previous_reward": actor.last_reward,
            "reward": outcome.reward,
            "terminal": outcome.terminal,
            "baseline": np.zeros(actor.lanes, np.float32),
            "bootstrap": np.zeros(actor.lanes, np.float32),
        }
        if self.extras.reads_embedding:
            row["baseline"] = self.extras.value(obs, actor.embedding)
        state = to_host(actor.state)
        if self.learner.reads_policy:
            row |= {"output": to_host(decision.output), "state_before": state}
            row |= {"is_context": np.zeros(actor.lanes, bool)} if rollout.context else {}
        if self.parts.read_steps:
            before, after = map(self.codec.nested, (obs, outcome.seen.obs))
            flags, shown = (outcome.terminated, outcome.ended), self.codec.shown(decision)
            step = Step(before, decision.action, outcome.reward, after, *flags, shown, outcome.info)
            row["reward"], columns = self.parts.of_step(step)
            row |= {USER_COLUMN + name: values for name, values in columns.items()}
        if self.network.reads_previous and not self.network.units.reward_count:
            # Every reward that the core has read so far was 0, so their unit changes no step of this rollout.
            self._measure_rewards(np.where(row["reward"], row["reward"], outcome.reward) * ~idle)
        rollout.begin(state, ~idle)
        actor.advance(outcome.reward)
        ended = outcome.ended | idle | rollout.is_at_limit
        if len(lanes := (ended & ~outcome.terminated & rollout.recording).nonzero()[0]):
            row["bootstrap"][lanes] = actor.value_of(outcome.seen.obs, lanes)
        rollout.add(obs, row, ended)
        self.expected = [x.copy() for x in outcome.seen.obs]
        if self.group.all(rollout.is_complete):
            self._cut(actor, going_on := rollout.recording.copy())
            with_gradients(self._update, rollout.take(self.clock.t + steps, going_on))

    def end_changed_episodes(self, actor: PolicyActor, seen: Seen) -> None:  # type: ignore[override]
        if self.expected:
            moved = [(x != y).reshape(actor.lanes, -1).any(1) for x, y in zip(seen.obs, self.expected)]
            self._restart(actor, functools.reduce(np.logical_or, moved))

    def end_episodes(self) -> None:
        if self.actor is not None:
            self.actor.action = None
            self._restart(self.actor, np.ones(self.actor.lanes, bool))

    def allocate(self, lanes: int) -> None:
        self.rollout, self.updated_at = self.make_rollout(lanes, self.group.size), self.clock.t

    def logged(self) -> list[tuple[str, float]]:
        names, first = [*self.learner.statistic_names, *self.learner.auxiliary], self.learner.first_statistics
        names += [CUT_SHARE] * bool(self.network.state_size and self.learner.reads_policy)
        counters = [("cumulative_steps", self.clock.steps), ("n_updates", self.gradient_step.count)]
        return [*self.statistics.means(names[:first]), *counters, *self.statistics.means(names[first:])]

    def saved_modules(self) -> dict[str, nn.Module]:
        return super().saved_modules() | {"policy_extras": self.extras}

    def saved_extras(self) -> dict[str, Any]:
        factor = self.gradient_step.lr_factor
        return super().saved_extras() | ({"lr_factor": {"value": factor}} if factor != 1 else {})

    def load_extras(self, files: Mapping[str, Any]) -> None:
        super().load_extras(files)
        is_adapted = "lr_factor" in files and getattr(self.settings, "target_kl", None) is not None
        self.gradient_step.lr_factor = files["lr_factor"]["value"] if is_adapted else 1.0

    def _restart(self, actor: Any, where: np.ndarray) -> None:
        """These environments were reset. An episode that was under way counts as truncated."""
        self._cut(actor, where & self.rollout.recording)
        self.rollout.restart(where)
        actor.reset(where)

    def _cut(self, actor: PolicyActor, where: np.ndarray) -> None:
        if len(lanes := where.nonzero()[0]):
            self.rollout.cut(lanes, actor.value_of(tuple(self.expected), lanes))

    def _measure_rewards(self, rewards: np.ndarray) -> None:
        if self.settings.lr != 0:
            self.network.units.measure_rewards(rewards, self.group)

    def _measure_inputs(self, obs: Sequence[np.ndarray]) -> None:
        if self.settings.lr != 0:
            self.network.measure_inputs(obs, self.group)

    def _update(self, episodes: Episodes) -> None:
        t, is_new, has_no_unit = episodes.t, not self.gradient_step.count, not self.network.units.reward_count
        rows = episodes.order[episodes.by_age]
        rows = rows[episodes.is_new[rows]]
        if not self.extras.reads_embedding:
            episodes.baseline[:] = self.extras.value(episodes.obs, None)
        if has_no_unit:
            self._measure_rewards(episodes.reward[rows])
        for batch in self.learner.batches(episodes):
            result = self.learner.update(batch)
            result.fetch()
            self._report(result, lambda _: np.arange(len(self.expected[0])))
        if not has_no_unit:
            self._measure_rewards(episodes.reward[rows])
        measure_background([self.network], rows, episodes.observations, self.group, is_new)
        if due(self.updated_at, t - self.updated_at, SCENERY_INTERVAL) and self.settings.lr != 0:
            add_sceneries([self.network], rows, episodes.observations, self.group)
        for some in pieces(rows, self.group) if self.network.units.inputs and not is_new else ():
            self._measure_inputs(episodes.observations(some))
        for part in self.parts.of("periodic"):
            if due(self.updated_at, t - self.updated_at, getattr(part, "interval", 1)):
                self._run_periodic(part, episodes)
        self.learner.sync_target()  # of your parts' target copies
        self.updated_at = t
