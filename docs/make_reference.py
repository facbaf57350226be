"""Writes docs/settings.md and docs/api.md from the code itself: python docs/make_reference.py"""

import dataclasses
import functools
import inspect
from pathlib import Path

import numpy as np
from gymnasium import spaces

import backtrail as bt
from backtrail.envs.base import Envs
from backtrail.settings.fields import Settings
from backtrail.settings.run import EnvSettings, RunSettings, run_preset

ATARI, GRID, VECTOR = (
    spaces.Box(0, 255, (4, 84, 84), np.uint8),
    spaces.Box(0, 1, (10, 10, 4), bool),
    spaces.Box(-1, 1, (4,)),
)
INTRO = """# Settings

Each setting is a keyword, and a flag of `backtrail train`: `n_step=3` is `--n-step 3`, and `dueling=False` is
`--no-dueling`. A dotted one belongs to a group: `planning=bt.Planning(neighbours=3)`, `planning={"neighbours": 3}` or
`--planning.neighbours 3`. The rest of the group stays as the preset has it.

The columns give the quick preset for each kind of observation, and the paper preset for Atari. An empty cell is as
the first column. `docs/make_reference.py` writes this page.
"""
API_INTRO = """# API

Everything here is `bt.NAME` after `import backtrail as bt`, and keeps working in later releases. Other modules are
internal. `**settings` are listed in [Settings](settings.md). `docs/make_reference.py` writes this page.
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
    more = [("model", [agent.model_given for agent in agents.values()], "small, nature, impala, or your own.")]
    if recurrent_too:
        short = [agent.description()["explorer"].replace("EpsilonGreedy", "") for agent in agents.values()]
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


def team_table(title, cls):
    both = {"a": VECTOR}, {"a": spaces.Discrete(2)}
    kinds = {
        "Quick": {},
        "Recurrent" if cls is bt.agents.MADDPG else "Feed-forward": {"recurrent": cls is bt.agents.MADDPG},
    }
    return table(
        title, {name: cls(*both, **more).settings for name, more in {**kinds, "Paper": {"preset": "paper"}}.items()}
    )


def settings_page():
    kinds = {
        "Atari": ("quick", "screen", "dqn"),
        "Small images": ("quick", "grid", "dqn"),
        "Vectors": ("quick", "vector", "dqn"),
    }
    kinds |= {"Paper": ("paper", "screen", "dqn"), "Vectors, REINFORCE": ("quick", "vector", "reinforce")}
    kinds |= {"Teams": ("quick", "team", "qmix")}
    return (
        INTRO
        + table("`bt.train`", {name: RunSettings(**run_preset(*kind)) for name, kind in kinds.items()})
        + table("Environments", {"Default": EnvSettings()})
        + agent_table("Q-agents", bt.agents.DQN, recurrent_too=True)
        + agent_table("REINFORCE", bt.agents.REINFORCE, recurrent_too=False)
        + team_table("QMIX", bt.agents.QMIX)
        + team_table("MADDPG", bt.agents.MADDPG)
    )


def call_of(name, thing):
    if inspect.isclass(thing) and issubclass(thing, Settings | Exception):
        return name
    signature = inspect.signature(thing)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return name + str(inspect.Signature(bare))


def entry(name, thing, listed):
    """Each method is listed once, under the first class that has it."""
    lines = [f"\n### `{name}`\n", f"`{call_of(name, thing)}`\n", (inspect.getdoc(thing) or "") + "\n"]
    for key, method in inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else ():
        ours = method.__module__.startswith("backtrail") and not issubclass(thing, Settings)
        if ours and key[0] != "_" and method not in listed and (method.__doc__ or key in PROTOCOL):
            listed.add(method)
            about = inspect.cleandoc(method.__doc__ or "")
            lines.append(f"- `{call_of(key, method)}` {' '.join(about.split())}".rstrip())
    return "\n".join(lines).rstrip() + "\n"


def api_page():
    text, listed = API_INTRO, {getattr(Envs, name) for name in ("record_spec", "from_record")}
    listed |= {getattr(bt.agents.DQN, name) for name in ("rebuild", "description", "require_parts", "prepare")}
    packages = [name for name in bt.__all__ if inspect.ismodule(getattr(bt, name))]
    top = sorted(set(bt.__all__) - set(packages), key=lambda name: (name[0].isupper(), name))
    text += "\n## `bt`\n" + "".join(entry(name, getattr(bt, name), listed) for name in top)
    for package in packages:
        module = getattr(bt, package)
        text += f"\n## `bt.{package}`\n" + "".join(
            entry(name, getattr(module, name), listed) for name in module.__all__
        )
    return text


PROTOCOL = ("act", "observe", "get_statistics")
PAGES = {Path(__file__).with_name("settings.md"): settings_page, Path(__file__).with_name("api.md"): api_page}

if __name__ == "__main__":
    for page, text in PAGES.items():
        page.write_text(text(), encoding="utf-8")
