"""Which way each episode is played, and whether the plan has done better than the network."""

import dataclasses
import math

import numpy as np

from backtrail.base.state import Stateful

USUAL, NETWORK, PLAN, EXPLORE = range(4)
LONGEST = 1000  # steps. A longer episode is played and scored in pieces.
MEMORY = 0.15  # a trial's weight falls by e over this share of the steps so far
SHORTEST_MEMORY = 500


@dataclasses.dataclass
class Scores(Stateful):
    """A weighted mean of one side's trials, in which recent ones count most."""

    weight: float = 0.0
    squared_weights: float = 0.0
    mean: float = 0.0
    squared_errors: float = 0.0
    last_step: float = 0.0

    state_fields = ("weight", "squared_weights", "mean", "squared_errors", "last_step")

    def add(self, score: float, step: int) -> None:
        kept = math.exp((self.last_step - step) / max(MEMORY * step, SHORTEST_MEMORY))
        self.weight, self.squared_weights = self.weight * kept + 1, self.squared_weights * kept**2 + 1
        error = score - self.mean
        self.mean += error / self.weight
        self.squared_errors = self.squared_errors * kept + error * (score - self.mean)
        self.last_step = step

    def variance(self, gap: float) -> float:
        """Of the mean. The `gap` to the other side counts as an error too, so one trial of each proves nothing."""
        return (self.squared_errors + gap**2 / 2) * self.squared_weights / self.weight**3


class Trials(Stateful):
    """An episode is played in one of four ways, each for its share of the steps.

    `NETWORK` and `PLAN` are greedy trials of the two. `USUAL` is the explorer's way, and `EXPLORE` the planner's.
    A trial's score is its return plus its discounted return, so of two that reach a goal, the quicker is better.
    """

    state_fields = ("way", "score", "length", "owed", "usual", "network", "plan", "steps", "verdict")

    def __init__(self) -> None:
        self.usual, self.network, self.plan, self.steps = Scores(), Scores(), Scores(), 0
        self.owed = np.zeros(4)  # steps that each way is behind its share
        self.verdict: bool | None = None  # whether the plan leads, once the trials have shown either
        self.begin(0, USUAL)

    def begin(self, lanes: int, way: int) -> None:
        self.way, self.length, self.score = np.full(lanes, way), np.zeros(lanes, np.int64), np.zeros(lanes)

    @property
    def lead(self) -> float:
        """How far the plan's mean score is above the network's, in standard errors."""
        gap = self.plan.mean - self.network.mean
        if not (gap and self.plan.weight and self.network.weight):
            return 0.0
        return gap / math.sqrt(self.plan.variance(gap) + self.network.variance(gap))

    @property
    def usual_leads(self) -> bool:
        """Whether the usual episodes, for all their exploring, score more than either side's trials."""
        return self.usual.mean > max(self.network.mean, self.plan.mean)

    def call_off(self) -> None:
        """The trials under way will not be scored."""
        self.way[self.way != EXPLORE] = USUAL

    def add(self, reward: np.ndarray, ended: np.ndarray, trials: float, explore: float, gamma: float) -> None:
        """One step of every environment. `trials` is their share of the steps, and `explore` a share of the rest."""
        explore *= min(max(1 + self.lead, 0), 1)  # a planner whose plans are poor is a poor guide too
        shares = np.array([(1 - trials) * (1 - explore), trials / 2, trials / 2, (1 - trials) * explore])
        self.steps += len(reward)
        self.owed += len(reward) * shares - np.bincount(self.way, minlength=4)
        self.score += reward * (1 + gamma**self.length)
        self.length += 1
        for lane in np.flatnonzero(ended | (self.length >= LONGEST)):
            if self.way[lane] == USUAL:
                self.usual.add(float(self.score[lane]), self.steps)
            elif self.way[lane] != EXPLORE:
                self.judge(int(self.way[lane]), float(self.score[lane]))
            under_way = np.bincount(np.delete(self.way, lane), minlength=4) * self.length[lane] / 2
            self.way[lane] = np.argmax(np.where(shares > 0, self.owed - under_way, -np.inf))
            self.length[lane], self.score[lane] = 0, 0.0
        if self.plan.weight and (self.score[self.way == NETWORK] > max(self.plan.mean, 0)).any():
            self.verdict = False  # a trial of the network has passed the plan's mean before its end

    def judge(self, way: int, score: float) -> None:
        """A side takes the lead once it is further ahead than luck explains."""
        (self.plan if way == PLAN else self.network).add(score, self.steps)
        count = min(self.network.weight, self.plan.weight)
        luck = math.sqrt(math.log(max(count, math.e)))  # each trial is another chance to be lucky
        if round(abs(self.lead) - luck, 9) > 0:
            self.verdict = self.lead > 0
