"""Comparing arms across environments, as Agarwal et al. 2021 do."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from backtrail.report.atari_scores import RANDOM_AND_HUMAN
from backtrail.report.statistics import RESAMPLES

Scores = dict[str, dict[str, np.ndarray]]  # each run's, by label and then by environment
ALL_PAIRS_UP_TO = 12  # arms
THRESHOLDS = 200


class Improvement(NamedTuple):
    label: str
    against: str
    environments: int
    probability: float
    low: float
    high: float


class Profiles(NamedTuple):
    scale: str  # what the thresholds measure
    environments: list[str]
    thresholds: np.ndarray
    fractions: dict[str, np.ndarray]  # by label: [3, thresholds], the estimate and its interval's ends


def human_normalised(scores: Scores) -> Scores:
    """Of the Atari games among them."""
    found: Scores = {}
    for label, by_env in scores.items():
        for env, runs in by_env.items():
            if marks := RANDOM_AND_HUMAN.get(env.lower().replace(" ", "_")):
                found.setdefault(label, {})[env] = (runs - marks[0]) / (marks[1] - marks[0])
    return found


def performance_profile(games: Sequence[np.ndarray], thresholds: np.ndarray, resamples: int = RESAMPLES) -> np.ndarray:
    """The fraction of runs that score above each threshold, every game weighing the same, and its interval: [3, T]."""
    rng = np.random.default_rng(0)
    above = [runs[:, None] > thresholds for runs in games]
    drawn = sum(_resampled(len(own), resamples, rng) @ own for own in above) / len(games)
    return np.stack([np.mean([own.mean(0) for own in above], 0), *_interval(np.asarray(drawn), games)])


def improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], resamples: int = RESAMPLES) -> list[float]:
    """The probability of improvement, averaged over games, and its interval. A tie counts half."""
    rng, estimates, drawn = np.random.default_rng(0), [], []
    for one, other in zip(ours, theirs):
        wins = (np.sign(one[:, None] - other) + 1) / 2
        estimates.append(wins.mean())
        drawn.append(((_resampled(len(one), resamples, rng) @ wins) * _resampled(len(other), resamples, rng)).sum(1))
    return [float(np.mean(estimates)), *_interval(np.mean(drawn, 0), [*ours, *theirs]).tolist()]


def improvements(scores: Scores) -> Iterator[Improvement]:
    firsts = {env: label for label, by_env in reversed(scores.items()) for env in by_env}.values()
    for (label, ours), (against, theirs) in itertools.combinations(scores.items(), 2):
        shared = [env for env in ours if env in theirs]
        if shared and (len(scores) <= ALL_PAIRS_UP_TO or label in firsts):
            found = improvement([ours[env] for env in shared], [theirs[env] for env in shared])
            yield Improvement(label, against, len(shared), *found)


def profiles(scores: Scores) -> Profiles | None:
    """Over the environments that every arm has, if there are any."""
    shared = [env for env in next(iter(scores.values()), ()) if all(env in by_env for by_env in scores.values())]
    if not shared:
        return None
    scale, scaled = _on_one_scale({label: {env: own[env] for env in shared} for label, own in scores.items()}, shared)
    values = np.unique(np.concatenate([runs for by_env in scaled.values() for runs in by_env.values()]))
    margin = 0.04 * (np.ptp(values) or abs(values[0]) or 1)
    steps = np.quantile(values, np.linspace(0, 1, THRESHOLDS)) if len(values) > THRESHOLDS else values
    thresholds = np.array([values[0] - margin, *steps, values[-1] + margin])
    fractions = {label: performance_profile(list(by_env.values()), thresholds) for label, by_env in scaled.items()}
    return Profiles(scale, shared, thresholds, fractions)


def _on_one_scale(scores: Scores, envs: list[str]) -> tuple[str, Scores]:
    human = human_normalised(scores)
    if len(next(iter(human.values()), ())) == len(envs):
        return "human-normalised score", human
    if len(envs) == 1:
        return "score", scores
    scaled: Scores = {label: {} for label in scores}
    for env in envs:
        everyone = np.concatenate([by_env[env] for by_env in scores.values()])
        for label, by_env in scores.items():
            scaled[label][env] = (by_env[env] - everyone.min()) / (np.ptp(everyone) or 1)
    return "score, from each environment's worst run (0) to its best (1)", scaled


def _resampled(runs: int, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """Each run's share of each resample of one game: [resamples, runs]."""
    return rng.multinomial(runs, np.full(runs, 1 / runs), resamples) / runs


def _interval(drawn: np.ndarray, games: Sequence[np.ndarray]) -> np.ndarray:
    """A single run says nothing of the spread, so then there is none."""
    ends = np.percentile(drawn, [2.5, 97.5], axis=0)
    return ends if min(map(len, games)) > 1 else ends * math.nan
