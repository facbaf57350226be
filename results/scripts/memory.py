"""The study of memory: python results/scripts/memory.py [--train PART ...]

It writes the figure and the tables from results/memory/runs.csv. `--train` first adds the runs that a part still lacks.
"""

import argparse
import csv
import functools
from collections import defaultdict
from pathlib import Path

import gymnasium
import numpy as np
import torch
from memory_tasks import NoisyCue, TMaze

import backtrail as bt
from backtrail.report.style import Sheet
from backtrail.report.tables import Summary, as_markdown

HOME = Path(__file__).parents[1] / "memory"
EVALUATIONS, EPISODES = 8, 20


def blind_pendulum():
    space = gymnasium.spaces.Box(-1, 1, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), lambda obs: obs[:2], space)


# For each task: its environment, and the greedy score that solves it.
DELAYS = (10, 30, 100, 300, 1000)
TASKS = {
    **{f"Passive T-maze of {n}": (functools.partial(TMaze, n, passive=True), 0.95) for n in DELAYS},
    **{f"Bakker's T-maze of {n}": (functools.partial(TMaze, n), 3.9) for n in (30, 100)},
    "A cue in noise, 150 steps back": (NoisyCue, 0.9),
    "RepeatPreviousEasy": ("popgym-RepeatPreviousEasy-v0", 0.95),
    "RepeatPreviousMedium": ("popgym-RepeatPreviousMedium-v0", 0.95),
    "PositionOnlyCartPoleEasy": ("popgym-PositionOnlyCartPoleEasy-v0", 0.95),
    "CartPole": ("CartPole-v1", 475),
    "Acrobot": ("Acrobot-v1", -100),
    "LunarLander": ("LunarLander-v3", 200),
    "CountRecallEasy": ("popgym-CountRecallEasy-v0", 0.51),
    "MiniGrid-MemoryS7": ("MiniGrid-MemoryS7-v0", 0.9),
    "Pendulum without its speed": (blind_pendulum, -250),
}
AGENTS = {
    "DQN, linear core": (bt.agents.RecurrentDQN, {}),
    "DQN, LSTM": (bt.agents.RecurrentDQN, {"core": "lstm"}),
    "PPO, linear core": (bt.agents.PPO, {}),
    "PPO, LSTM": (bt.agents.PPO, {"core": "lstm"}),
    "PPO, GRU": (bt.agents.PPO, {"core": "gru"}),
    "sb3-contrib's PPO": None,
    "SAC, linear core": (bt.agents.SAC, {}),
    "DQN, no memory": (bt.agents.DQN, {"recurrent": False}),
}
DQN, PPO = "DQN, linear core", "PPO, linear core"
DQN_BUDGETS = {10: 20_000, 30: 20_000, 100: 20_000, 300: 80_000, 1000: 600_000}
# For each part: an agent, its tasks' budgets of steps, and its seeds. DQN's seeds 0 to 4 informed its explorer.
PARTS = {
    "dqn": [
        (DQN, {f"Passive T-maze of {n}": DQN_BUDGETS[n] for n in DELAYS[:-1]}, range(5, 10)),
        (DQN, {"Bakker's T-maze of 30": 40_000, "Bakker's T-maze of 100": 150_000}, range(5, 10)),
        (DQN, {"RepeatPreviousEasy": 20_000, "PositionOnlyCartPoleEasy": 40_000}, range(5, 10)),
    ],
    "ppo": [
        (PPO, {f"Passive T-maze of {n}": 3 * DQN_BUDGETS[n] for n in DELAYS[:-1]}, range(5)),
        (PPO, {"Bakker's T-maze of 30": 50_000}, range(5)),
        (PPO, {"RepeatPreviousEasy": 100_000, "PositionOnlyCartPoleEasy": 100_000}, range(5)),
    ],
    "cores": [
        *(
            (agent, {f"Passive T-maze of {n}": 60_000 for n in DELAYS[:3]}, range(2))
            for agent in ("PPO, LSTM", "PPO, GRU", "sb3-contrib's PPO")
        ),
        ("DQN, LSTM", {f"Passive T-maze of {n}": DQN_BUDGETS[n] for n in DELAYS[:-1]}, range(5, 7)),
    ],
    "no-memory": [
        (agent, {"CartPole": 40_000, "Acrobot": 40_000, "LunarLander": 200_000}, range(5, 10))
        for agent in (DQN, "DQN, no memory")
    ],
    "long": [
        (DQN, {"A cue in noise, 150 steps back": 400_000, "RepeatPreviousMedium": 200_000}, range(5, 10)),
        (DQN, {"Passive T-maze of 1000": 600_000, "MiniGrid-MemoryS7": 1_000_000}, range(5, 10)),
        (DQN, {"CountRecallEasy": 1_000_000}, range(5, 10)),
        ("SAC, linear core", {"Pendulum without its speed": 30_000}, range(5)),
    ],
}


