"""The side of an agent that runs and files deal with: its making, its description and its state."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from backtrail import explorers
from backtrail.agents import saving
from backtrail.agents.actor import Actor
from backtrail.agents.building import Model, family_of, require_choice, settings_in
from backtrail.agents.migrations import upgraded_state
from backtrail.agents.statistics import Statistics
from backtrail.base import spaces
from backtrail.base.errors import ProtocolError, UsageError
from backtrail.base.group import Group
from backtrail.base.seeding import stream
from backtrail.base.state import Stateful
from backtrail.base.text import OWN, MissingPart, describe, missing_parts_error
from backtrail.compat.minigrid import with_codes
from backtrail.explorers import Explorer
from backtrail.learners.gradient_step import GradientStep
from backtrail.nn.custom import Torso
from backtrail.nn.network import Network
from backtrail.schedules import Clock
from backtrail.settings.common import PRESETS, AgentSettings, Family
from backtrail.settings.fields import leaves, merged
from backtrail.settings.run import RunSettings, run_preset

_OWN_ONLY = ("optimizer", "lr_scheduler")


class Persistent(Stateful):
    name: ClassVar[str]
    settings_type: ClassVar[type[AgentSettings]]
    state_fields: ClassVar[dict[str, str]] = dict(
        clock="_clock", network="network", gradient_step="_gradient_step", actor="_actor", statistics="_statistics"
    )
    presets: ClassVar[tuple[str, ...]] = PRESETS
    settings: AgentSettings
    device: torch.device
    network: Network
    model_given: Model
    _gradient_step: GradientStep
    _statistics: Statistics

    def __init__(self, observation_space: Any, action_space: Any, preset: str, arguments: dict[str, Any]) -> None:
        require_choice("preset", preset, self.presets)
        self.observation_space, self.action_space = self._checked_spaces(observation_space, action_space)
        self.preset = preset
        kept_as_none = settings_in(arguments)  # None is a value for a setting, and leaves a part to the preset
        self.arguments = {name: x for name, x in arguments.items() if x is not None or name in kept_as_none}
        self.env_statistics: dict[str, dict[str, Any]] = {}  # of the normalising wrappers that it trained behind
        self.rebuild({})

    def __getattr__(self, name: str) -> Any:
        if name in getattr(vars(self).get("settings"), "__dataclass_fields__", ()):
            return getattr(self.settings, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "device" and name in getattr(vars(self).get("settings"), "__dataclass_fields__", ()):
            raise UsageError(f"{name} is fixed once an agent is made. Pass {name}= to the agent or to bt.load.")
        object.__setattr__(self, name, value)

    @property
    def t(self) -> int:
        """The environment steps that it has trained on."""
        return self._clock.steps

    @t.setter
    def t(self, steps: int) -> None:
        self._clock.steps = steps

    @property
    def run_length(self) -> int | None:
        """The steps that schedules spread over. Its first run sets it; in a loop of your own, you may."""
        return self._clock.run_length

    @run_length.setter
    def run_length(self, steps: int) -> None:
        self._clock.run_length = RunSettings(steps=steps).steps

    @property
    def n_envs(self) -> int | None:
        """The number of environments that it trains in, once it has begun to."""
        return self._actor.lanes if self._actor else None

    @property
    def model(self) -> torch.nn.Module:
        """The module whose weights are saved as model.pt."""
        return self.network.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._gradient_step.optimizer

    def save(self, dirname: str | os.PathLike) -> None:
        """Write the weights, the optimiser and the settings into `dirname`. Replay is left to a run's checkpoints."""
        extras = self._extra_files()
        files = {name: module.state_dict() for name, module in self._saved_modules().items()}
        counters = {"t": int(self.t), "updates": self._gradient_step.count, "clock": self._clock.state_dict()}
        counters |= {"env_statistics": self.env_statistics} if self.env_statistics else {}
        saving.write(
            dirname, self.description() | counters, files | {"optimizer": self.optimizer.state_dict()} | extras
        )

    def load(self, dirname: str | os.PathLike) -> None:
        """Take the weights from the `dirname` that `save`, or a PFRL agent's, wrote. The settings stay this agent's."""
        modules = self._saved_modules()
        folder, described, files = saving.read(dirname, [*modules, "optimizer", "memory", "parts"])
        found = modules.keys() & files.keys()
        for name in found:  # check all before changing any
            saving.require_fit(modules[name].state_dict(), files[name], folder / f"{name}.pt")
        for name in found:
            modules[name].load_state_dict(files[name])
        if "optimizer" in files and not self._lacks_optimizer():
            self._gradient_step.load_optimizer(files["optimizer"], keep_settings=True)
        self._clock.load_state_dict(
            {**self._clock.state_dict(), "steps": described.get("t", self.t)} | described.get("clock", {})
        )
        self._gradient_step.count = described.get("updates", self._gradient_step.count)
        self.env_statistics = described.get("env_statistics", {})
        self._loaded(files)

    def state_dict(self) -> dict[str, Any]:
        """Everything that training needs to go on as if it had never stopped. It shares the agent's memory."""
        return {"n_envs": self.n_envs, "env_statistics": self.env_statistics, **super().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` gave, in this release or an earlier one."""
        state = upgraded_state(state, self.settings.clip_rewards)
        if self._lacks_optimizer():
            state = {**state, "gradient_step": {**state["gradient_step"], "optimizer": None}}
        self.env_statistics = state.get("env_statistics", {})
        self._forget_steps()
        if state["n_envs"]:
            self._training_actor(state["n_envs"])
        super().load_state_dict(state)

    # For Backtrail's own runs.

    def rebuild(self, changes: Mapping[str, Any]) -> None:
        """Start afresh, with these arguments laid over those that it was given."""
        arguments = merged(merged({}, self.arguments), changes)
        self._missing = {name: x for name, x in leaves(arguments) if isinstance(x, MissingPart)}
        for name in self._missing.keys() & {*_OWN_ONLY, "explorer"}:  # acting can do without these
            del arguments[name]
        self.family = self._family_for(AgentSettings(read_as=arguments.get("read_as", "auto")))
        self._clock = Clock(RunSettings(**run_preset(self.preset, self.family, self.name)).steps)
        self._group = Group()
        self._actor: Actor | None = None
        self._build(arguments)

    def description(self) -> dict[str, Any]:
        """All that is needed to make this agent again, apart from its weights and the user's own parts."""
        model, step = self.model_given, self._gradient_step
        made = dict(optimizer=step.optimizer, lr_scheduler=step.scheduler)
        own = {name: f"{OWN} {type(made[name]).__name__}" if name in self.arguments else "none" for name in _OWN_ONLY}
        return {
            "agent": self.name,
            "preset": self.preset,
            "model": model if isinstance(model, str) else "own torso" if isinstance(model, Torso) else "own network",
            "parts": own | {name: self._missing[name].description for name in own.keys() & self._missing.keys()},
            "given": sorted(self.arguments),
            "settings": self.settings.as_json(),
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.action_space),
        }

    def require_parts(self) -> None:
        """Training cannot go on without a part of the user's own that it had."""
        if self._missing:
            raise missing_parts_error(list(self._missing.values()))

    def prepare(self, n_envs: int, group: Group | None = None) -> None:
        """Make room to train in so many environments, together with the other ranks of `group`."""
        if group is not None and group is not self._group:
            self._group = self._gradient_step.group = group
            if group.rank and self._actor is None:
                self._reseed(group.rank)
            self._share_weights()  # the user's own modules may have started differently on each rank
        self._training_actor(n_envs)

    # What a kind of agent supplies.

    def _build(self, arguments: dict[str, Any]) -> None:
        """Turn the arguments into settings, a network and all else."""
        raise NotImplementedError

    def _new_actor(self, lanes: int, rng: np.random.Generator, explorer: Explorer | None, policy: str) -> Actor:
        raise NotImplementedError

    def _allocate(self, lanes: int) -> None:
        """Make room for the training data of this many environments."""
        raise NotImplementedError

    def _checked_spaces(self, observations: Any, actions: Any) -> tuple[Any, Any]:
        if isinstance(observations, dict):
            raise UsageError(
                f"{type(self).__name__} is a single agent, but these are the spaces of a team of {len(observations)}. "
                "Use QMIX or MADDPG."
            )
        return spaces.readable(with_codes(spaces.modernise(observations))), spaces.modernise(actions)

    def _family_for(self, settings: AgentSettings) -> Family:
        return family_of(self.observation_space, settings.read_as)

    def _saved_modules(self) -> dict[str, torch.nn.Module]:
        """By the names of their files, without .pt."""
        return {"model": self.model}

    def _extra_files(self) -> dict[str, Any]:
        return {}

    def _loaded(self, files: Mapping[str, Any]) -> None:
        """The modules among these files have just been loaded."""

    def _forget_steps(self) -> None:
        self._actor = None

    def _reseed(self, rank: int) -> None:
        """Give the streams that were made before the rank was known this rank's seeds."""

    def _shared_modules(self) -> list[torch.nn.Module]:
        return list(self._saved_modules().values())

    # Shared by all.

    def _training_actor(self, lanes: int) -> Actor:
        if self._actor is None:
            actor = self._new_actor(lanes, stream(self.settings.seed, "actor", self._group.rank), None, "training")
            self._allocate(lanes)
            self._actor = actor
        if self._actor.lanes != lanes:
            raise ProtocolError(
                f"This agent has trained on a batch size of {self._actor.lanes} environments, and now got {lanes}. "
                "It keeps each one's history, so keep the batch size, act inside eval_mode(), or save and bt.load it."
            )
        return self._actor

    def _share_weights(self) -> None:
        """Give every rank the weights of rank 0."""
        if self._group.size == 1:
            return
        for module in self._shared_modules():
            module.load_state_dict(self._group.gather({name: x.cpu() for name, x in module.state_dict().items()})[0])

    def _lacks_optimizer(self) -> bool:
        return any(part.argument in ("optimizer", "auxiliary") for part in self._missing.values())

    def _described_explorer(self, explorer: object) -> str:
        """The user's own is only named: PFRL's show a changing ε in their repr."""
        if "explorer" in self._missing:
            return self._missing["explorer"].description
        is_built_in = type(explorer) in explorers.BUILT_IN.values()
        return describe(explorer, explorers.BUILT_IN) if is_built_in else f"{OWN} {type(explorer).__name__}"
