"""The tables of a report."""

import math
import re
from collections.abc import Callable

import numpy as np

from backtrail.report import comparisons
from backtrail.report.groups import Groups, differences, settings_of
from backtrail.report.runs import POLICIES, WITHOUT_PLANNING, Run
from backtrail.report.statistics import ENOUGH_RUNS, mean_interval, t_interval
from backtrail.report.tables import Cell, Estimate, Share, Span, Summary

LAST_EPISODES = 20
WITHIN_SEEN = "Intervals are cut at the lowest and highest scores seen."
FINAL_SCORE = "Final scores are the last stochastic evaluations or, where an arm has none, the ends of the curves."
_BOOTSTRAP = f"Intervals are 95% stratified bootstrap ones or, with fewer than {ENOUGH_RUNS} runs in an environment,"
INTERVALS = f"{_BOOTSTRAP} jackknife t intervals. A single run gives none, and nor do runs that all score alike."
FRACTION_INTERVALS = f"{_BOOTSTRAP} Wilson's. A single run gives none."
SCALES = {
    comparisons.HUMAN: "A random policy is 0 and a human 1, by the figures that DeepMind's DQN Zoo lists.",
    comparisons.MIN_MAX: "In each environment, the lowest score of any run is 0 and the highest 1.",
}


def summaries(groups: Groups) -> list[Summary]:
    """Those that these runs have something to fill."""
    groups, scores = _scored(groups), scores_of(groups)
    scales = {"Human-normalised scores": comparisons.human_scale(groups)}
    if (shared := comparisons.shared_scale(scores)).name == comparisons.MIN_MAX and len(scores) > 1:
        scales["Aggregate scores"] = shared
    overall = [_aggregates(title, scale, groups, scores) for title, scale in scales.items()]
    return [table for table in (_scores(groups), *overall, _improvement(scores)) if table.rows]


def scores_of(groups: Groups) -> comparisons.Scores:
    scores: comparisons.Scores = {}
    for env, panel in _scored(groups).items():
        for label, runs in panel.items():
            scores.setdefault(label, {})[env] = np.array(list(map(_measure_of(panel), runs)))
    return scores


def _measure_of(panel: dict[str, list[Run]]) -> Callable[[Run], float]:
    """Training explores, and so scores less. An arm that logged nothing else is not set against evaluations."""

    def is_evaluated(run: Run) -> bool:
        return bool(run.last or re.search("eval|test|^mean$", run.series.lower()))

    return final_score if all(any(map(is_evaluated, runs)) for runs in panel.values() if runs) else _end_of_curve


def final_score(run: Run) -> float:
    """Its last stochastic evaluation or, if it has none, the end of its curve."""
    return run.last["stochastic_mean"] if "stochastic_mean" in run.last else _end_of_curve(run)


def each_run(groups: Groups) -> Summary:
    rows: list[list[Cell]] = []
    for env, panel in _scored(groups).items():
        measure = _measure_of(panel)
        for run in (run for runs in panel.values() for run in runs):
            seed = settings_of(run).get("seed")
            numbered = seed if isinstance(seed, int) else None
            both = [Estimate(run.last[key]) if key in run.last else None for key in POLICIES.values()]
            rows.append([env or None, run.label, numbered, _steps(run), *both, Estimate(measure(run)), run.name])
    header = ["Environment", "Agent", "Seed", "Steps", "Greedy", "Stochastic", "Final score", "Path"]
    return Summary("Runs", FINAL_SCORE, header, rows)


def _scored(groups: Groups) -> Groups:
    return {
        env: {label: some for label, runs in panel.items() if (some := [run for run in runs if len(run.y)])}
        for env, panel in groups.items()
    }


def _end_of_curve(run: Run) -> float:
    return float(run.y[-LAST_EPISODES if run.episodes else -1 :].mean()) if len(run.y) else math.nan


def _steps(run: Run) -> int:
    return round(max(run.x[-1], run.last.get("x", 0)))


