"""Regenerate a study: python results/studies.py pong|planning|memory|teams|small|policies

Runs are trained in runs/studies, side by side. Stop at any time: the same command goes on. Their scores, the figure
and the tables are then written to this folder. `policies` uses the agents of `planning`.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np

import backtrail as bt
from backtrail.cli import main as backtrail
from backtrail.report.groups import grouped
from backtrail.report.runs import read_runs
from backtrail.report.statistics import moving_mean
from backtrail.report.summary import summaries
from backtrail.report.tables import Summary, as_markdown

HERE, RUNS = Path(__file__).parent, Path("runs/studies")
PONG, POPGYM = "PongNoFrameskip-v4", "popgym-RepeatPreviousEasy-v0"
BRIEF = "--max-episode-steps 2000 --eval-episodes 5"  # only a stalled game reaches this cap
FLICKER = f"{PONG} --flicker 0.5 --frame-stack 1 --eval-episodes 5"
REMEMBERING = {
    "double-dqn": "double-dqn",
    "recurrent-dqn": "recurrent-dqn",
    "recurrent-eva": "eva --recurrent --double",
}
# For each arm, its seeds and the arguments of `backtrail train`.
STUDIES = {
    "pong": {"eva": ("0", f"eva {PONG}")},
    "planning": {
        f"{agent}-{name}": (seeds, f"{agent} {game}")
        for name, game, seeds in (
            ("pong", f"{PONG} --steps 200000", "5-9"),
            ("breakout", f"breakout --steps 200000 {BRIEF}", "0-2"),
            ("boxing", f"boxing --steps 200000 {BRIEF}", "0-2"),
        )
        for agent in ("eva", "dqn")
    },
    "memory": {
        **{f"{name}-popgym": ("0-2", f"{agent} {POPGYM}") for name, agent in REMEMBERING.items()},
        **{f"{name}-flicker": ("0", f"{agent} {FLICKER}") for name, agent in REMEMBERING.items()},
    },
    "teams": {
        "qmix": ("0-2", "qmix mpe2/simple_spread_v4"),
        "maddpg": ("0-2", "maddpg mpe2/simple_speaker_listener_v4"),
        "maddpg-models": ("0-2", "maddpg mpe2/simple_speaker_listener_v4 --model-others"),
    },
    "small": {
        "double-dqn-cartpole": ("0-4", "double-dqn CartPole-v1 --eval-episodes 20"),
        "reinforce-cartpole": ("0-4", "reinforce CartPole-v1 --eval-episodes 20"),
        **{
            f"double-dqn-{env[:-3].lower()}": ("0", f"double-dqn {env} --eval-episodes 500 --eval-interval 100000")
            for env in ("Taxi-v4", "FrozenLake-v1", "Blackjack-v1")
        },
    },
}
# Steps and scores. Dopamine (Castro et al. 2018) has sticky actions. DrQ(ε) (Agarwal et al. 2021) and SPR (Schwarzer
# et al. 2021) have none, and use far more computation for each step.
PUBLISHED = {
    "Dopamine DQN": (250_000, {"Pong": -20.2, "Breakout": 1.8, "Boxing": -1.6}),
    "DrQ(ε)": (100_000, {"Pong": -9.1, "Breakout": 19.8, "Boxing": 9.0}),
    "SPR": (100_000, {"Pong": -5.4, "Breakout": 19.6, "Boxing": 35.7}),
}
MILESTONES = {"Pong": (-10, 0, 10), "Breakout": (4, 6)}
NOT_DRAWN = ("taxi", "frozenlake", "blackjack")  # a mean of 20 such short games is mostly noise
LARGEST_LOG = 60_000  # bytes; longer logs are left out of this folder


def train(study):
    for arm, (seeds, arguments) in STUDIES[study].items():
        backtrail(["train", *arguments.split(), f"--seeds={seeds}", f"--out={RUNS / study / arm}"])


def publish(study):
    folders = [RUNS / study / arm for arm in STUDIES[study]]
    for name in ("config.json", "scores.txt", "episodes.csv", "statistics.csv"):
        for log in (log for folder in folders for log in folder.glob(f"*/{name}") if log.stat().st_size < LARGEST_LOG):
            (HERE / log.relative_to(RUNS)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(log, HERE / log.relative_to(RUNS))
    groups = grouped(read_runs(folders))
    drawn = [folder for folder in folders if not folder.name.endswith(NOT_DRAWN)]
    figure, tables = bt.plot(drawn, window=200 if study == "teams" else 20), summaries(groups)
    if study == "pong":
        ship(RUNS / "pong/eva/seed-0", HERE / "pong-agent")
    if study == "planning":
        tables.append(milestones(groups))
        bt.plot(folders, HERE / "planning-by-time.png", x="time")
        for axes in figure.axes:
            mark_published(axes)
    figure.savefig(HERE / f"{study}.png")
    write(study, tables if study == "planning" else tables[:1])


def mark_published(axes):
    for name, (steps, scores) in PUBLISHED.items():
        at, left = (steps, scores[axes.get_title()]), name != "SPR"  # two marks nearly coincide on Breakout
        axes.plot(*at, "x", color="0.3")
        axes.annotate(
            name, at, (-5 if left else 5, -3), textcoords="offset points", fontsize=8, ha="right" if left else "left"
        )
    axes.set_xlim(0, max(steps for steps, _ in PUBLISHED.values()) + 10_000)


def ship(run, folder):
    """Under 5 MB: the network and the newest rows of its memory, without what only training needs."""
    bt.load(run, planning={"saved_rows": 7200}).save(folder / "final")
    shutil.copy(run / "config.json", folder)
    for name in ("optimizer.pt", "target_model.pt"):
        (folder / "final" / name).unlink()
    described = folder / "final/agent.json"
    described.write_text(json.dumps({**json.loads(described.read_text()), "files": ["model", "memory"]}, indent=2))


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
    return Summary("Steps to a score", note, ["Game", "Score", "EVA", "DQN", "Ratio"], rows)


def policies():
    """Pong agents that never met sticky actions, with them."""
    rows = []
    for run in sorted(RUNS.glob("planning/*-pong/seed-*")):
        if not (saved := run / "sticky.json").exists():
            agent = bt.load(run)
            saved.write_text(
                json.dumps([bt.evaluate(agent, "ALE/Pong-v5", 4, policy).mean for policy in ("greedy", "stochastic")])
            )
        (own,) = read_runs(run)
        scores = [*(values[-1] for _, values in own.evaluations.values()), *json.loads(saved.read_text())]
        rows.append([own.label, run.name.removeprefix("seed-"), *(f"{score:.1f}" for score in scores)])
    header = ["Agent", "Seed", "Greedy", "Stochastic", "Greedy, sticky", "Stochastic, sticky"]
    write(
        "policies",
        [Summary("Pong with and without sticky actions", "Means of 10 games, and of 4 sticky ones.", header, rows)],
    )


def write(study, tables):
    heading = f"# {study.title()}\n\n`python results/studies.py {study}` writes this. See also [Results](README.md).\n"
    (HERE / f"{study}.md").write_text("\n".join([heading, *map(as_markdown, tables)]), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=[*STUDIES, "policies"])
    parser.add_argument("--no-training", action="store_true", help="use the runs as they are")
    args = parser.parse_args()
    if not args.no_training:
        train("planning" if args.study == "policies" else args.study)
    policies() if args.study == "policies" else publish(args.study)
