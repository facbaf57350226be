"""The steps that each agent needs to reach a threshold on sparse tasks.

python results/sparse.py --tasks maze,taxi --arms eva,dqn-3 --seeds 0-9

Runs are short, so one process makes them all. Each adds a row to sparse.csv, and is skipped if it has one.
With no arguments, it prints the table of those rows.
"""

import argparse
import csv
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sparse_tasks import CoinGrid, Maze

import backtrail as bt

ROWS = Path(__file__).with_name("sparse.csv")
FIRST_TUNING_SEED = 100


class Task(NamedTuple):
    """It is solved at the first greedy evaluation whose mean reaches the `threshold`."""

    env: Any
    threshold: float
    cap: int  # steps after which a run is given up
    interval: int  # steps between evaluations
    episodes: int
    episode_steps: int


TASKS = {
    "maze": Task(Maze, 1, 20_000, 1000, 1, 60),
    "coins": Task(CoinGrid, 0.7, 48_000, 4000, 16, 50),
    "taxi": Task("Taxi-v4", 0, 30_000, 2000, 16, 40),
    "frozenlake": Task("FrozenLake8x8-v1", 0.5, 40_000, 2000, 32, 200),
    "doorkey": Task("MiniGrid-DoorKey-5x5-v0", 0.8, 30_000, 2000, 8, 40),
    "fourrooms": Task("MiniGrid-FourRooms-v0", 0.2, 20_000, 10_000, 16, 100),
    "mountaincar": Task("MountainCar-v0", -180, 20_000, 10_000, 8, 200),
    "cartpole": Task("CartPole-v1", 400, 30_000, 2000, 4, 500),
}
ARMS = {
    "eva": (bt.agents.EVA, {}),
    **{f"dqn-{n}": (bt.agents.DQN, {"n_step": n}) for n in (1, 3, 8)},
    "published": (bt.agents.EVA, {"planning": {"method": "trajectories"}}),
    "no-teaching": (bt.agents.EVA, {"planning": {"teach": 0}}),
    "no-doubt": (bt.agents.EVA, {"planning": {"doubt": 0}}),
    "no-sweeps": (bt.agents.EVA, {"planning": {"backups": 0}}),
}


def run(task, arm, seed):
    """The steps that it took, and its evaluations' means."""
    cls, settings = ARMS[arm]
    agent, scores = cls(*bt.spaces_of(task.env), seed=seed, **settings), []
    envs = bt.make_env(task.env, task.episodes)

    def evaluate(_, agent, t):
        if t >= task.interval * (len(scores) + 1):
            scores.append(bt.evaluate(agent, envs, task.episodes, seed=t, max_episode_steps=task.episode_steps).mean)
            if scores[-1] >= task.threshold:
                raise bt.StopTraining

    bt.train(agent, task.env, task.cap, hooks=[evaluate], eval_interval=None, progress=False, threads=1)
    envs.close()
    return agent.t, scores


def rows():
    return list(csv.DictReader(ROWS.read_text().splitlines()))


def table():
    reported = [row for row in rows() if int(row["seed"]) < FIRST_TUNING_SEED]
    print("| Task | Arm | Seeds | Solved | Median steps | Range |\n|---|---|---|---|---|---|")
    for (name, task), arm in itertools.product(TASKS.items(), ARMS):
        found = [row for row in reported if (row["task"], row["arm"]) == (name, arm)]
        if steps := [int(row["steps"]) if row["solved"] == "1" else np.inf for row in found]:
            ordered = sorted(steps)
            middle = ordered[(len(steps) - 1) // 2 : len(steps) // 2 + 1]
            low, median, high = (
                f"{'> ' * (np.inf in some)}{np.minimum(some, task.cap).mean():,.0f}"
                for some in (ordered[:1], middle, ordered[-1:])
            )
            print(f"| {name} | {arm} | {len(steps)} | {np.isfinite(steps).sum()} | {median} | {low} to {high} |")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=lambda text: text.split(","), default=[], help=", ".join(TASKS))
    parser.add_argument("--arms", type=lambda text: text.split(","), default=list(ARMS), help=", ".join(ARMS))
    parser.add_argument("--seeds", type=lambda text: [int(seed) for seed in text.split("-")], default="0-9")
    given = parser.parse_args(arguments)
    for name, arm, seed in itertools.product(given.tasks, given.arms, range(given.seeds[0], given.seeds[-1] + 1)):
        if not any((row["task"], row["arm"], row["seed"]) == (name, arm, str(seed)) for row in rows()):
            steps, scores = run(TASKS[name], arm, seed)
            solved, curve = int(scores[-1] >= TASKS[name].threshold), " ".join(f"{score:.3g}" for score in scores)
            with ROWS.open("a") as file:
                print(name, arm, seed, steps, solved, curve, sep=",", file=file)
    table()


if __name__ == "__main__":
    main()
