"""Writes docs/reference.md from the settings themselves: python docs/make_reference.py"""

import dataclasses
import functools
from pathlib import Path

import numpy as np
from gymnasium import spaces

import backtrail as bt
from backtrail.explorers.text import describe
from backtrail.settings.fields import Settings
from backtrail.settings.run import EnvSettings, RunSettings, run_preset

PAGE = Path(__file__).with_name("reference.md")
ATARI, GRID, VECTOR = (
    spaces.Box(0, 255, (4, 84, 84), np.uint8),
    spaces.Box(0, 1, (10, 10, 4), bool),
    spaces.Box(-1, 1, (4,)),
)
INTRO = """# Settings

Each setting is a keyword, and a flag of `backtrail train`: `n_step=3` is `--n-step 3`, and `dueling=False` is `--no-dueling`.
A dotted one belongs to a group: `planning=bt.Planning(neighbours=3)`, `planning={"neighbours": 3}` or
`--planning.neighbours 3`. The rest of the group stays as the preset has it.

The columns give the quick preset for Atari-sized images, small images, vectors and categories, and the paper preset for Atari. An empty
cell is as the first column. This page is written by `docs/make_reference.py`.
"""


def fields_of(settings, prefix=""):
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            yield from fields_of(value, f"{field.name}.")
        else:
            yield prefix + field.name, field.metadata["about"]


def table(title, columns, more=()):
    lines = [f"\n## {title}\n", f"| Setting | {' | '.join(columns)} | |", "|---" * (len(columns) + 2) + "|"]
    rows = [
        (name, [functools.reduce(getattr, name.split("."), settings) for settings in columns.values()], about)
        for name, about in fields_of(next(iter(columns.values())))
    ]
    for name, values, about in [*more, *rows]:
        cells = [str(value) if not i or value != values[0] else "" for i, value in enumerate(values)]
        lines.append(f"| `{name}` | {' | '.join(cells)} | {about} |")
    return "\n".join(lines) + "\n"


def agent_table(title, cls, recurrent_too):
    kinds = {
        "Atari": (ATARI, {}),
        "Small images": (GRID, {}),
        "Vectors": (VECTOR, {}),
        "Categories": (spaces.Discrete(3), {}),
        "Paper": (ATARI, {"preset": "paper"}),
    }
    if recurrent_too:
        kinds |= {
            f"{name}, recurrent": (kinds[name][0], {**kinds[name][1], "recurrent": True})
            for name in ("Atari", "Vectors", "Paper")
        }
    agents = {name: cls(space, spaces.Discrete(2), **more) for name, (space, more) in kinds.items()}
    more = [("model", [agent._model_given for agent in agents.values()], "small, nature, impala, or your own.")]
    if recurrent_too:
        short = [describe(agent.explorer).replace("EpsilonGreedy", "") for agent in agents.values()]
        more.append(
            (
                "explorer",
                [
                    " ".join(part.rpartition("=")[2] for part in text.replace("(", " ").rstrip(")").split())
                    for text in short
                ],
                "ε-greedy.",
            )
        )
    return table(title, {name: agent.settings for name, agent in agents.items()}, more)


def text():
    kinds = {
        "Atari": ("quick", "screen", "dqn"),
        "Small images": ("quick", "grid", "dqn"),
        "Vectors": ("quick", "vector", "dqn"),
    }
    kinds |= {"Paper": ("paper", "screen", "dqn"), "Vectors, REINFORCE": ("quick", "vector", "reinforce")}
    return (
        INTRO
        + table("`bt.train`", {name: RunSettings(**run_preset(*kind)) for name, kind in kinds.items()})
        + table("Environments", {"Default": EnvSettings()})
        + agent_table("Q-agents", bt.agents.DQN, recurrent_too=True)
        + agent_table("REINFORCE", bt.agents.REINFORCE, recurrent_too=False)
    )


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
