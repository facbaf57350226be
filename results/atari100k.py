"""The tables of the Atari-100k study, beside published agents. `publish.py` writes them."""

import numpy as np

from backtrail.report.comparisons import human_normalised
from backtrail.report.statistics import bootstrap_interval, interquartile_mean
from backtrail.report.summary import scores_of
from backtrail.report.tables import Estimate, Summary

AGENTS = ("CURL", "DrQ(ε)", "SPR", "BBF")
TUNING_GAMES = ("Boxing", "Breakout", "DemonAttack", "KungFuMaster", "Pong")
CREDIT = (
    "CURL, DrQ(ε) and SPR are means of the runs of Agarwal et al. 2021, and BBF, at a replay ratio of 2, is from "
    "Schwarzer et al. 2023."
)
PUBLISHED = {
    "Alien": (711.0, 865.2, 841.9, 1121.7),
    "Amidar": (113.7, 137.8, 179.7, 236.6),
    "Assault": (500.9, 579.6, 565.6, 2004.5),
    "Asterix": (567.2, 763.6, 962.5, 3169.8),
    "BankHeist": (65.3, 232.9, 345.4, 768.8),
    "BattleZone": (8997.8, 10165.3, 14834.1, 23681.4),
    "Boxing": (0.9, 9.0, 35.7, 77.4),
    "Breakout": (2.6, 19.8, 19.6, 331.1),
    "ChopperCommand": (783.5, 844.6, 946.3, 4251.6),
    "CrazyClimber": (9154.4, 21539.0, 36700.5, 60864.5),
    "DemonAttack": (646.5, 1321.5, 517.6, 18298.4),
    "Freeway": (28.3, 20.3, 19.3, 23.1),
    "Frostbite": (1226.5, 1014.2, 1170.7, 2023.1),
    "Gopher": (400.9, 621.6, 660.6, 1209.4),
    "Hero": (4987.7, 4167.9, 5858.6, 5741.8),
    "Jamesbond": (331.0, 349.1, 366.5, 1124.6),
    "Kangaroo": (740.2, 1088.4, 3617.4, 5032.1),
    "Krull": (3049.2, 4402.1, 3681.6, 8069.8),
    "KungFuMaster": (8155.6, 11467.4, 14783.2, 16616.9),
    "MsPacman": (1064.0, 1218.1, 1318.4, 2217.8),
    "Pong": (-18.5, -9.1, -5.4, 13.7),
    "PrivateEye": (81.9, 3.5, 86.0, 39.1),
    "Qbert": (727.0, 1810.7, 866.3, 3245.3),
    "RoadRunner": (5006.1, 11211.4, 12213.1, 26419.0),
    "Seaquest": (315.2, 352.3, 558.1, 988.6),
    "UpNDown": (2646.4, 4324.5, 10859.2, 15122.7),
}


def published(agent):
    return {game: scores[AGENTS.index(agent)] for game, scores in PUBLISHED.items()}


def tables(groups):
    (ours,) = scores_of(groups).values()
    scores = {"Backtrail": ours} | {
        name: {game: np.array([published(name)[game.replace(" ", "")]]) for game in ours} for name in AGENTS
    }
    untuned = {
        name: {game: runs for game, runs in games.items() if game.replace(" ", "") not in TUNING_GAMES}
        for name, games in scores.items()
    }
    each = [[game, *(f"{games[game].mean():,.1f}" for games in scores.values())] for game in sorted(ours)]
    note = (
        "A random policy is 0 and a human 1. Each game counts once, by its mean over seeds, so the published agents' "
        "figures differ a little from their papers', which pool runs. Intervals are 95% bootstrap ones over the games."
    )
    return [
        overall(f"Human-normalised scores on {len(ours)} games", note, scores),
        overall(
            f"On the {len(untuned['Backtrail'])} that the recipe was not tuned on",
            f"It was tuned on {', '.join(TUNING_GAMES[:-1])} and {TUNING_GAMES[-1]}, with other seeds.",
            untuned,
        ),
        Summary("Beside published agents", f"Ours is the stochastic evaluation. {CREDIT}", ["Game", *scores], each),
    ]


def overall(title, note, scores):
    normalised = {
        name: np.array([runs.mean() for runs in games.values()]) for name, games in human_normalised(scores).items()
    }
    rows = [
        [
            name,
            Estimate(float(interquartile_mean(games)), *bootstrap_interval(interquartile_mean, [games]), places=2),
            Estimate(float(np.median(games)), places=2),
            int((normalised["Backtrail"] > games).sum()) if name in AGENTS else None,
        ]
        for name, games in normalised.items()
    ]
    return Summary(title, note, ["Agent", "Interquartile mean", "Median", "Games where Backtrail is ahead"], rows)
