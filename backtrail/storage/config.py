"""config.json: what a run was started with, and whether a resumed run agrees with it."""

import dataclasses
import importlib.metadata
import json
import platform
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import backtrail
from backtrail import agents
from backtrail.agents.base import Agent
from backtrail.agents.saving import observation_shape
from backtrail.base import spaces
from backtrail.base.errors import StorageError, UsageError
from backtrail.base.files import FORMAT, read_json
from backtrail.base.text import HIDDEN, OWN, MissingPart, is_own
from backtrail.envs.saved import published, recorded, saved_env
from backtrail.nn.seeding import device_of
from backtrail.settings.common import PARTS
from backtrail.settings.fields import leaves, nested
from backtrail.settings.identity import identity
from backtrail.settings.identity import upgraded as upgraded
from backtrail.settings.run import EnvSettings, EvalSettings, RunSettings
from backtrail.storage import own_code
from backtrail.storage.fingerprints import hook_name
from backtrail.storage.provenance import provenance, without_arguments

AGENTS: dict[str, type[Agent]] = {getattr(agents, name).name: getattr(agents, name) for name in agents.__all__}
# These depend on the machine, so an agent that is opened again chooses them afresh.
MACHINE_SETTINGS = ("device", "precision", "replay_on_device")


def config_of(
    agent: Any,
    env: Any,
    settings: RunSettings,
    options: EnvSettings,
    seed: int,
    ranks: int,
    eval_env: Any = None,
    probe: bool = True,
    hooks: Sequence[Any] = (),
) -> dict[str, Any]:
    """With `probe`, an environment of the user's own is made once, to see which files it reads."""
    versions = {name: importlib.metadata.version(name) for name in ("torch", "numpy", "gymnasium", "ale-py")}
    code = [env, *(own_code.own_arguments(agent).values() if isinstance(agent, Agent) else [agent])]
    return {
        "format": FORMAT,
        **_experiment(agent, env, options, eval_env, probe, hooks),
        "run": {**dataclasses.asdict(settings), "seed": seed, "ranks": ranks},
        "run_length": (agent.run_length or agent.t + settings.steps) if _has_spanning_schedule(agent) else None,
        "versions": {"backtrail": backtrail.__version__, "python": platform.python_version(), **versions},
        "provenance": provenance(map(own_code.module_of, [*code, eval_env, options.wrappers]), device_of(agent)),
    }


def add_to_history(agent: Any, env: Any, options: EnvSettings, hooks: Sequence[Any]) -> None:
    """Before each run, with a folder or without, so that the agent's later runs know of this one."""
    if isinstance(agent, Agent):
        agent.history.add_run(_experiment(agent, env, options, None, False, hooks))


def _experiment(
    agent: Any, env: Any, options: EnvSettings, eval_env: Any, probe: bool, hooks: Sequence[Any]
) -> dict[str, Any]:
    described = agent.description() if isinstance(agent, Agent) else {"agent": f"pfrl-{type(agent).__name__.lower()}"}
    found = {
        **described,
        "env": env if isinstance(env, str) else None,
        "eval_env": eval_env if isinstance(eval_env, str) else None,
        "env_options": dataclasses.asdict(recorded(options)),
        "hooks": list(map(hook_name, hooks)) or None,
        "own": own_code.of_agent(agent) | own_code.of_environments(env, eval_env, options, probe),
        "start_step": getattr(agent, "t", 0) or None,
    }
    return published(found)


def _has_spanning_schedule(agent: Any) -> bool:
    """Such a schedule has no length of its own."""
    text = json.dumps(agent.description()) if isinstance(agent, Agent) else ""
    return "steps=None" in text or '"lr_decay_steps": null' in text


def read_description(path: Path) -> dict[str, Any]:
    """An agent.json or a config.json that an agent can be made from. One that was edited past that is refused."""
    described = read_json(path, ("agent",))
    if described["agent"].startswith("pfrl-"):
        return described
    if described["agent"] not in AGENTS:
        raise UsageError(f"{path} holds a {described['agent']!r} agent, which this release lacks. Upgrade Backtrail.")
    try:
        kind, current = AGENTS[described["agent"]].settings_type, upgraded(described)
        arguments = _arguments_of_current(current)
        if unknown := current["settings"].keys() - kind.__dataclass_fields__.keys():
            raise UsageError(f"there is no setting called {min(unknown)!r}")
        plain = {name: x for name, x in arguments.items() if name in described["settings"] and "own" not in repr(x)}
        kind().updated(plain)
        sorted(described["given"], key=str.lower)
        for name in ("observation_space", "action_space"):
            spaces.from_json(described[name])
    except Exception as error:  # whatever an edit can break
        raise _edited(path, error) from error
    return described


