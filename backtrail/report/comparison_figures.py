"""The figures of Agarwal et al. 2021 (rliable). Each function gives its figure, and the rows of what it drew."""

import textwrap
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from backtrail.base.errors import UsageError
from backtrail.report import comparisons
from backtrail.report.bands import Points, aligned, smoothed
from backtrail.report.groups import Groups
from backtrail.report.statistics import interquartile_mean, stratified_interval
from backtrail.report.style import COLOURS, Drawing, Sheet
from backtrail.report.summary import FINAL_SCORE, FRACTION_INTERVALS, INTERVALS, SCALES, WITHIN_SEEN, scores_of

THRESHOLDS, CHECKPOINTS = 200, 20
Drawn = tuple[Sheet, list[tuple]]


class NothingToCompare(UsageError):
    """Runs that do not allow the figure that was asked for."""


def aggregates(groups: Groups, drawing: Drawing) -> Drawn:
    scale = _scale(scores := scores_of(groups))
    found = {label: comparisons.aggregates(by_env, scale) for label, by_env in scores.items()}
    names = list(next(iter(found.values())))
    across = len(names) if Sheet(drawing.width).get_figwidth() > 5 else 2 - len(names) % 2
    figure = Sheet(drawing.width, len(names), across, 0.7 + 0.2 * len(found))
    for index, (axes, name) in enumerate(zip(figure.axes, names)):
        colours = [style["color"] for style in figure.styles_of(found).values()]
        _bars(figure, axes, {label: own[name] for label, own in found.items()}, colours, index % across == 0)
        figure.finish(axes, name, textwrap.fill(scale.name, figure.letters() // across - 12), "")
        axes.locator_params("x", nbins=3)
    figure.add_caption(f"{_over(scale)} {FINAL_SCORE} {INTERVALS}")
    rows = [(label, name, *numbers) for label, own in found.items() for name, numbers in own.items()]
    return figure, [("Agent", "Aggregate", "Score", "Score low", "Score high"), *rows]


def profile(groups: Groups, drawing: Drawing) -> Drawn:
    scale = _scale(scores := scores_of(groups))
    values = np.unique(np.concatenate([runs for by_env in scores.values() for runs in scale.of(by_env)]))
    margin = 0.04 * (np.ptp(values) or abs(values[0]) or 1)
    steps = np.quantile(values, np.linspace(0, 1, THRESHOLDS)) if len(values) > THRESHOLDS else values
    x = np.array([values[0] - margin, *steps, values[-1] + margin])
    bands = {label: np.array([x, *comparisons.performance_profile(scale.of(own), x)]) for label, own in scores.items()}
    figure, rows = _lines(bands, drawing, f"{scale.name} τ", "Fraction of runs above τ", "post")
    figure.add_caption(f"Performance profiles. {_over(scale)} {FINAL_SCORE} {FRACTION_INTERVALS}")
    return figure, [("Agent", "Threshold", "Fraction", "Fraction low", "Fraction high"), *rows]


def improvement(groups: Groups, drawing: Drawing) -> Drawn:
    if not (pairs := list(comparisons.improvements(scores_of(groups)))):
        raise NothingToCompare("No two arms have scores in one environment, so none can improve on another. Add runs.")
    figure = Sheet(drawing.width, height=0.6 + 0.25 * len(pairs))
    (axes,) = figure.axes
    axes.axvline(0.5, color="0.4", linewidth=0.8)
    _bars(figure, axes, {f"{pair.label} > {pair.against}": pair[3:] for pair in pairs}, COLOURS[0], True)
    axes.set_xlim(-0.03, 1.03)
    figure.finish(axes, "", "Probability of improvement", "")
    what = "The chance that a run of the first arm scores above a run of the second, averaged over shared environments."
    figure.add_caption(f"{what} {FINAL_SCORE} {FRACTION_INTERVALS}")
    return figure, [("Agent", "Against", "Environments", "Probability", "Probability low", "Probability high"), *pairs]


def efficiency(groups: Groups, drawing: Drawing) -> Drawn:
    """The interquartile mean against steps, as far as all of an arm's runs reach."""
    envs = _scale(scores_of(groups)).marks
    runs = [(label, env, run) for env in envs for label, some in groups[env].items() for run in some if len(run.y)]
    evaluated = all(len(run.evaluations.get("stochastic_mean", ())) > 2 for *_, run in runs) and not drawing.window
    curves: dict[str, list[tuple[str, Points]]] = {}
    for label, env, run in runs:
        found = run.evaluations
        points = (found["x"], found["stochastic_mean"]) if evaluated else smoothed(run, drawing.window)
        curves.setdefault(label, []).append((env, points))
    scores, xs = {}, {}
    for label, own in curves.items():
        x, values = aligned([points for _, points in own])
        whole = np.flatnonzero(np.isfinite(values).all(1))
        if not len(whole):
            raise NothingToCompare(f"The runs of {label} have no stretch of {drawing.x} in common. Leave some out.")
        whole = np.unique(whole[np.searchsorted(x[whole], np.linspace(x[whole[0]], x[whole[-1]], CHECKPOINTS))])
        xs[label], scores[label] = x[whole], {env: values[whole][:, [env == its for its, _ in own]] for env in envs}
    scale, bands = _scale(scores), {}
    scaled = {label: scale.of(own) for label, own in scores.items()}
    seen = np.concatenate([game.ravel() for games in scaled.values() for game in games])
    for label, games in scaled.items():
        low, high = np.clip(stratified_interval(interquartile_mean, games), seen.min(), seen.max())
        bands[label] = np.array([xs[label], interquartile_mean(*games), low, high])
    figure, rows = _lines(bands, drawing, drawing.x, f"IQM {scale.name.lower()}", None)
    what = "stochastic evaluations" if evaluated else "learning curves"
    figure.add_caption(f"The interquartile mean (IQM) of all runs' {what}. {_over(scale)} {INTERVALS} {WITHIN_SEEN}")
    return figure, [("Agent", drawing.x, "IQM", "IQM low", "IQM high"), *rows]


def _scale(scores: comparisons.Scores) -> comparisons.Scale:
    if not (scale := comparisons.shared_scale(scores)).marks:
        raise NothingToCompare("No environment has a score of every arm, so they cannot be compared. Leave some out.")
    return scale


def _over(scale: comparisons.Scale) -> str:
    envs = ", ".join(scale.marks) if len(scale.marks) <= 6 else f"the {len(scale.marks)} environments of every arm"
    return f"On {envs}. " * bool(envs) + SCALES.get(scale.name, "")


def _bars(figure: Sheet, axes: Axes, estimates: dict[str, Sequence[float]], colours: Sequence, is_named: bool) -> None:
    (value, low, high), places = np.array(list(estimates.values())).T, range(len(estimates))
    axes.hlines(places, low, high, colours, linewidth=figure.points + 2, alpha=0.6)
    axes.plot(value, places, "|", color="black", markersize=figure.points + 4, markeredgewidth=figure.line_width)
    names = [textwrap.fill(name, min(figure.letters() // 2, 44)) * is_named for name in estimates]
    axes.set_yticks(places, names, parse_math=False)
    axes.set_ylim(len(places) - 0.5, -0.5)


def _lines(bands: dict[str, np.ndarray], drawing: Drawing, x: str, y: str, step: Literal["post"] | None) -> Drawn:
    """Each band is [4, points]: x, the estimate, and its interval's ends."""
    figure, lines = Sheet(drawing.width), {}
    (axes,) = figure.axes
    for label, style in figure.styles_of(bands).items():
        xs, centre, low, high = bands[label]
        (lines[label],) = axes.plot(
            xs, centre, ds="steps-post" if step else "default", marker="." * (not step), **style
        )
        axes.fill_between(xs, low, high, step=step, color=style["color"], alpha=0.16, linewidth=0)
    figure.finish(axes, "", x, y)
    figure.add_legend(axes, lines)
    return figure, [(label, *numbers) for label, band in bands.items() for numbers in band.T.tolist()]