class Watch(bt.Hook):
    """Evaluates at even intervals, and ends the run when that first solves the task."""

    def __init__(self, env, goal, budget):
        self.env, self.goal, self.interval = env, goal, min(budget // EVALUATIONS, 20_000)
        self.count, self.solved_at, self.score = 0, "", None

    def on_step(self, envs, agent, t):
        if t >= (self.count + 1) * self.interval:
            self.count += 1
            self.score = bt.evaluate(agent, self.env, EPISODES, n_envs=EPISODES, seed=t).mean
            if self.score >= self.goal:  # and again on other episodes, so that luck does not count
                self.score = bt.evaluate(agent, self.env, 2 * EPISODES, n_envs=EPISODES, seed=t + 1).mean
            if self.score >= self.goal:
                self.solved_at = t
                raise bt.StopTraining


def ours(agent, env, goal, budget, seed):
    cls, settings = AGENTS[agent]
    made, watch = cls(*bt.spaces_of(env), seed=seed, **{"recurrent": True, **settings}), Watch(env, goal, budget)
    bt.train(made, env, budget, eval_interval=None, hooks=[watch], threads=1, progress=False)
    return watch.solved_at, watch.score


def peer(env, goal, budget, seed):
    """With its defaults, but as many environments as ours, and an LSTM as wide."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    policy = dict(lstm_hidden_size=64)
    agent = RecurrentPPO("MlpLstmPolicy", make_vec_env(env, 8, seed), policy_kwargs=policy, seed=seed, device="cpu")
    for count in range(1, EVALUATIONS + 1):
        agent.learn(count * budget // EVALUATIONS - agent.num_timesteps, reset_num_timesteps=False)
        score, _ = evaluate_policy(agent, make_vec_env(env, EPISODES, count), 2 * EPISODES)
        if score >= goal:
            return agent.num_timesteps, score
    return "", score


def runs():
    with (HOME / "runs.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def train(part):
    torch.set_num_threads(1)
    jobs = [(seed, agent, *task) for agent, tasks, seeds in PARTS[part] for task in tasks.items() for seed in seeds]
    for seed, agent, task, budget in sorted(jobs, key=lambda job: job[0]):
        if (task, agent, str(seed)) in {(run["task"], run["agent"], run["seed"]) for run in runs()}:
            continue
        arguments = *TASKS[task], budget, seed
        solved_at, score = ours(agent, *arguments) if AGENTS[agent] else peer(*arguments)
        with (HOME / "runs.csv").open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow([task, agent, seed, budget, solved_at, round(score, 3)])


def grouped():
    found = defaultdict(list)
    for run in sorted(
        runs(), key=lambda run: ([*TASKS].index(run["task"]), [*AGENTS].index(run["agent"]), run["seed"])
    ):
        found[run["task"], run["agent"]].append(run)
    return found


def tables():
    rows = []
    for (task, agent), some in grouped().items():
        each = [f"{int(run['solved_at']):,}" if run["solved_at"] else f"({float(run['score']):g})" for run in some]
        solved = f"{sum(bool(run['solved_at']) for run in some)} of {len(some)}"
        rows.append([task, f"{TASKS[task][1]:g}", agent, f"{int(some[0]['budget']):,}", solved, ", ".join(each)])
    header = ["Task", "Score to reach", "Agent", "Most steps", "Solved", "Steps that each seed needed"]
    table = Summary("Steps to solve each task", "In brackets is the last score of a run that did not.", header, rows)
    source = "`python results/scripts/memory.py` writes this. [The study's page](README.md) explains it."
    return f"# Tables of memory\n\n{source}\n\n{as_markdown(table)}"


def draw():
    figure, found, lines = Sheet(), grouped(), {}
    (axes,) = figure.axes
    for place, (agent, style) in enumerate(figure.styles_of(AGENTS).items()):
        scores = {n: [float(run["score"]) for run in found[f"Passive T-maze of {n}", agent]] for n in DELAYS}
        if scores := {n * 1.05 ** (place - 2): some for n, some in scores.items() if some}:  # side by side
            (lines[agent],) = axes.plot([*scores], [*map(np.mean, scores.values())], marker="o", **style)
    axes.set(xscale="log", ylim=(-0.3, 1.1))
    axes.set_xticks(DELAYS, [f"{n:,}" for n in DELAYS])
    axes.minorticks_off()
    figure.add_legend(axes, lines)
    figure.finish(axes, "Remembering a cue in a T-maze", "Steps between the cue and the choice", "Greedy score")
    figure.add_caption("Means over seeds. Guessing scores 0. A run ends once it reaches 0.95, or at its most steps.")
    figure.savefig(HOME / "curves.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--train", nargs="+", default=[], choices=PARTS, metavar="PART", help=", ".join(PARTS))
    for part in parser.parse_args().train:
        train(part)
    draw()
    (HOME / "tables.md").write_text(tables(), encoding="utf-8")
