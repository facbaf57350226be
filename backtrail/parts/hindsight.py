"""Hindsight experience replay (Andrychowicz et al. 2017)."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces

from backtrail.base.checks import require_number
from backtrail.base.errors import UsageError
from backtrail.base.spaces import indexed, signature
from backtrail.envs.goals import Judge
from backtrail.envs.infos import plain_row
from backtrail.learners.part import Context, Part
from backtrail.parts.rewards import Step

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


@dataclass
class Hindsight(Part):
    """Stores each step again with `goals` other goals, each of which was achieved then or later in its episode.

    The environment's `compute_reward` and `compute_terminated` say what those steps pay, and whether they end.
    A recurrent agent gets the episode again from its start, up to each of `goals` of its steps.
    """

    goals: int = 4

    state_fields: ClassVar[tuple[str, ...]] = ("infos", "ends_at_goal", "is_checked")

    def __post_init__(self) -> None:
        require_number(self, "goals", 1, 1000, whole=True)

    def setup(self, context: Context) -> None:
        super().setup(context)
        space = context.observation_space
        has_goals = isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()
        if not has_goals or signature(space[ACHIEVED]) != signature(space[DESIRED]):  # type: ignore[index]
            raise UsageError(
                f"Hindsight needs Dict observations with an {ACHIEVED} and a {DESIRED} of one shape, not {space}. "
                "Give the environment those, as Gymnasium-Robotics does, or leave Hindsight out."
            )
        self.judge: Judge | None = None
        self.infos: dict[int, list[dict[str, Any]]] = {}  # of each environment's steps since an episode last ended
        self.finished: list[list[dict[str, Any]]] = []  # those of the episodes that have just ended
        self.ends_at_goal = False  # whether an episode has been seen to, where there is no compute_terminated
        self.is_checked = False

    def on_step(self, step: Step) -> None:
        if step.decision is None:  # an added episode
            return
        self._judge()
        self.finished = []
        for lane, has_ended in enumerate(step.ended.tolist()):
            info = step.info or {}
            self.infos.setdefault(lane, []).append(plain_row(info.get("final_info", info) if has_ended else info, lane))
            if has_ended:
                self.finished.append(self.infos.pop(lane))

    def __call__(self, episode: Mapping[str, Any]) -> list[dict[str, Any]]:
        obs, count = episode["observations"], len(episode["actions"])
        infos = self.finished.pop(0)[-count:]
        infos = [{}] * (count - len(infos)) + infos
        achieved = [indexed(obs[ACHIEVED], row) for row in range(1, count + 1)]
        fails = self._ends_otherwise(episode, achieved, infos)
        pieces = self._pieces(count)
        rewards, ends = self._verdicts(
            [(achieved[t], achieved[goal], infos[t]) for steps, goal in pieces for t in steps]
        )
        rows, goals, verdicts, is_last = np.array(list(_end_to_end(pieces, ends))).T
        taken, gaps = np.minimum(rows[:-1], count - 1), is_last[:-1] != 0
        relabelled = {
            "observations": {**indexed(obs, rows), DESIRED: indexed(obs[ACHIEVED], goals + 1)},
            "actions": indexed(episode["actions"], taken),
            "rewards": rewards[verdicts[:-1]] * ~gaps,
            "terminations": (ends[verdicts[:-1]] | fails[taken]) & ~gaps,
            "truncations": np.zeros_like(gaps),
            "infos": indexed(episode.get("infos", {}), rows),
            "columns": indexed(episode.get("columns", {}), taken),
            "gaps": gaps,
        }
        return [relabelled]

    def _pieces(self, count: int) -> list[tuple[range, int]]:
        """Steps to store again, and the step that achieved their new goal."""
        rng = self.context.rng
        if self.context.network.state_size:
            return [(range(goal + 1), goal) for goal in rng.integers(count, size=self.goals).tolist()]
        steps = np.tile(np.arange(count), self.goals)
        return [(range(t, t + 1), goal) for t, goal in zip(steps.tolist(), rng.integers(steps, count).tolist())]

    def _ends_otherwise(self, episode: Mapping[str, Any], achieved: list[Any], infos: list[Any]) -> np.ndarray:
        """Which steps end the episode whatever the goal, as a crash does. It also checks the episode's own rewards."""
        desired = [indexed(episode["observations"][DESIRED], t + 1) for t in range(len(achieved))]
        questions, terminations = list(zip(achieved, desired, infos)), episode["terminations"]
        rewards, ends = self._judge()(questions)
        self._check(rewards, episode["rewards"])
        if ends is None:
            ends = self._are_at_goal(questions, rewards)
            self.ends_at_goal |= bool(terminations[-1] and ends[-1] and not ends[:-1].any())
        return terminations & ~ends

    def _verdicts(self, questions: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        rewards, ends = self._judge()(questions)
        if ends is None:
            ends = self._are_at_goal(questions, rewards) if self.ends_at_goal else np.zeros(len(rewards), bool)
        return rewards, ends

    def _are_at_goal(self, questions: list[Any], rewards: np.ndarray) -> np.ndarray:
        """Whether each step pays what standing exactly on its goal would."""
        return rewards == self._judge()([(desired, desired, info) for _, desired, info in questions]).rewards

    def _check(self, computed: np.ndarray, paid: np.ndarray) -> None:
        """A few steps may differ, where rounding moves them across a threshold."""
        differs, is_first, self.is_checked = ~np.isclose(computed, paid, 1e-3, 1e-5), not self.is_checked, True
        cause = (
            "compute_reward does not give the rewards that the environment paid, so Hindsight's would be wrong. "
            "Take off any wrapper that changes the rewards or the goals, or give it a compute_reward of its own."
        )
        if is_first and differs.mean() > 0.5:
            raise UsageError(cause)
        if differs.any():
            warnings.warn(cause, stacklevel=1)

    def _judge(self) -> Judge:
        if self.judge is None:
            raise UsageError(
                "Hindsight needs the environment's compute_reward. In a loop of your own, call "
                "agent.use_goals_of(env) before the first step."
            )
        return self.judge


class _Row(NamedTuple):
    """An observation of a relabelled piece."""

    row: int  # in the real episode
    goal: int  # the step that achieved its goal
    verdict: int  # the place of its step's reward and termination, among those of all pieces
    is_last: bool  # of its piece, so that no step starts from it


def _end_to_end(pieces: list[tuple[range, int]], ends: np.ndarray) -> Iterator[_Row]:
    """Each piece stops at the first of its steps that `ends` under its new goal."""
    first = 0
    for steps, goal in pieces:
        length = next((i + 1 for i in range(len(steps)) if ends[first + i]), len(steps))
        yield from (_Row(steps[i], goal, first + i, is_last=False) for i in range(length))
        yield _Row(steps[0] + length, goal, first, is_last=True)
        first += len(steps)
