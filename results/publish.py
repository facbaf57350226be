"""Bring finished studies into this folder: their scores, their figures and their tables.

python results/publish.py --train NAME ...

`atari` stands for all the studies of the Atari recipe. `policies` plays the agents of `planning`.
"""

import argparse
import json
import shutil
from pathlib import Path

import ablation
import atari100k
import dopamine
import numpy as np

import backtrail as bt
from backtrail.report.groups import grouped, settings_of
from backtrail.report.runs import read_runs
from backtrail.report.statistics import moving_mean
from backtrail.report.summary import final_score, summaries
from backtrail.report.tables import Summary, as_markdown

HERE, RUNS = Path(__file__).parent, Path("runs")
# Steps and scores. Dopamine (Castro et al. 2018) has sticky actions. DrQ(ε) (Agarwal et al. 2021) and SPR (Schwarzer
# et al. 2021) have none, and use far more computation for each step.
PUBLISHED = {
    "Dopamine DQN": (250_000, {"Pong": -20.2, "Breakout": 1.8, "Boxing": -1.6}),
    **{name: (100_000, atari100k.published(name)) for name in ("DrQ(ε)", "SPR")},
}
MILESTONES = {"Pong": (-10, 0, 10), "Breakout": (4, 6)}
NOT_DRAWN = ("taxi", "frozenlake", "blackjack")  # a mean of 20 such short games is mostly noise
ATARI = ("atari100k", "ablation", "sticky", "long", "pong", "flicker")  # the ablation reads the first's scores
LARGEST_LOG = 60_000  # bytes; longer logs are left out of this folder


def publish(study):
    folders = sorted({path.parent.parent for path in RUNS.glob(f"{study}/*/seed-*/config.json")})
    if not folders:
        raise SystemExit(f"There are no runs in {RUNS / study}. Add --train to make them.")
    shutil.rmtree(HERE / study, ignore_errors=True)
    for name in ("config.json", "scores.txt", "episodes.csv", "statistics.csv"):
        for log in (log for folder in folders for log in folder.glob(f"*/{name}") if log.stat().st_size < LARGEST_LOG):
            (HERE / log.relative_to(RUNS)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(log, HERE / log.relative_to(RUNS))
    for path in (HERE / study).glob("*/*/config.json"):  # a command line holds one machine's paths
        config = json.loads(path.read_text())
        config.get("provenance", {}).pop("command", None)
        path.write_text(json.dumps(config, indent=2) + "\n")
    groups = grouped(read_runs(folders))
    drawn = [folder for folder in folders if not any(game in folder.name.lower() for game in NOT_DRAWN)]
    figure, tables = bt.plot(drawn, window=200 if study == "teams" else 20), summaries(groups)
    if study == "pong":
        ranked = sorted(folders[0].glob("seed-*"), key=lambda run: final_score(read_runs(run)[0]))
        ship(ranked[len(ranked) // 2], HERE / "pong-agent")
    if study == "planning":
        tables.append(milestones(groups))
        bt.plot(folders, HERE / "planning-by-time.png", x="time")
        for axes in figure.axes:
            mark_published(axes)
    figure.savefig(HERE / f"{study}.png")
    write(study, tables if study.startswith("planning") else [*own_tables(study, groups), tables[0]])


def own_tables(study, groups):
    if study == "atari100k":
        return atari100k.tables(groups)
    table = {"ablation": ablation.table, "sticky": dopamine.table, "long": dopamine.table, "pong": each_seed}.get(study)
    return [table(groups)] if table else []


def each_seed(groups):
    runs = [run for panel in groups.values() for runs in panel.values() for run in runs]
    rows = [
        [str(settings_of(run)["seed"]), *(f"{run.last[name]:.1f}" for name in ("mean", "stochastic_mean"))]
        for run in runs
    ]
    return Summary("Seed by seed", "Means of 10 games.", ["Seed", "Greedy", "Stochastic"], rows)


def mark_published(axes):
    for name, (steps, scores) in PUBLISHED.items():
        at, left = (steps, scores[axes.get_title()]), name != "SPR"  # two marks nearly coincide on Breakout
        axes.plot(*at, "x", color="0.3")
        axes.annotate(
            name, at, (-5 if left else 5, -3), textcoords="offset points", fontsize=8, ha="right" if left else "left"
        )
    axes.set_xlim(0, max(steps for steps, _ in PUBLISHED.values()) + 10_000)


def ship(run, folder):
    """The network, without what only training needs."""
    shutil.rmtree(folder, ignore_errors=True)
    bt.load(run).save(folder / "final")
    shutil.copy(HERE / run.relative_to(RUNS) / "config.json", folder)
    for name in ("optimizer.pt", "target_model.pt"):
        (folder / "final" / name).unlink()
    described = folder / "final/agent.json"
    described.write_text(json.dumps({**json.loads(described.read_text()), "files": ["model"]}, indent=2))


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
    for run in sorted(RUNS.glob("planning/*-[Pp]ong*/seed-*")):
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
    heading = f"# {study.title()}\n\n`python results/publish.py {study}` writes this. See also [Results](README.md).\n"
    (HERE / f"{study}.md").write_text("\n".join([heading, *map(as_markdown, tables)]), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    studies = sorted(path.stem for path in HERE.glob("*.toml"))
    parser.add_argument("names", nargs="+", metavar="NAME", choices=[*studies, "atari", "policies"])
    parser.add_argument("--train", action="store_true", help="first train whatever runs/NAME still lacks")
    arguments = parser.parse_args()
    for study in (study for name in arguments.names for study in (ATARI if name == "atari" else [name])):
        source = "planning" if study == "policies" else study
        if arguments.train and bt.run_study(HERE / f"{source}.toml", RUNS / source).failed:
            raise SystemExit(f"Some runs failed, so nothing of {study} was rewritten. See {RUNS / source}/report.html.")
        policies() if study == "policies" else publish(study)
