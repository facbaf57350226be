"""A run given as text and numbers, as flags and study files give it, and the agent that this makes."""

import copy
import dataclasses
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import torch

from backtrail.agents.arguments import is_worth_a_gpu, task_of
from backtrail.agents.base import Agent
from backtrail.base.errors import UsageError, did_you_mean
from backtrail.base.text import is_own
from backtrail.envs.make import resolve, spaces_of
from backtrail.envs.saved import as_trained, saved_env, saved_options
from backtrail.nn.device import choose_device
from backtrail.nn.seeding import SeededWeights, seeded_torch
from backtrail.run import training
from backtrail.run.distributed import current_group
from backtrail.settings.env import EnvSettings
from backtrail.settings.fields import leaves, merged
from backtrail.settings.resolution import DEFAULT, GIVEN
from backtrail.settings.run import INIT_NAMES, RunSettings
from backtrail.storage.config import (
    AGENTS,
    MACHINE_SETTINGS,
    arguments_of,
    config_of,
    keep_saved_presets,
    read_config,
    saved_eval_env,
)
from backtrail.storage.logs import require_tensorboard

ENV_NAMES, RUN_NAMES = ({field.name for field in dataclasses.fields(cls)} for cls in (EnvSettings, RunSettings))
_PROCESS_BYTES = 2**29  # on a card: CUDA's context and its libraries
_BYTES_A_WEIGHT = 24  # with its gradient, the optimiser's two moments, the target network's copy, and one to spare
_BYTES_AN_INPUT = 64  # what the layers keep for the backward pass, for each number of a minibatch's observations


def agent_class(name: object) -> Any:
    if not isinstance(name, str) or name not in AGENTS:
        raise UsageError(
            f"There is no agent called {name!r}.{did_you_mean(str(name), AGENTS)} Choose from {', '.join(AGENTS)}."
        )
    return AGENTS[name]


