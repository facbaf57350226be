"""config.json: what a run was started with, and whether a resumed run agrees with it."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import backtrail
from backtrail.agents.base import Agent
from backtrail.agents.saving import description_of
from backtrail.base.errors import UsageError
from backtrail.base.files import FORMAT
from backtrail.settings.run import EnvSettings, RunSettings

# These say where and how fast a run goes, or how long. They may change when it is resumed.
MACHINE_SETTINGS = ("device", "precision", "replay_on_device")
_FREE = {*MACHINE_SETTINGS, "compile", "subprocess", "format", "versions", "given"}
_FREE |= {field.name for field in dataclasses.fields(RunSettings)} - {"n_envs"}


def config_of(
    agent: Any, env: Any, settings: RunSettings, options: EnvSettings, seed: int, ranks: int
) -> dict[str, Any]:
    described = description_of(agent) if isinstance(agent, Agent) else {"agent": f"pfrl-{type(agent).__name__.lower()}"}
    versions = {name: importlib.metadata.version(name) for name in ("torch", "numpy", "gymnasium", "ale-py")}
    return {
        "format": FORMAT,
        **described,
        "env": env if isinstance(env, str) else None,
        "env_options": dataclasses.asdict(options),
        "run": {**dataclasses.asdict(settings), "seed": seed, "ranks": ranks},
        "versions": {"backtrail": backtrail.__version__, "python": platform.python_version(), **versions},
    }


def arguments_of(description: dict[str, Any]) -> dict[str, Any]:
    """The keywords that make the described agent again, as far as text can say. It picks its device afresh."""
    settings = {name: value for name, value in description["settings"].items() if name not in MACHINE_SETTINGS}
    parts = {
        name: description[name] for name in ("model", "explorer") if not description.get(name, "own").startswith("own")
    }
    return {"preset": description["preset"], **settings, **parts}


def keep_saved_presets(agent: Agent, saved: dict[str, Any]) -> None:
    """If presets have been retuned since the run began, make the agent again with the values that it ran with."""
    if (saved.get("agent"), saved.get("preset")) != (agent.name, agent.preset):
        return
    given, was, now = agent._arguments, arguments_of(saved), arguments_of(description_of(agent))
    drifted = {name for name in was if was[name] != now.get(name)} - {*given, *saved["given"]}
    if drifted:
        arguments = {"preset": agent.preset, **given, **{name: was[name] for name in drifted}}
        type(agent).__init__(agent, agent.observation_space, agent.action_space, **arguments)
        agent._arguments = given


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
                    saved[key], now[key], key if name in ("", "settings", "run") else f"{name}.{key}"
                )
    elif saved != now and not (name == "env" and None in (saved, now)):  # a function has no name to compare
        yield name, saved, now
