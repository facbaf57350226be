"""A run given as text and numbers, as flags and study files give it, and the agent that this makes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from backtrail.agents.base import Agent
from backtrail.base.errors import UsageError, did_you_mean
from backtrail.envs.make import resolve, spaces_of
from backtrail.nn.seeding import seeded_torch
from backtrail.run import training
from backtrail.run.config import config_of
from backtrail.run.loading import AGENTS
from backtrail.run.logs import require_tensorboard
from backtrail.settings.env import EnvSettings
from backtrail.settings.run import RunSettings

ENV_NAMES, RUN_NAMES = ({field.name for field in dataclasses.fields(cls)} for cls in (EnvSettings, RunSettings))


def agent_class(name: object) -> Any:
    if not isinstance(name, str) or name not in AGENTS:
        raise UsageError(
            f"There is no agent called {name!r}.{did_you_mean(str(name), AGENTS)} Choose from {', '.join(AGENTS)}."
        )
    return AGENTS[name]


class Recipe:
    """`settings` has `agent`, `env` and any setting of the agent, the environments or the run."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        rest = dict(settings)
        self.cls, self.env = agent_class(rest.pop("agent")), rest.pop("env")
        self.eval_env = rest.pop("eval_env", None)
        self.env_options = {name: rest.pop(name) for name in ENV_NAMES & rest.keys()}
        self.run = {name: rest.pop(name) for name in RUN_NAMES & rest.keys()}
        self.arguments = rest
        EnvSettings(**self.env_options), RunSettings(**self.run)

    def make_agent(self) -> Agent:
        arguments = dict(self.arguments)
        if ":" in str(arguments.get("model", "")):
            with seeded_torch(arguments.get("seed", 0)):
                arguments["model"] = resolve(arguments["model"])()
        return self.cls(*spaces_of(self.env, **self.env_options), **arguments)

    def train(self, **more: Any) -> training.TrainingResult:
        settings = {"eval_env": self.eval_env, **self.run, **self.env_options, **more}
        return training.train(self.make_agent(), self.env, **settings)

    def checked_config(self) -> dict[str, Any]:
        """The config.json that the run would have. Raises what training would raise before its first step."""
        agent = self.make_agent()
        run, options = training._settings(agent, self.env, {**self.run, **self.env_options}, None)
        if run.tensorboard:
            require_tensorboard()
        if self.eval_env is not None:
            spaces_of(self.eval_env, **self.env_options)
        agent.prepare(run.n_envs)
        return config_of(agent, self.env, run, options, agent.settings.seed, 1)
