"""The steps that each agent needs to reach a threshold on small tasks, most of them with rare rewards.

python results/scripts/sparse.py --tasks maze,taxi --arms eva,dqn --seeds 0-4

Each run that results/sparse/runs.csv lacks is trained, and gets its row there. Seeds from 100 are for tuning.
With no arguments, it only writes the tables and the figure of those rows.
"""

import argparse
import csv
import itertools
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np

import backtrail as bt
from backtrail.report.style import Sheet
from backtrail.report.tables import Summary, as_markdown
from backtrail.study.seeds import parse_seeds

ROWS = Path(__file__).parents[1] / "sparse/runs.csv"
FIRST_TUNING_SEED = 100
KEPT = 0.9


class Task(NamedTuple):
    """A run is solved at the first greedy evaluation that reaches the `threshold`.

    Its network has kept the plan once it has come, alone, `KEPT` of the way from the `floor`, which is a poor
    player's score, to the score that solved the run. The run ends when both have happened.
    """

    env: str
    threshold: float
    floor: float
    steps: int
    eval_interval: int
    eval_episodes: int
    max_episode_steps: int
    recurrent: bool = False


TASKS = {
    "maze": Task("sparse_tasks:Maze", 1, 0, 20_000, 500, 1, 60),
    "deepsea": Task("sparse_tasks:DeepSea", 0.9, 0, 30_000, 1000, 1, 20),
    "pointmaze": Task("sparse_tasks:PointMaze", 0.9, 0, 30_000, 2000, 16, 150),
    "taxi": Task("Taxi-v4", 0, -40, 20_000, 1000, 16, 40),
    "frozenlake": Task("FrozenLake8x8-v1", 0.5, 0, 30_000, 2000, 32, 200),
    "coins": Task("sparse_tasks:CoinGrid", 0.7, -0.5, 48_000, 4000, 16, 50),
    "doorkey": Task("MiniGrid-DoorKey-5x5-v0", 0.8, 0, 20_000, 2000, 8, 40),
    "doorkey6": Task("MiniGrid-DoorKey-6x6-v0", 0.9, 0, 50_000, 5000, 32, 60),
    "doorkey8": Task("MiniGrid-DoorKey-8x8-v0", 0.9, 0, 300_000, 10_000, 32, 80, recurrent=True),
    "keycorridor": Task("MiniGrid-KeyCorridorS3R2-v0", 0.5, 0, 500_000, 10_000, 32, 270, recurrent=True),
    "multiroom": Task("MiniGrid-MultiRoom-N4-S5-v1", 0.5, 0, 500_000, 10_000, 32, 80, recurrent=True),
    "tmaze": Task("memory_tasks:long_t_maze", 3.9, 0, 150_000, 2000, 16, 200, recurrent=True),
    "mountaincar": Task("MountainCar-v0", -120, -200, 20_000, 2000, 16, 200),
    "acrobot": Task("Acrobot-v1", -110, -200, 20_000, 2000, 8, 200),
    "cartpole": Task("CartPole-v1", 400, 0, 16_000, 1000, 4, 500),
    "blackjack": Task("Blackjack-v1", -0.08, -0.4, 10_000, 2000, 2000, 20),
    "popgym": Task("popgym-RepeatPreviousEasy-v0", 0.9, -0.5, 30_000, 5000, 16, 60, recurrent=True),
    "lunarlander": Task("LunarLander-v3", 200, -200, 100_000, 10_000, 8, 600),
    "fourrooms": Task("MiniGrid-FourRooms-v0", 0.2, 0, 20_000, 10_000, 16, 100),
}
LONG_HOLDS = "EpsilonZGreedy(1.0, 0.1, 15_000, mu=1.5, longest=100)"
ARMS = {
    "eva": {"planner": "auto"},
    "dqn": {},
    "dqn-n1": {"n_step": 1},
    "dqn-n8": {"n_step": 8},
    "dqn-holds": {"n_step": 8, "explorer": LONG_HOLDS},
    "no-links": {"planner": "auto", "planning": {"links": 0}},
    "no-exploring": {"planner": "auto", "planning": {"explore": 0}},
    "no-trials": {"planner": "auto", "planning": {"trials": 0}},
    "dqn-count": {"reward": "sparse_tasks:CountBonus(0.02)", "gamma": 0.97},
    "ppo-count": {"reward": "sparse_tasks:CountBonus(0.02)", "gamma": 0.97},
    "no-imitation": {"planner": "auto", "planning": {"imitate": 0}},
}
# The DQN that needed the fewest steps on the tuning seeds. Where none solved the point maze, it is the boldest.
BASELINES = {
    **dict.fromkeys(TASKS, "dqn"),
    **dict.fromkeys(("taxi", "frozenlake", "blackjack"), "dqn-n1"),
    **dict.fromkeys(("mountaincar", "maze", "doorkey"), "dqn-n8"),
    **dict.fromkeys(("keycorridor", "multiroom"), "dqn-count"),
    "pointmaze": "dqn-holds",
}


def steps_needed(task, scores, alone):
    """Until the run was solved, and until its network had kept the plan. Each is infinite if it never happened."""
    solved = np.flatnonzero(np.array(scores) >= task.threshold)
    if not len(solved):
        return np.inf, np.inf
    kept = np.flatnonzero(np.array(alone) >= task.floor + KEPT * (scores[solved[0]] - task.floor))
    return task.eval_interval * (solved[0] + 1), task.eval_interval * (kept[0] + 1) if len(kept) else np.inf