def read_config(path: Path) -> dict[str, Any]:
    """A config.json that a run can be started or resumed from."""
    config = read_description(path)
    try:
        run = dict(config["run"])
        EvalSettings(seed=run.pop("seed"), n_envs=run.pop("ranks")), RunSettings(**run), run["steps"], run["n_envs"]
        EnvSettings(**config["env_options"]), config["env"]
    except (KeyError, UsageError) as error:
        raise _edited(path, error) from error
    return config


def _edited(path: Path, error: Exception) -> StorageError:
    fault = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    return StorageError(f"{path} is damaged or was edited: {fault}. Correct it, or restore it from a copy.")


def arguments_of(description: dict[str, Any]) -> dict[str, Any]:
    """The keywords that make the described agent again. It picks its device afresh, unless that was the CPU.

    Each part of the user's own is a `MissingPart`, apart from the model, which is left out.
    """
    return _arguments_of_current(upgraded(description))


def _arguments_of_current(description: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in description["settings"].items() if name not in MACHINE_SETTINGS}
    settings |= {
        name: x for name, x in dict(device="cpu", precision="fp32").items() if description["settings"][name] == x
    }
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
    agent.settle_for_grey(observation_shape(saved), warn=False)
    given = dict(leaves(agent.arguments))
    dropped = set(saved["given"]) - agent.arguments.keys()  # chosen then, and left out now: that is refused
    kept = {
        name: was
        for name, was in leaves(arguments_of(saved))
        if name not in given and name.partition(".")[0] not in dropped
    }
    changes: dict[str, Any] = {}
    while True:  # putting one value back may move a default that depends on it
        now = dict(leaves(arguments_of(agent.description())))
        more = {name: was for name, was in kept.items() if name not in changes and repr(was) != repr(now.get(name))}
        if not more:
            return
        changes |= more
        agent.rebuild(nested(changes))


def require_same(saved: dict[str, Any], config: dict[str, Any], outdir: Path) -> None:
    if differences := _listed(saved, config):
        raise UsageError(
            f"Cannot resume {outdir} with different settings: {differences}. "
            "Use the settings in its config.json, or train in another folder."
        )


def resumed_config(saved: dict[str, Any], config: dict[str, Any], own: dict[str, str]) -> dict[str, Any]:
    """The saved one, with what may change as it now is, and a record of this start."""
    began = without_arguments(saved.get("provenance", {}))
    starts = [
        *map(without_arguments, began.get("resumed", ())),
        {**config["provenance"], "versions": config["versions"]},
    ]
    changed = {name: config[name] for name in ("format", "run", "eval_env")}
    changed |= {"hooks": config["hooks"]} if "hooks" in saved else {}
    if HIDDEN in repr(config["env_options"]) and HIDDEN not in repr(saved["env_options"]):
        warnings.warn(
            "From now on config.json keeps only checksums of the text in your env_kwargs and wrappers, so give them "
            "again to evaluate or resume this run.",
            stacklevel=3,
        )
    return published({**saved, **changed, "own": own, "provenance": {**began, "resumed": starts}})


def saved_eval_env(saved: dict[str, Any] | None) -> str | None:
    """The environment that the run evaluated in, if it had one of its own for that."""
    named = (saved or {}).get("eval_env") or (saved or {}).get("own", {}).get("eval_env")
    if saved is None or named is None:
        return None
    if (env := saved_env({**saved, "env": saved.get("eval_env")})) is None:
        raise UsageError(f"The run was evaluated in your own {named}. Give it again, as --eval-env or, to play, --env.")
    return env


def require_unedited(path: Path, trained_with: dict[str, Any]) -> None:
    """What config.json says must be what the saved state was trained with."""
    if differences := _listed(trained_with, read_description(path)):
        raise UsageError(
            f"{path} was edited, and no longer describes the checkpoint: {differences}. Put that back, or start "
            "another run from it with backtrail train --config."
        )


def _listed(saved: dict[str, Any], now: dict[str, Any]) -> str:
    """The first few differences, in what both have. An agent.json, for one, says nothing of the environment."""
    was, new = _fixed(saved), _fixed(now)
    found = []
    for name in (name for name in was if name in new and was[name] != new[name]):
        if not (was[name] == OWN and is_own(str(new[name]))):  # format 1 did not name it
            found.append(f"{name.removeprefix('env_options.')} was {was[name]!r} and is now {new[name]!r}")
    return "; ".join(found[:4])


def _fixed(config: dict[str, Any]) -> dict[str, Any]:
    """What may not change within a run, but for the user's code, which `own_code` compares."""
    config = published(json.loads(json.dumps(config)))
    found = identity(config, ("experiment", "seed"))
    found = {
        name: x for name, x in found.items() if not name.startswith(("own.", "history.", "env_options.env_kwargs"))
    }
    if "env_options" in config:  # whole, so that one that is gained or lost shows
        found |= {f"env_options.{name}": config["env_options"].get(name) for name in ("env_kwargs", "wrappers")}
    return found
