"""Figures of performance profiles, and of the probability of improvement."""

import textwrap
from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from backtrail.report.comparisons import Improvement, Profiles
from backtrail.report.style import COLOURS, add_caption, add_legend, finish, new_figure, styles_of
from backtrail.report.text import for_spreadsheets

_INTERVALS = "95% stratified bootstrap intervals, where every arm has several runs in each environment."


def draw_profiles(profiles: Profiles) -> Figure:
    figure, lines = new_figure(), {}
    axes = figure.add_subplot()
    for label, style in styles_of(profiles.fractions).items():
        fraction, low, high = profiles.fractions[label]
        (lines[label],) = axes.step(profiles.thresholds, fraction, where="post", linewidth=1.6, **style)
        axes.fill_between(profiles.thresholds, low, high, step="post", color=style["color"], alpha=0.16, linewidth=0)
    finish(axes, "Performance profiles", f"τ: {profiles.scale}", "fraction of runs that score above τ")
    add_legend(axes, lines)
    envs = profiles.environments
    over = ", ".join(envs) if len(envs) <= 6 else f"the {len(envs)} environments that every arm has"
    add_caption(figure, f"Final scores{f' on {over}' * bool(over)}. Bands are {_INTERVALS}")
    return figure


def draw_improvements(pairs: Sequence[Improvement]) -> Figure:
    figure = new_figure(height=min(1.6 + 0.45 * len(pairs), 60))
    axes, places = figure.add_subplot(), range(len(pairs))
    axes.axvline(0.5, color="0.4", linewidth=0.8)
    axes.hlines(places, [pair.low for pair in pairs], [pair.high for pair in pairs], COLOURS[0], linewidth=7, alpha=0.3)
    axes.plot([pair.probability for pair in pairs], places, "o", color=COLOURS[0])
    names = [textwrap.fill(f"{pair.label}  >  {pair.against}", 50) for pair in pairs]
    axes.set_yticks(places, names, fontsize=8.5, parse_math=False)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(pairs) - 0.5, -0.5))
    finish(axes, "Probability of improvement", "chance that a run of the first scores higher", "")
    add_caption(figure, f"Averaged over shared environments. Bars are {_INTERVALS}")
    return figure


def profile_rows(profiles: Profiles) -> Iterator[tuple]:
    yield "Agent", "Threshold", "Fraction", "Fraction low", "Fraction high"
    for label, fractions in profiles.fractions.items():
        for threshold, numbers in zip(profiles.thresholds.tolist(), fractions.T.tolist()):
            yield for_spreadsheets(label), threshold, *numbers


def improvement_rows(pairs: Sequence[Improvement]) -> Iterator[tuple]:
    yield "Agent", "Against", "Environments", "Probability", "Probability low", "Probability high"
    for label, against, *numbers in pairs:
        yield for_spreadsheets(label), for_spreadsheets(against), *numbers