def run(name, arm, seed):
    """Its row. The runs are so short that starting a study's process for each would take as long again."""
    task, scores, alone = TASKS[name], [], []
    kind = bt.agents.PPO if arm.startswith("ppo") else bt.agents.DQN
    agent = kind(*bt.spaces_of(task.env), seed=seed, recurrent=task.recurrent, **ARMS[arm])

    def evaluate(env, agent, t):
        if t % task.eval_interval == 0:
            how = dict(max_episode_steps=task.max_episode_steps, seed=10_000 + seed)
            result = bt.evaluate(agent, task.env, task.eval_episodes, **how)
            scores.append(result.mean)
            alone.append(result.mean_without_planning if "planner" in ARMS[arm] else result.mean)
            if t == task.steps or np.isfinite(steps_needed(task, scores, alone)[1]):
                raise bt.StopTraining

    bt.train(agent, task.env, task.steps, step_hooks=evaluate, eval_interval=None, progress=False, threads=1)
    return name, arm, seed, *(" ".join(f"{score:.4g}" for score in some) for some in (scores, alone))


def train(names, arms, seeds, jobs):
    done = {(row["task"], row["arm"], int(row["seed"])) for row in rows()}
    wanted = [(name, arm, seed) for seed in seeds for name in names for arm in arms]
    runs = (joblib.delayed(run)(*key) for key in wanted if key not in done)
    for row in joblib.Parallel(jobs, return_as="generator_unordered")(runs):
        with ROWS.open("a") as file:
            print(*row, sep=",", file=file)


def rows():
    return list(csv.DictReader(ROWS.read_text().splitlines()))


def results():
    """By task and arm: `steps_needed` of the reported seeds, [2, seeds]."""
    found = {key: [] for key in itertools.product(TASKS, ARMS)}
    for row in (row for row in rows() if int(row["seed"]) < FIRST_TUNING_SEED):
        both = (np.array(row[column].split(), float) for column in ("scores", "without_planning"))
        found[row["task"], row["arm"]].append(steps_needed(TASKS[row["task"]], *both))
    return {key: np.array(runs).T for key, runs in found.items() if runs}


def median_of(name, steps):
    """A run that was never solved counts as solved at its end, and then the median is only a lower bound."""
    middle = np.sort(steps)[(len(steps) - 1) // 2 : len(steps) // 2 + 1]
    return np.minimum(middle, TASKS[name].steps).mean(), np.inf in middle


def in_words(name, steps):
    median, is_more = median_of(name, steps)
    return f"{'> ' * is_more}{median:,.0f}"


def ratio_of(name, steps, baseline):
    (median, is_more), (base, is_less) = median_of(name, steps), median_of(name, baseline)
    return "–" if is_more and is_less else f"{'> ' * is_more}{'< ' * is_less}{median / base:.2f}"


def tables():
    found, lines = results(), []
    for (name, arm), (steps, kept) in found.items():
        ratio = ratio_of(name, steps, found[name, BASELINES[name]][0]) if (name, BASELINES[name]) in found else ""
        solved = f"{np.isfinite(steps).sum()} of {len(steps)}"
        alone = in_words(name, kept) * ("planner" in ARMS[arm] and not median_of(name, steps)[1])
        lines.append([name, arm, solved, in_words(name, steps), ratio * (arm != BASELINES[name]), alone])
    header = ["Task", "Arm", "Solved", "Median steps", "Over the baseline's", "Median steps, the network alone"]
    about = "The script defines the arms, and what the network alone must score."
    source = "`python results/scripts/sparse.py` writes this. [The study's page](README.md) explains it."
    return f"# Tables of sparse\n\n{source}\n\n{as_markdown(Summary('Steps to the threshold', about, header, lines))}"


def draw():
    found = results()
    names = [name for name in TASKS if (name, "eva") in found and (name, BASELINES[name]) in found]
    figure, lines = Sheet("page", len(names)), {}
    styles = figure.styles_of(["EVA", "The best DQN", "EVA's network alone"])
    for axes, name in zip(figure.axes, names):
        for label, needed in zip(
            styles, (found[name, "eva"][0], found[name, BASELINES[name]][0], found[name, "eva"][1])
        ):
            solved = sorted(steps for steps in needed if steps < np.inf)
            x, y = [0, *solved, TASKS[name].steps], [*range(len(solved) + 1), len(solved)]
            (lines[label],) = axes.step(x, y, where="post", **styles[label])
        axes.set_ylim(-0.3, 5.3)
        figure.finish(axes, name, "steps", "Seeds solved")
    figure.add_legend(None, lines)
    figure.savefig(ROWS.with_name("curves.png"), dpi=200)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=lambda text: text.split(","), default=[], help=", ".join(TASKS))
    parser.add_argument("--arms", type=lambda text: text.split(","), default=list(ARMS), help=", ".join(ARMS))
    parser.add_argument("--seeds", default="0-4")
    parser.add_argument("--jobs", type=int, default=-1, help="runs at a time; one for each core by default")
    given = parser.parse_args(arguments)
    train(given.tasks, given.arms, parse_seeds(given.seeds), given.jobs)
    ROWS.with_name("tables.md").write_text(tables(), encoding="utf-8")
    draw()
    print(tables())


if __name__ == "__main__":
    main()
