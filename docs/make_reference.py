"""Writes docs/settings.md and docs/api.md from the code itself: python docs/make_reference.py"""

import dataclasses
import functools
import inspect
import re
from pathlib import Path

import numpy as np
from gymnasium import spaces

import backtrail as bt
from backtrail.agents.base import Agent
from backtrail.replay.episodic import EpisodicReplay
from backtrail.settings.fields import Settings
from backtrail.settings.run import EnvSettings, RunSettings, run_preset

ATARI, GRID, VECTOR = (
    spaces.Box(0, 255, (4, 84, 84), np.uint8),
    spaces.Box(0, 1, (10, 10, 4), bool),
    spaces.Box(-1, 1, (4,)),
)
INTRO = """# Settings

This page lists every hyperparameter and its default. Each is a keyword in Python, and a flag of `backtrail train`:
`n_step=3` is `--n-step 3`, and `dueling=False` is `--no-dueling`.

A name with a dot belongs to a group. Write `planning={"neighbours": 3}`, `planning=bt.Planning(neighbours=3)` or
`--planning.neighbours 3`. The rest of the group keeps its defaults.

Defaults depend on the [preset](presets.md) and on the kind of observation. The first value in a cell is the quick
preset's for the case that is named above the table. Below it are the cases that differ, where "Paper" is the paper
preset. To see the values for one command, add `--dry-run` to it.

<!-- docs/make_reference.py writes this page. -->
"""
API_INTRO = """# API

These are the public names, after `import backtrail as bt`. They keep working in later releases, and all other modules
are internal. [Settings](settings.md) lists what `**settings` may be.

Shapes are in brackets. B is the batch size, T the time steps, A the discrete actions, D the dimensions of a continuous
action, N the atoms of a distribution, and E the size of an embedding.

<!-- docs/make_reference.py writes this page from the docstrings. -->
"""


def fields_of(settings, prefix=""):
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            yield from fields_of(value, f"{field.name}.")
        else:
            yield prefix + field.name, field.metadata["about"]


def table(title, columns, more=()):
    first, *others = columns
    cases = f"The first value is for: **{first}**. The other cases are: {', '.join(others)}.\n\n" * bool(others)
    lines = [f"\n## {title}\n\n{cases}| Setting | Default | Meaning |", "|---|---|---|"]
    rows = [
        (name, [functools.reduce(getattr, name.split("."), settings) for settings in columns.values()], about)
        for name, about in fields_of(next(iter(columns.values())))
    ]
    for name, values, about in [*more, *rows]:
        texts = [f"{value:,}" if type(value) is int else str(value) for value in values]
        cells = [
            f"{', '.join(case for case, own in zip(columns, texts) if own == text)}: {text}"
            for text in dict.fromkeys(texts)
        ]
        lines.append(f"| `{name}` | {'<br>'.join([f'**{texts[0]}**', *cells[1:]])} | {about} |")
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
            f"{name} (recurrent)": (kinds[name][0], {**kinds[name][1], "recurrent": True})
            for name in ("Atari", "Vectors", "Paper")
        }
    agents = {name: cls(space, spaces.Discrete(2), **more) for name, (space, more) in kinds.items()}
    more = [
        (
            "model",
            [agent.model_given for agent in agents.values()],
            "small, pooled, pooled84, nature, impala, or your own.",
        )
    ]
    if recurrent_too:
        short = [agent.description()["explorer"].replace("EpsilonGreedy", "") for agent in agents.values()]
        more.append(
            (
                "explorer",
                [
                    " ".join(part.rpartition("=")[2] for part in text.replace("(", " ").rstrip(")").split())
                    for text in short
                ],
                "The [explorer](explorers.md), and its arguments.",
            )
        )
    return table(title, {name: agent.settings for name, agent in agents.items()}, more)


