"""The tables of a report."""

import math
from collections.abc import Callable

import numpy as np

from backtrail.report import comparisons
from backtrail.report.groups import Groups, differences, settings_of
from backtrail.report.runs import POLICIES, Run
from backtrail.report.statistics import bootstrap_interval, interquartile_mean, mean_interval, t_interval
from backtrail.report.tables import Cell, Estimate, Share, Span, Summary

LAST_EPISODES = 20


def summaries(groups: Groups) -> list[Summary]:
    """Those that these runs have something to fill."""
    groups, scores = _scored(groups), scores_of(groups)
    return [table for table in (_scores(groups), _normalised(groups, scores), _improvement(scores)) if table.rows]


def scores_of(groups: Groups) -> comparisons.Scores:
    scores: comparisons.Scores = {}
    for env, panel in _scored(groups).items():
        for label, runs in panel.items():
            scores.setdefault(label, {})[env] = np.array([final_score(run) for run in runs])
    return scores


def final_score(run: Run) -> float:
    """Its last stochastic evaluation or, if it has none, the end of its curve."""
    return run.last["stochastic_mean"] if "stochastic_mean" in run.last else _end_of_curve(run)


def each_run(groups: Groups) -> Summary:
    rows: list[list[Cell]] = []
    for env, panel in _scored(groups).items():
        for run in (run for runs in panel.values() for run in runs):
            seed = settings_of(run).get("seed")
            numbered = seed if isinstance(seed, int) else None
            rows.append([env or None, run.label, numbered, _steps(run), Estimate(final_score(run)), run.name])
    note = "A run's final score is its last stochastic evaluation, or else its curve's end."
    return Summary("Runs", note, ["Environment", "Agent", "Seed", "Steps", "Final score", "Path"], rows)


def _scored(groups: Groups) -> Groups:
    return {
        env: {label: some for label, runs in panel.items() if (some := [run for run in runs if len(run.y)])}
        for env, panel in groups.items()
    }


def _end_of_curve(run: Run) -> float:
    return float(run.y[-LAST_EPISODES if run.episodes else -1 :].mean()) if len(run.y) else math.nan


def _steps(run: Run) -> int:
    return round(max([run.x[-1], *run.evaluated_at[-1:]]))


def _scores(groups: Groups) -> Summary:
    rows: list[list[Cell]] = []
    for env, panel in groups.items():
        for label, runs in panel.items():
            steps, end = list(map(_steps, runs)), _mean_of([_end_of_curve(run) for run in runs])
            evaluated = [part(runs, policy) for part in (_evaluated, _cut) for policy in POLICIES]
            rows.append([env or None, label, len(runs), Span(min(steps), max(steps)), end, *evaluated])
    note = (
        f"The curve's end is the mean of the last {LAST_EPISODES} training episodes, or a log's last value. Greedy and "
        "stochastic are the last evaluation, and cut counts its episodes that a cap on steps ended early. In brackets "
        "are 95% intervals of the mean by Student's t: over runs, or over the evaluation's episodes where there is one "
        "run."
    )
    if mixed := {label: None for panel in groups.values() for label, runs in panel.items() if len(_commits(runs)) > 1}:
        note += f" Runs from different git commits are pooled in: {'; '.join(mixed)}."
    header = ["Environment", "Agent", "Runs", "Steps", "Curve's end", "Greedy", "Stochastic"]
    return Summary("Scores", note, [*header, "Greedy cut", "Stochastic cut"], rows)


def _commits(runs: list[Run]) -> set[str]:
    records = (run.config.get("provenance", {}).get("git") for run in runs)
    return {str(git.get("commit")) for git in records if isinstance(git, dict)}


def _evaluated(runs: list[Run], policy: str) -> Estimate | None:
    column = POLICIES[policy]
    runs = [run for run in runs if column in run.last]
    if len(runs) != 1:
        return _mean_of([run.last[column] for run in runs]) if runs else None
    mean, spread = runs[0].last[column], runs[0].last.get(column.replace("mean", "stdev"), math.nan)
    return Estimate(mean, *t_interval(mean, spread, _episodes(runs[0]) or 1))


def _cut(runs: list[Run], policy: str) -> Share | None:
    runs = [run for run in runs if f"{policy}_cut" in run.last]
    played = list(map(_episodes, runs))
    cut = int(sum(run.last[f"{policy}_cut"] for run in runs))
    return Share(cut, sum(played) if all(played) else None) if runs else None


def _episodes(run: Run) -> int:
    """In its last evaluation, or 0 if it does not say."""
    count = run.config.get("run", {}).get("eval_episodes")
    return int(count) if isinstance(count, int | float) and 0 < count < math.inf else 0


def _normalised(groups: Groups, scores: comparisons.Scores) -> Summary:
    def median(*games: np.ndarray) -> np.ndarray:
        return np.median([game.mean(-1) for game in games], 0)

    def pooled(*games: np.ndarray) -> np.ndarray:
        return interquartile_mean(np.concatenate(games, -1))

    def mean(*games: np.ndarray) -> np.ndarray:
        return np.mean([game.mean(-1) for game in games], 0)

    def optimality_gap(*games: np.ndarray) -> np.ndarray:
        return 1 - mean(*(np.minimum(game, 1) for game in games))

    note = (
        "A random policy is 0 and a human 1, by the figures that DeepMind's DQN Zoo lists. A run's score is its last "
        "stochastic evaluation, or else its curve's end. The median and the mean are of the games' means, and the "
        "interquartile mean of all runs. The optimality gap is how far runs fall short of 1. Intervals are 95% "
        "stratified bootstrap ones, which are too narrow with fewer than about 10 runs."
    )
    rows: list[list[Cell]] = []
    for label, games in comparisons.human_normalised(scores).items():
        names = ", ".join(games) if len(games) <= 6 else f"{len(games)} games"
        statistics = median, pooled, mean, optimality_gap
        rows.append([label, names, *(_bootstrapped(statistic, list(games.values())) for statistic in statistics)])
        if varied := differences([run for game in games for run in groups[game][label]]):
            note += f" The runs of {label} differ in {', '.join(varied)}."
    header = ["Agent", "Games", "Median", "Interquartile mean", "Mean", "Optimality gap"]
    return Summary("Human-normalised scores", note, header, rows)


def _improvement(scores: comparisons.Scores) -> Summary:
    rows: list[list[Cell]] = [
        [pair.label, pair.against, pair.environments, Estimate(pair.probability, pair.low, pair.high, places=2)]
        for pair in comparisons.improvements(scores)
    ]
    note = (
        "The chance that a run of the first scores above a run of the second, averaged over shared environments, with "
        "a 95% stratified bootstrap interval."
    )
    if len(scores) > comparisons.ALL_PAIRS_UP_TO:
        note += " There are too many arms for every pair, so each environment's first is set against the rest."
    return Summary("Probability of improvement", note, ["Agent", "Against", "Environments", "Probability"], rows)


def _bootstrapped(statistic: Callable[..., np.ndarray], samples: list[np.ndarray]) -> Estimate:
    """A single run says nothing of the spread, so then there is no interval."""
    interval = bootstrap_interval(statistic, samples).tolist() if min(map(len, samples)) > 1 else []
    return Estimate(float(statistic(*samples)), *interval)


def _mean_of(values: list[float]) -> Estimate:
    return Estimate(float(np.mean(values)), *mean_interval(values))
