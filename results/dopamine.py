"""The table of runs with sticky actions, beside Dopamine's agents. `publish.py` writes it."""

import numpy as np

from backtrail.report.summary import final_score
from backtrail.report.tables import Summary

AGENTS = ("Adam DQN, 500,000 steps", "Adam DQN, 1,000,000", "The best of six, 1,000,000")
DOPAMINE = {
    "Boxing": (-2.35, 16.06, 45.42),
    "Breakout": (6.52, 18.86, 32.13),
    "Qbert": (447.47, 746.81, 2443.83),
    "Seaquest": (300.71, 347.88, 1194.46),
}


def table(groups):
    rows = []
    for game, panel in sorted(groups.items()):
        (runs,) = panel.values()
        ours = np.mean([(final_score(run), run.y[-20:].mean()) for run in runs], 0)
        rows.append([game, *(f"{score:,.1f}" for score in (*ours, *DOPAMINE[game]))])
    note = (
        "Dopamine's figures (Castro et al. 2018) are means of five seeds' training games in the last 250,000 steps. "
        "Our curve's end, the mean of the last 20 training games, is the nearer measure."
    )
    return Summary("Beside Dopamine's agents", note, ["Game", "Stochastic", "Curve's end", *AGENTS], rows)
