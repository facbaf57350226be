"""Explorers pick actions for a whole batch at once, and never pick one that a mask forbids."""

from backtrail.explorers.base import Explorer
from backtrail.explorers.continuous import AdditiveGaussian, AdditiveOU
from backtrail.explorers.discrete import (
    Boltzmann,
    ConstantEpsilonGreedy,
    EpsilonZGreedy,
    ExponentialDecayEpsilonGreedy,
    Greedy,
    LinearDecayEpsilonGreedy,
    PerEnvEpsilonGreedy,
    PerEnvEpsilonZGreedy,
)

__all__ = [
    "AdditiveGaussian",
    "AdditiveOU",
    "Boltzmann",
    "ConstantEpsilonGreedy",
    "EpsilonZGreedy",
    "Explorer",
    "ExponentialDecayEpsilonGreedy",
    "Greedy",
    "LinearDecayEpsilonGreedy",
    "PerEnvEpsilonGreedy",
    "PerEnvEpsilonZGreedy",
]
BUILT_IN = {name: globals()[name] for name in __all__ if name != "Explorer"}
