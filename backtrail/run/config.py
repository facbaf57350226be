"""config.json: what a run was started with, and whether a resumed run agrees with it."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import backtrail
from backtrail import agents
from backtrail.agents.base import Agent
from backtrail.agents.migrations import upgraded_description
from backtrail.base.errors import UsageError
from backtrail.base.files import FORMAT
from backtrail.base.text import OWN, MissingPart, is_own
from backtrail.settings.common import PARTS
from backtrail.settings.fields import leaves, merged
from backtrail.settings.run import EnvSettings, RunSettings

AGENTS: dict[str, type[Agent]] = {getattr(agents, name).name: getattr(agents, name) for name in agents.__all__}
# These say where and how fast a run goes, or how long. They may change when it is resumed.
MACHINE_SETTINGS = ("device", "precision", "replay_on_device")
_FREE = {*MACHINE_SETTINGS, "compile", "subprocess", "format", "versions", "given"}
_FREE |= {field.name for field in dataclasses.fields(RunSettings)} - {"n_envs"}


def config_of(
    agent: Any, env: Any, settings: RunSettings, options: EnvSettings, seed: int, ranks: int
) -> dict[str, Any]:
    described = agent.description() if isinstance(agent, Agent) else {"agent": f"pfrl-{type(agent).__name__.lower()}"}
    versions = {name: importlib.metadata.version(name) for name in ("torch", "numpy", "gymnasium", "ale-py")}
    return {
        "format": FORMAT,
        **described,
        "env": env if isinstance(env, str) else None,
        "env_options": dataclasses.asdict(options),
        "run": {**dataclasses.asdict(settings), "seed": seed, "ranks": ranks},
        "versions": {"backtrail": backtrail.__version__, "python": platform.python_version(), **versions},
    }


def upgraded(description: dict[str, Any]) -> dict[str, Any]:
    """A config.json or agent.json of any format, with every setting and part that there is today."""
    cls = AGENTS.get(description["agent"])
    return description if cls is None else upgraded_description(description, cls.settings_type())


def arguments_of(description: dict[str, Any]) -> dict[str, Any]:
    """The keywords that make the described agent again. It picks its device afresh.

    Each part of the user's own is a `MissingPart`, apart from the model, which is left out.
    """
    description = upgraded(description)
    settings = {name: value for name, value in description["settings"].items() if name not in MACHINE_SETTINGS}
    parts = {name: x for name, x in description["parts"].items() if x != "none" or name in PARTS}
    parts |= {"explorer": description["explorer"]} if "explorer" in description else {}
    model = {} if is_own(description["model"]) else {"model": description["model"]}
    found = {name: _without_code(name, value) for name, value in {**settings, **parts}.items()}
    return {"preset": description["preset"], **found, **model}


def _without_code(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_code(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_code(name, item) for item in value]
    is_text = name in ("neighbours", "model_keys")  # the names in these are an environment's
    return MissingPart(name, value) if isinstance(value, str) and is_own(value) and not is_text else value


def keep_saved_presets(agent: Agent, saved: dict[str, Any]) -> None:
    """If presets have been retuned since the run began, make the agent again with the values that it ran with."""
    if (saved.get("agent"), saved.get("preset")) != (agent.name, agent.preset):
        return
    given, now = dict(leaves(agent.arguments)), dict(leaves(arguments_of(agent.description())))
    dropped = set(saved["given"]) - agent.arguments.keys()  # chosen then, and left out now: that is refused
    changes: dict[str, Any] = {}
    for name, was in leaves(arguments_of(saved)):
        group, _, key = name.partition(".")
        if name not in given and group not in dropped and repr(was) != repr(now.get(name)):
            changes = merged(changes, {group: {key: was} if key else was})
    if changes:
        agent.rebuild(changes)


def require_same(saved: dict[str, Any], config: dict[str, Any], outdir: Path) -> None:
    differences = [f"{name} was {was!r} and is now {now!r}" for name, was, now in _differences(saved, config, "")]
    if differences:
        raise UsageError(
            f"Cannot resume {outdir} with different settings: {'; '.join(differences[:4])}. "
            "Use the settings in its config.json, or train in another folder."
        )


def _differences(saved: Any, now: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(saved, dict) and isinstance(now, dict):
        for key in saved:
            if key in now and key not in _FREE:
                yield from _differences(
                    saved[key], now[key], key if name in ("", "settings", "parts", "run") else f"{name}.{key}"
                )
    elif saved == OWN and isinstance(now, str) and is_own(now):  # format 1 did not name it
        return
    elif saved != now and not (name == "env" and None in (saved, now)):  # a function has no name to compare
        yield name, saved, now