class RunSpec:
    """`settings` has `agent`, `env` and any setting of the agent, the environments or the run."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        rest, self._typed = dict(settings), dict(leaves(settings))
        self.cls, self.env = agent_class(rest.pop("agent")), rest.pop("env")
        self.eval_env = rest.pop("eval_env", None)
        self.env_options = {name: rest.pop(name) for name in ENV_NAMES & rest.keys()}
        self.run = {name: rest.pop(name) for name in RUN_NAMES & rest.keys()}
        self.init = {argument: rest.pop(name) for name, argument in INIT_NAMES.items() if name in rest}
        if self.init and not self.init.get("run"):
            raise UsageError("init_only and init_freeze say what to take from init_from. Give that run too.")
        self.arguments = rest
        self.played = self.env  # the name that it has today, if the run is from before that changed
        self.seed: int | None = None  # the environments', where it is not the agent's
        self.run_length: int | None = None  # that schedules spread over, where it is not `steps`
        self.extensions: list[list[int]] = []  # each step at which they were stretched, and their new length
        self.resumed: dict[str, Any] | None = None  # the config of the run that goes on
        EnvSettings(**self.env_options), RunSettings(**self.run)

    def make_agent(self) -> Agent:
        arguments = dict(self.arguments)
        if ":" in str(arguments.get("model", "")):
            seed = self.cls.settings_type(seed=arguments.get("seed", 0)).seed
            make = resolve(arguments["model"])
            with seeded_torch(seed), SeededWeights(seed):
                arguments["model"] = make()
        agent = self.cls(*self._spaces(), **arguments)
        self._adjust(agent)
        if self.init:
            agent.init_from(**self.init)
        if self.run_length is not None:
            agent.run_length = self.run_length
            agent.loop.clock.extensions = self.extensions
        return agent

    def origins(self) -> Iterator[tuple[str, Any, str]]:
        """Each setting of the agent, the run and the environments, its value, and where that came from."""
        agent, run, options = self._checked()
        for name, value, origin in agent.resolved.lines():
            yield name, self.arguments.get(name, "auto") if name == "device" else value, self._origin(name, origin)
        for name, value in run.as_json().items():
            usual = DEFAULT if value == getattr(RunSettings, name) else f"{agent.preset} {agent.family} run"
            yield name, value, self._origin(name, GIVEN if name in self.run or self.resumed else usual)
        for name, value in options.as_json().items():
            usual = DEFAULT if value == getattr(EnvSettings, name) else "to suit the agent"
            yield name, value, self._origin(name, GIVEN if name in self.env_options else usual)

    def _origin(self, name: str, origin: str) -> str:
        if origin != GIVEN or name in self._typed:
            return origin
        return DEFAULT if name == "device" else "the saved run"

    def _spaces(self) -> tuple[Any, Any]:
        return spaces_of(self.played, **self.env_options)

    def _adjust(self, agent: Agent) -> None:
        """Called on the new agent, before it takes any weights."""

    def train(self, **more: Any) -> training.TrainingResult:
        settings = {"eval_env": self.eval_env, "seed": self.seed, **self.run, **self.env_options, **more}
        return training.train(self.make_agent(), self.env, **settings)

    def checked_config(self) -> dict[str, Any]:
        """The config.json that the run would have."""
        agent, run, options = self._checked()
        return config_of(agent, self.played, run, options, agent.settings.seed, 1, self.eval_env)

    @property
    def device(self) -> str:
        return str(self.arguments.get("device", "auto"))

    def gpu_bytes(self) -> float:
        """Roughly what its process takes on a CUDA card. 0 if it will use none."""
        if not torch.cuda.device_count() or not self.device.startswith(("auto", "cuda")):
            return 0
        agent = self._checked()[0]
        settings, task = agent.settings, task_of(agent.observation_space, agent.action_space, agent.arguments)
        if self.device == "auto" and not is_worth_a_gpu(task, settings, agent.model_given):
            return 0
        numbers, values = _numbers_in(agent.observation_space), settings.as_json()
        rows = values.get("minibatch_size") or values.get("update_interval") or values.get("max_rollout_steps", 1)
        if settings.recurrent and "burn_in" in values:
            rows = max(rows * (values["sequence_length"] + values["burn_in"]), values["tape_length"] or 0)
        needed = _PROCESS_BYTES + _BYTES_A_WEIGHT * sum(x.numel() for x in agent.network.parameters())
        if values.get("replay_on_device"):
            is_bytes = getattr(agent.observation_space, "dtype", None) == "uint8"
            needed += values["replay_capacity"] * numbers * (1 if is_bytes else 4)  # at most: stacks share frames
        return needed + _BYTES_AN_INPUT * rows * numbers

    def _checked(self) -> tuple[Agent, RunSettings, EnvSettings]:
        """Raises what training would raise before its first step.

        The agent is made on the CPU, so this takes no GPU's memory and works on a machine that has none.
        """
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            choose_device(self.device)
        on_cpu = copy.copy(self)
        on_cpu.arguments = {**self.arguments, "device": "cpu"}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no native bf16")
            agent = on_cpu.make_agent()
        run, options = training.settings_for(agent, self.env, {**self.run, **self.env_options}, self.resumed)
        if run.tensorboard:
            require_tensorboard()
        if self.eval_env is not None:
            spaces_of(self.eval_env, **self.env_options)
        agent.prepare(run.n_envs)
        return agent, run, options


class SavedSpec(RunSpec):
    """The run in `config`, with the `typed` settings laid over it. With `resume`, the run itself goes on.

    Code of the user's own must be among what is typed: a file never makes us import any.
    """

    def __init__(self, config: dict[str, Any], path: Path, typed: Mapping[str, Any], resume: bool) -> None:
        if config["agent"] not in AGENTS:
            raise UsageError(f"{path} is of a PFRL agent's run, which only the script that made it can train.")
        env = typed.get("env") or saved_env(config)
        if env is None:
            command = f"backtrail train {config['agent']} {config['env'] or 'MODULE:FUNCTION'} ..."
            raise UsageError(f"{path} is of a run in your own environment. Name it again: {command}")
        if is_own(config["model"]) and "model" not in typed:
            raise UsageError(f"{path} is of a run with your own model. Name it again: --model MODULE:FUNCTION.")
        self._config = config
        saved = {**arguments_of(config), **_machine_settings(config)}
        if typed.get("agent", config["agent"]) != config["agent"] or not resume:
            chosen = {"preset", *config["given"]}  # the rest follow in `make_agent`, so that these stay the given ones
            saved = {name: value for name, value in saved.items() if name in chosen}
        if not resume:
            saved |= {name: value for name, value in config["run"].items() if name in RUN_NAMES}
        if not resume or not any(path.parent.glob("checkpoint/*/manifest.json")):  # it starts from the beginning
            began = config.get("init_from") or {}
            saved |= {name: began[argument] for name, argument in INIT_NAMES.items() if began}
        resolve(env)
        options = saved_options(config, {name: typed[name] for name in ENV_NAMES & typed.keys()})
        eval_env = typed.get("eval_env") or saved_eval_env(config)
        super().__init__(
            {"agent": config["agent"], **merged(saved, typed), **options, "env": env, "eval_env": eval_env}
        )
        self.played, self._typed = as_trained(env, config), dict(leaves(typed))
        if resume:
            self.env, self.resumed = typed.get("env") or config["env"], config
            return
        self.env = self.played
        self.seed = None if "seed" in typed else config["run"]["seed"]
        self.run_length = None if "steps" in typed else config.get("run_length")
        self.extensions = [] if "steps" in typed else config.get("extensions", [])
        if config.get("start_step") or config.get("history", {}).keys() & {"episodes", "offline_updates"}:
            warnings.warn(f"The agent of {path} had trained before that run. This one starts afresh.", stacklevel=2)
        if (ranks := config["run"]["ranks"]) != current_group().size:
            warnings.warn(f"The run of {path} had {ranks} torchrun rank(s), so this one will differ.", stacklevel=2)

    def _spaces(self) -> tuple[Any, Any]:
        """A saved run that says nothing of colour was in grey."""
        return spaces_of(self.played, **self.env_options | {"colour": bool(self.env_options.get("colour"))})

    def _adjust(self, agent: Agent) -> None:
        if self.resumed is None:
            keep_saved_presets(agent, self._config)


def spec_of(typed: Mapping[str, Any], config: Path | None, resumed: Path | None) -> RunSpec:
    """What a command asks for: its flags, laid over `config`, or else over the run in the folder `resumed`."""
    if config is not None:
        return SavedSpec(read_config(config), config, typed, resume=False)
    if resumed is not None and (own := resumed / "config.json").exists():
        return SavedSpec(read_config(own), own, typed, resume=True)
    return RunSpec(typed)


def _numbers_in(space: Any) -> int:
    """In one observation, of all a team's agents together."""
    if isinstance(space, Mapping | gymnasium.spaces.Tuple):
        return sum(map(_numbers_in, space.values() if isinstance(space, Mapping) else space))
    return math.prod(space.shape)


def _machine_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those that were chosen, unless they need a GPU that this machine lacks."""
    chosen = {name: x for name, x in config["settings"].items() if name in MACHINE_SETTINGS and name in config["given"]}
    kind = str(chosen.get("device")).partition(":")[0]
    is_absent = (kind == "cuda" and not torch.cuda.is_available()) or (kind == "mps" and not torch.mps.is_available())
    return {} if is_absent else chosen
