"""The tables that single studies have beside the usual ones. `publish.py` writes them."""

from pathlib import Path

import numpy as np
from published_scores import ATARI_100K, CLEANRL_PPO, DOPAMINE, DOPAMINE_AGENTS, IQMS, atari_100k

from backtrail.report.comparisons import AGGREGATES, human_scale
from backtrail.report.groups import grouped, settings_of
from backtrail.report.runs import read_runs
from backtrail.report.statistics import moving_mean
from backtrail.report.summary import final_score, scores_of
from backtrail.report.tables import Summary

TUNING_GAMES = ("Boxing", "Breakout", "Demon Attack", "Kung Fu Master", "Pong")
MILESTONES = {"Pong": (-10, 0, 10), "Breakout": (4, 6)}


def aggregate(name, by_game, games):
    return f"{AGGREGATES[name](*human_scale(games).of(by_game)):.2f}"


def atari100k(groups):
    (ours,) = scores_of(groups).values()
    scores = {"Backtrail": ours} | {
        name: {game: np.array([atari_100k(name)[game.replace(" ", "")]]) for game in ours} for name in IQMS
    }

    def overall(title, note, games, which):
        rows = []
        for name, own in scores.items():
            iqm = IQMS[name][which] if name in IQMS else aggregate("Interquartile mean", own, games)
            ahead = sum(bool(ours[game].mean() > own[game].mean()) for game in games) if name in IQMS else None
            rows.append([name, iqm, aggregate("Median", own, games), aggregate("Mean", own, games), ahead])
        header = ["Agent", "Interquartile mean", "Median", "Mean", "Games where Backtrail is ahead"]
        return Summary(title, note, header, rows)

    assert len(ours) == len(ATARI_100K), "the published interquartile means are over all the games"
    untuned = [game for game in ours if game not in TUNING_GAMES]
    method = (
        "A random policy is 0 and a human 1. The interquartile mean pools all runs, and every game weighs the same. "
        "The other agents' are quoted, since they cannot be worked out from means by game. The median and the mean "
        "are of the games' means. Most of our games have one seed, so there are no intervals."
    )
    tuning = f"It was tuned on {', '.join(TUNING_GAMES[:-1])} and {TUNING_GAMES[-1]}, with other seeds."
    credit = (
        "Ours is the stochastic evaluation. CURL, DrQ(ε) and SPR are means of the runs of Agarwal et al. 2021, and "
        "BBF, at a replay ratio of 2, is from Schwarzer et al. 2023."
    )
    each = [[game, *(f"{own[game].mean():,.1f}" for own in scores.values())] for game in sorted(ours)]
    return [
        overall(f"Human-normalised scores on {len(ours)} games", method, ours, 0),
        overall(f"On the {len(untuned)} that the recipe was not tuned on", tuning, untuned, 1),
        Summary("Beside published agents", credit, ["Game", *scores], each),
    ]


def ablation(groups):
    """Beside the whole recipe's runs in the Atari-100k study."""
    (recipe,) = scores_of(grouped(read_runs(Path(__file__).parents[1] / "atari100k/runs"))).values()
    games, overall = sorted(groups), ("Mean", "Median")
    rows = [
        [arm, *(f"{own[game].mean():,.1f}" for game in games), *(aggregate(name, own, games) for name in overall)]
        for arm, own in {"the whole recipe": recipe, **scores_of(groups)}.items()
    ]
    note = "Stochastic scores at 100,000 steps. The mean and the median are of human-normalised ones."
    return [Summary("One part changed", note, ["Arm", *games, *overall], rows)]


def beside_dopamine(groups):
    rows = []
    for game, panel in sorted(groups.items()):
        (runs,) = panel.values()
        ours = np.mean([(final_score(run), run.y[-20:].mean()) for run in runs], 0)
        rows.append([game, *(f"{score:,.1f}" for score in (*ours, *DOPAMINE[game]))])
    note = (
        "Dopamine's figures (Castro et al. 2018) are means of five seeds' training games in the last 250,000 steps. "
        "Our curve's end, the mean of the last 20 training games, is the nearer measure."
    )
    return [Summary("Beside Dopamine's agents", note, ["Game", "Stochastic", "Curve's end", *DOPAMINE_AGENTS], rows)]


def arms_of(groups):
    return [(env, agent) for env in sorted(groups) for agent in sorted(groups[env])]


def beside_cleanrl(groups):
    rows = []
    for env, panel in sorted(groups.items()):
        (runs,) = panel.values()
        ours = np.median([(run.last["mean"], final_score(run), run.y[-100:].mean()) for run in runs], 0)
        rows.append([env, *(f"{score:,.0f}" for score in (*ours, CLEANRL_PPO[env]))])
    note = "Ours are medians over seeds. CleanRL's are training returns, so our last 100 are the nearest measure."
    header = ["Task", "Greedy", "Stochastic", "Last 100 training episodes", "CleanRL's PPO"]
    return [Summary("Beside published scores", note, header, rows)]


def by_step(groups):
    rows = []
    for env, agent in arms_of(groups):
        (run,) = groups[env][agent]
        rows.append([env, agent, *(f"{score:,.0f}" for score in run.evaluations["mean"])])
    header = ["Task", "Agent", *(f"{step:,.0f}" for step in run.evaluations["steps"])]
    return [Summary("Greedy scores by step", f"Means of {run.eval_episodes} episodes.", header, rows)]


def medians(groups):
    rows = []
    for env, agent in arms_of(groups):
        scores = [run.last["mean"] for run in groups[env][agent]]
        rows.append([env, agent, len(scores), *(f"{f(scores):,.4g}" for f in (np.median, min, max))])
    header = ["Task", "Agent", "Seeds", "Median", "Lowest", "Highest"]
    return [Summary("Greedy scores over seeds", "Each run's last evaluation.", header, rows)]


def each_seed(groups):
    runs = [run for panel in groups.values() for runs in panel.values() for run in runs]
    rows = [[settings_of(run)["seed"], *(f"{run.last[x]:.1f}" for x in ("mean", "stochastic_mean"))] for run in runs]
    return [Summary("Seed by seed", "Means of 10 games.", ["Seed", "Greedy", "Stochastic"], rows)]


def milestones(groups):
    def steps_to(run, score):
        reached = np.flatnonzero(moving_mean(run.y, 20)[19:] >= score)
        return run.x[19 + reached[0]] if len(reached) else np.inf

    rows = []
    for game, scores in MILESTONES.items():
        for score in scores:
            eva, dqn = (np.median([steps_to(run, score) for run in groups[game][agent]]) for agent in ("eva", "dqn"))
            cells = [f"{steps:,.0f}" if steps < np.inf else "not reached" for steps in (eva, dqn)]
            rows.append([game, str(score), *cells, f"{eva / dqn:.2f}" if eva + dqn < np.inf else "–"])
    note = "The median over seeds of the step at which the mean of 20 training games first reaches the score."
    return [Summary("Steps to a score", note, ["Game", "Score", "EVA", "DQN", "Ratio"], rows)]


BY_STUDY = dict(
    atari100k=atari100k,
    ablation=ablation,
    sticky=beside_dopamine,
    long=beside_dopamine,
    pong=each_seed,
    planning=milestones,
    mujoco=beside_cleanrl,
) | {"mujoco-100k": by_step, "policies-pong": by_step, "on-policy": medians}
