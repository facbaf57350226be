"""The table of the ablation, beside the whole recipe's runs in the Atari-100k study. `publish.py` writes it."""

from pathlib import Path

import numpy as np

from backtrail.report.comparisons import human_normalised
from backtrail.report.groups import grouped
from backtrail.report.runs import read_runs
from backtrail.report.summary import scores_of
from backtrail.report.tables import Estimate, Summary


def table(groups):
    (recipe,) = scores_of(grouped(read_runs(Path(__file__).parent / "atari100k"))).values()
    games = sorted(groups)
    scores = {"the whole recipe": {game: recipe[game] for game in games}, **scores_of(groups)}
    rows = []
    for arm, normalised in human_normalised(scores).items():
        each = [runs.mean() for runs in normalised.values()]
        overall = [Estimate(float(average(each)), places=2) for average in (np.mean, np.median)]
        rows.append([arm, *(f"{scores[arm][game].mean():,.1f}" for game in games), *overall])
    note = "Stochastic scores at 100,000 steps. The mean and the median are of human-normalised ones."
    return Summary("One part changed", note, ["Arm", *games, "Mean", "Median"], rows)