def _scores(groups: Groups) -> Summary:
    rows: list[list[Cell]] = []
    some_plan = any(
        WITHOUT_PLANNING in run.last for panel in groups.values() for runs in panel.values() for run in runs
    )
    for env, panel in groups.items():
        for label, runs in panel.items():
            steps, has_curve = list(map(_steps, runs)), all(run.y is not run.evaluations.get("mean") for run in runs)
            end = _mean_of([_end_of_curve(run) for run in runs]) if has_curve else None
            evaluated = [part(runs, policy) for part in (_evaluated, _cut) for policy in POLICIES]
            alone = [run.last[WITHOUT_PLANNING] for run in runs if WITHOUT_PLANNING in run.last]
            evaluated += [_mean_of(alone) if alone else None] * some_plan
            rows.append([env or None, label, len(runs), Span(min(steps), max(steps)), end, *evaluated])
    note = (
        f"The curve's end is the mean of the last {LAST_EPISODES} training episodes, or a log's last value. Greedy and "
        "stochastic are the last evaluation, and cut counts its episodes that a cap on steps ended early. In brackets "
        "are 95% intervals of the mean by Student's t: over runs, or over the evaluation's episodes where there is one "
        "run. Scores that are all alike give none."
    )
    note += series_read(groups)
    if mixed := {label: None for panel in groups.values() for label, runs in panel.items() if len(_commits(runs)) > 1}:
        note += f" Runs from different git commits are pooled in: {'; '.join(mixed)}."
    header = ["Environment", "Agent", "Runs", "Steps", "Curve's end", "Greedy", "Stochastic"]
    header += ["Greedy cut", "Stochastic cut", *["Greedy without planning"] * some_plan]
    return Summary("Scores", note, header, rows)


def series_read(groups: Groups) -> str:
    """A sentence on what was taken from other libraries' logs, with a space before it."""
    runs = [run for panel in groups.values() for runs in panel.values() for run in runs]
    names = dict.fromkeys(run.series for run in runs if run.series.lower() not in ("", "return", "r", "value"))
    said = [f"{name} for {', '.join({run.label: 0 for run in runs if run.series == name})}" for name in names]
    return f" Read from the logs: {'; '.join(said)}." * bool(said)


def _commits(runs: list[Run]) -> set[str]:
    records = (run.config.get("provenance", {}).get("git") for run in runs)
    return {str(git.get("commit")) for git in records if isinstance(git, dict)}


def _evaluated(runs: list[Run], policy: str) -> Estimate | None:
    column = POLICIES[policy]
    runs = [run for run in runs if column in run.last]
    if len(runs) != 1:
        return _mean_of([run.last[column] for run in runs]) if runs else None
    mean, spread = runs[0].last[column], runs[0].last.get(column.replace("mean", "stdev"), math.nan)
    return Estimate(mean, *t_interval(mean, spread, runs[0].eval_episodes or 1))


def _cut(runs: list[Run], policy: str) -> Share | None:
    runs = [run for run in runs if f"{policy}_cut" in run.last]
    played = [run.eval_episodes for run in runs]
    cut = int(sum(run.last[f"{policy}_cut"] for run in runs))
    return Share(cut, sum(played) if all(played) else None) if runs else None


def _aggregates(title: str, scale: comparisons.Scale, groups: Groups, scores: comparisons.Scores) -> Summary:
    note = (
        f"{SCALES[scale.name]} {FINAL_SCORE} The median and the mean are of the environments' means, and the "
        f"interquartile mean is of all runs. Every environment weighs the same. {INTERVALS}"
    )
    rows: list[list[Cell]] = []
    found: dict[str, list[float]] = {}
    for label, by_env in scores.items():
        if envs := [env for env in scale.marks if env in by_env]:
            found, names = comparisons.aggregates(by_env, scale), ", ".join(envs) if len(envs) <= 6 else len(envs)
            rows.append([label, str(names), *(Estimate(x, low, high) for x, low, high in found.values())])
            if varied := differences([run for env in envs for run in groups[env][label]]):
                note += f" The runs of {label} differ in {', '.join(varied)}."
    return Summary(title, note, ["Agent", "Games" if scale.name == comparisons.HUMAN else "Environments", *found], rows)


def _improvement(scores: comparisons.Scores) -> Summary:
    rows: list[list[Cell]] = [
        [pair.label, pair.against, pair.environments, Estimate(pair.probability, pair.low, pair.high, places=2)]
        for pair in comparisons.improvements(scores)
    ]
    note = (
        "The chance that a run of the first scores above a run of the second, averaged over shared environments. "
        + FRACTION_INTERVALS
    )
    if len(scores) > comparisons.ALL_PAIRS_UP_TO:
        note += " There are too many arms for every pair, so each environment's first is set against the rest."
    return Summary("Probability of improvement", note, ["Agent", "Against", "Environments", "Probability"], rows)


def _mean_of(values: list[float]) -> Estimate:
    return Estimate(float(np.mean(values)), *mean_interval(values))
