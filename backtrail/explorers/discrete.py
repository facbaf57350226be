"""Explorers for discrete actions."""

from dataclasses import dataclass

import numpy as np

from backtrail.base.checks import require_number
from backtrail.explorers.base import Explorer
from backtrail.explorers.legal import best_legal


@dataclass
class Greedy(Explorer):
    """Always the best legal action."""

    def select_actions(
        self, t: int, values: np.ndarray, rng: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        return best_legal(values, mask)


class EpsilonGreedy(Explorer):
    """With probability ε a uniformly random legal action, otherwise the best one."""

    def compute_epsilon(self, t: int) -> float:
        raise NotImplementedError

    def epsilons(self, t: int, n_envs: int) -> float | np.ndarray:
        return self.compute_epsilon(t)

    def select_actions(
        self, t: int, values: np.ndarray, rng: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        explore = rng.random(len(values)) < self.epsilons(t, len(values))
        return best_legal(np.where(explore[:, None], rng.random(values.shape), values), mask)


@dataclass
class ConstantEpsilonGreedy(EpsilonGreedy):
    """ε-greedy with a fixed `epsilon`."""

    epsilon: float

    def __post_init__(self) -> None:
        require_number(self, "epsilon", 0, 1)

    def compute_epsilon(self, t: int) -> float:
        return self.epsilon


@dataclass
class LinearDecayEpsilonGreedy(EpsilonGreedy):
    """ε moves in a straight line from `start_epsilon` to `end_epsilon` over `decay_steps`, then stays."""

    start_epsilon: float
    end_epsilon: float
    decay_steps: int

    def __post_init__(self) -> None:
        require_number(self, "start_epsilon", 0, 1)
        require_number(self, "end_epsilon", 0, 1)
        require_number(self, "decay_steps")

    def compute_epsilon(self, t: int) -> float:
        if t >= self.decay_steps:
            return self.end_epsilon
        return self.start_epsilon + (self.end_epsilon - self.start_epsilon) * t / self.decay_steps


@dataclass
class EpsilonZGreedy(LinearDecayEpsilonGreedy):
    """εz-greedy (Dabney et al. 2021): a random action is held for n steps, with `P(n) ∝ n^−mu` up to `longest`.

    ε is the chance of beginning one. It moves from `start_epsilon` to `end_epsilon` over `decay_steps`. The paper
    holds an action for up to 10,000 steps. The default of 30 is ours, for short runs.
    """

    mu: float = 2.0
    longest: int = 30
    state_fields = ("held", "steps_left")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number(self, "mu")
        require_number(self, "longest", 1, 1_000_000, whole=True)
        odds = np.cumsum(np.arange(1.0, self.longest + 1) ** -self.mu)
        self._cumulative = odds / odds[-1]
        self.held, self.steps_left = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def select_actions(
        self, t: int, values: np.ndarray, rng: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        n_envs = len(values)
        if len(self.held) != n_envs:
            self.held, self.steps_left = np.zeros(n_envs, np.int64), np.zeros(n_envs, np.int64)
        holds = self.steps_left > 0
        if mask is not None:
            holds &= np.asarray(mask, bool)[np.arange(n_envs), self.held]
        begins = ~holds & (rng.random(n_envs) < self.epsilons(t, n_envs))
        chosen = best_legal(np.where(begins[:, None], rng.random(values.shape), values), mask)
        further_steps = np.searchsorted(self._cumulative, rng.random(n_envs))
        self.steps_left = np.where(holds, self.steps_left - 1, begins * further_steps)
        self.held = np.where(holds, self.held, chosen)
        return self.held.copy()

    def reset(self, ended: np.ndarray) -> None:
        if len(self.steps_left) == len(ended):
            self.steps_left = np.where(ended, 0, self.steps_left)


@dataclass
class PerEnvEpsilonZGreedy(EpsilonZGreedy):
    """εz-greedy in which environment i of N has `ε^(1 + alpha·i/(N − 1))`, but no less than `end_epsilon`.

    Some environments soon play nearly greedily, while others still explore. So one `decay_steps` suits short episodes
    and long ones. `start_epsilon`, `mu` and `longest` are as in `EpsilonZGreedy`.
    """

    alpha: float = 15.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number(self, "alpha")

    def epsilons(self, t: int, n_envs: int) -> np.ndarray:
        epsilon = self.compute_epsilon(t)
        return np.maximum(_spread(epsilon, self.alpha, n_envs), min(epsilon, self.end_epsilon))


@dataclass
class ExponentialDecayEpsilonGreedy(EpsilonGreedy):
    """`ε = max(start_epsilon · decay^t, end_epsilon)`."""

    start_epsilon: float
    end_epsilon: float
    decay: float

    def __post_init__(self) -> None:
        require_number(self, "start_epsilon", 0, 1)
        require_number(self, "end_epsilon", 0, 1)
        require_number(self, "decay", 0, 1, above=True)

    def compute_epsilon(self, t: int) -> float:
        return max(self.start_epsilon * self.decay**t, self.end_epsilon)


@dataclass
class PerEnvEpsilonGreedy(EpsilonGreedy):
    """R2D2's spread: environment i of N has `ε = epsilon^(1 + alpha·i/(N − 1))`."""

    epsilon: float = 0.4
    alpha: float = 7.0

    def __post_init__(self) -> None:
        require_number(self, "epsilon", 0, 1)
        require_number(self, "alpha")

    def epsilons(self, t: int, n_envs: int) -> np.ndarray:
        return _spread(self.epsilon, self.alpha, n_envs)


def _spread(epsilon: float, alpha: float, n_envs: int) -> np.ndarray:
    return epsilon ** np.linspace(1, 1 + alpha, n_envs)


@dataclass
class Boltzmann(Explorer):
    """Samples from `softmax(values / T)` over the legal actions. For action values, `T` is in your rewards' units."""

    T: float = 1.0

    def __post_init__(self) -> None:
        require_number(self, "T", above=True)

    def select_actions(
        self, t: int, values: np.ndarray, rng: np.random.Generator, mask: np.ndarray | None = None
    ) -> np.ndarray:
        # The Gumbel-max trick needs no exponential, so large values cannot overflow.
        return best_legal(values + self.T * rng.gumbel(size=values.shape), mask)
