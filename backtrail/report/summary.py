"""The tables of a report."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from backtrail.report.atari_scores import RANDOM_AND_HUMAN
from backtrail.report.foreign import read_curves
from backtrail.report.groups import Groups
from backtrail.report.runs import Run
from backtrail.report.statistics import (
    bootstrap_interval,
    interquartile_mean,
    mean_interval,
    probability_of_improvement,
    t_interval,
)

LAST_EPISODES = 20
NOTHING = "–"


class Summary(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]


def summaries(groups: Groups) -> list[Summary]:
    """Those that these runs have something to fill."""
    groups = {
        env: {label: [run for run in runs if len(run.y)] for label, runs in panel.items()}
        for env, panel in groups.items()
    }
    groups = {env: {label: runs for label, runs in panel.items() if runs} for env, panel in groups.items()}
    scores: dict[str, dict[str, np.ndarray]] = {}  # by label, then by environment
    for env, panel in groups.items():
        for label, runs in panel.items():
            scores.setdefault(label, {})[env] = np.array([final_score(run) for run in runs])
    return [table for table in (_scores(groups), _normalised(scores), _comparisons(scores)) if table.rows]


def final_score(run: Run) -> float:
    """Its last stochastic evaluation or, if it has none, the end of its curve."""
    evaluated = run.evaluated_at and "stochastic" in run.evaluations
    return float(run.evaluations["stochastic"][1][-1]) if evaluated else _end_of_curve(run)


def _end_of_curve(run: Run) -> float:
    return float(run.y[-LAST_EPISODES if run.episodes else -1 :].mean())


def _scores(groups: Groups) -> Summary:
    rows = []
    for env, panel in groups.items():
        for label, runs in panel.items():
            steps = [max([run.x[-1], *run.evaluated_at[-1:]]) for run in runs]
            length = f"{min(steps):,.0f}" + (f" to {max(steps):,.0f}" if max(steps) > min(steps) else "")
            end = _mean_of([_end_of_curve(run) for run in runs])
            rows.append(
                [
                    env or NOTHING,
                    label,
                    str(len(runs)),
                    length,
                    end,
                    *(_evaluated(runs, p) for p in ("greedy", "stochastic")),
                ]
            )
    note = (
        f"The curve's end is the mean of the last {LAST_EPISODES} training episodes, or a log's last value. Greedy and "
        "stochastic are the last evaluation. In brackets are 95% intervals of the mean by Student's t: over runs, or "
        "over the evaluation's episodes where there is one run."
    )
    return Summary(
        "Scores", note, ["Environment", "Agent", "Runs", "Steps", "Curve's end", "Greedy", "Stochastic"], rows
    )


def _evaluated(runs: list[Run], policy: str) -> str:
    runs = [run for run in runs if policy in run.evaluations and len(run.evaluated_at)]
    means = [float(run.evaluations[policy][1][-1]) for run in runs]
    if len(runs) != 1 or not runs[0].config:
        return _mean_of(means) if means else NOTHING
    spread = read_curves(Path(runs[0].name, "scores.txt"), y="stdev" if policy == "greedy" else "stochastic_stdev")[
        0
    ].y[-1]
    return _with_interval(means[0], t_interval(means[0], spread, runs[0].config["run"]["eval_episodes"]))


def _normalised(scores: dict[str, dict[str, np.ndarray]]) -> Summary:
    def median(*games: np.ndarray) -> np.ndarray:
        return np.median([game.mean(-1) for game in games], 0)

    def pooled(*games: np.ndarray) -> np.ndarray:
        return interquartile_mean(np.concatenate(games, -1))

    rows = []
    for label, by_env in scores.items():
        known = {env: marks for env in by_env if (marks := RANDOM_AND_HUMAN.get(env.lower().replace(" ", "_")))}
        games = [(by_env[env] - random) / (human - random) for env, (random, human) in known.items()]
        if games:
            names = ", ".join(known) if len(known) <= 6 else f"{len(known)} games"
            rows.append([label, names, _bootstrapped(median, games), _bootstrapped(pooled, games)])
    note = (
        "A random policy is 0 and a human 1, by the figures that DeepMind's DQN Zoo lists. A run's score is its last "
        "stochastic evaluation, or else its curve's end. The median is of the games' means, and the interquartile mean "
        "of all runs. Intervals are 95% stratified bootstrap ones, which are too narrow with fewer than about 10 runs."
    )
    return Summary("Human-normalised scores", note, ["Agent", "Games", "Median", "Interquartile mean"], rows)


def _comparisons(scores: dict[str, dict[str, np.ndarray]]) -> Summary:
    def chance(*pairs: np.ndarray) -> np.ndarray:
        return np.mean(list(map(probability_of_improvement, pairs[::2], pairs[1::2])), 0)

    rows = []
    for (one, ours), (other, theirs) in itertools.combinations(scores.items(), 2):
        if shared := [env for env in ours if env in theirs]:
            pairs = [side[env] for env in shared for side in (ours, theirs)]
            rows.append([one, other, str(len(shared)), _bootstrapped(chance, pairs)])
    note = "The chance that a run of the first scores above a run of the second, averaged over shared environments."
    return Summary("Probability of improvement", note, ["Agent", "Against", "Environments", "Probability"], rows)


def _bootstrapped(statistic: Callable[..., np.ndarray], samples: list[np.ndarray]) -> str:
    """A single run says nothing of the spread, so then there is no interval."""
    interval = bootstrap_interval(statistic, samples).tolist() if min(map(len, samples)) > 1 else [math.nan] * 2
    return _with_interval(float(statistic(*samples)), interval)


def _mean_of(values: list[float]) -> str:
    return _with_interval(float(np.mean(values)), mean_interval(values))


def _with_interval(value: float, interval: Sequence[float]) -> str:
    digits = 0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2
    low, high = interval
    return f"{value:,.{digits}f}" + (f" ({low:,.{digits}f} to {high:,.{digits}f})" if math.isfinite(low + high) else "")