def critic_table(title, cls):
    images, actions = spaces.Box(0, 255, (64, 64, 3), "uint8"), spaces.Box(-1, 1, (1,))
    kinds = {"Vectors": (VECTOR, "quick"), "Images": (images, "quick"), "Paper": (VECTOR, "paper")}
    return table(title, {name: cls(space, actions, preset=preset).settings for name, (space, preset) in kinds.items()})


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
    kinds |= {"Paper": ("paper", "screen", "dqn"), "REINFORCE on vectors": ("quick", "vector", "reinforce")}
    kinds |= {"SAC and TD3 on vectors": ("quick", "vector", "sac")}
    kinds |= {"Teams": ("quick", "team", "qmix")}
    return (
        INTRO
        + table("`bt.train`", {name: RunSettings(**run_preset(*kind)) for name, kind in kinds.items()})
        + table("Environments", {"Default": EnvSettings()})
        + agent_table("Q-agents", bt.agents.DQN, recurrent_too=True)
        + agent_table("REINFORCE", bt.agents.REINFORCE, recurrent_too=False)
        + agent_table("A2C", bt.agents.A2C, recurrent_too=False)
        + agent_table("PPO", bt.agents.PPO, recurrent_too=False)
        + critic_table("SAC", bt.agents.SAC)
        + critic_table("TD3", bt.agents.TD3)
        + team_table("QMIX", bt.agents.QMIX)
        + team_table("MADDPG", bt.agents.MADDPG)
    )


# Given to the user, and never made by them.
NOT_MADE = ("ActionValues", "Batch", "Learner", "Values", "Evaluation", "TrainingResult", "Episode", "agent.replay")
NOT_MADE += ("Loss", "PolicyBatch", "PolicyValues", "Situation", "Every agent")
INTERNAL = (
    *("record_spec", "from_record", "rebuild", "description", "require_parts", "prepare", "allocate", "begin_step"),
    *("end_step", "require_columns", "add_waiting", "last_episode", "on_device", "readable_spaces"),
)


def signature_of(name, thing):
    """None where there is nothing to show: settings have their own page, and DQN's variants take DQN's arguments."""
    if inspect.isclass(thing):
        is_variant = issubclass(thing, bt.agents.DQN) and thing is not bt.agents.DQN
        if is_variant or name in NOT_MADE or issubclass(thing, Settings | Exception):
            return None
    parameters = inspect.signature(thing).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def sections():
    packages = [name for name in bt.__all__ if inspect.ismodule(getattr(bt, name))]
    top = sorted(set(bt.__all__) - set(packages), key=lambda name: (name[0].isupper(), name))
    yield "`bt`", {name: getattr(bt, name) for name in top}
    for package in packages:
        module = getattr(bt, package)
        shared = {"Every agent": Agent} if package == "agents" else {}
        yield f"`bt.{package}`", shared | {name: getattr(module, name) for name in module.__all__}
    yield "What an agent gives", {"agent.replay": EpisodicReplay}


def members(cls, listed):
    """Our documented methods and properties. Each is listed once, under the first class that has it."""
    for key in dir(cls) if inspect.isclass(cls) and not issubclass(cls, Settings) else ():
        member = inspect.getattr_static(cls, key)
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        ours = inspect.isfunction(function) and function.__module__.startswith("backtrail") and function.__doc__
        if ours and (key[0] != "_" or key == "__call__") and key not in INTERNAL and function not in listed:
            listed.add(function)
            yield key, signature_of(key, function) if function is member else None, inspect.cleandoc(function.__doc__)


def api_page():
    text, listed = API_INTRO, set()
    for title, things in sections():
        text += f"\n## {title}\n"
        for name, thing in things.items():
            call = "" if (signature := signature_of(name, thing)) is None else f"`{name}{signature}`\n\n"
            lines = [f"- `{key}{own or ''}` {' '.join(about.split())}\n" for key, own, about in members(thing, listed)]
            heading = name if " " in name else f"`{name}`"
            text += f"\n### {heading}\n\n{call}{inspect.getdoc(thing)}\n" + "\n" * bool(lines) + "".join(lines)
    return text


def undescribed():
    """By function, the arguments that its description does not name."""
    found, listed = {}, set()
    for name, thing in (item for _, things in sections() for item in things.items()):
        entries = [("", signature_of(name, thing), inspect.getdoc(thing)), *members(thing, listed)]
        for key, signature, about in entries:
            named = set(re.findall(r"\w+", " ".join(re.findall("`([^`]+)`", about))))
            if missing := [
                argument for argument in (signature.parameters if signature else ()) if argument not in named
            ]:
                found[f"{name}.{key}".rstrip(".")] = missing
    return found


PAGES = {Path(__file__).with_name("settings.md"): settings_page, Path(__file__).with_name("api.md"): api_page}

if __name__ == "__main__":
    for page, text in PAGES.items():
        page.write_text(text(), encoding="utf-8")
