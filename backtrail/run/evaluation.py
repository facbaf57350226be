"""Scoring an agent."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from backtrail.agents.base import Agent
from backtrail.base.errors import UsageError
from backtrail.base.machine import usable_cores
from backtrail.base.seeding import derive_seed
from backtrail.base.spaces import ColourStack
from backtrail.envs.base import Envs
from backtrail.envs.make import is_instance, is_preprocessed, leaves_colour_open, open_envs, size_of
from backtrail.envs.normalisers import Normalisers
from backtrail.nn.seeding import device_of, seeded_torch
from backtrail.report.statistics import is_telling, mean_interval
from backtrail.report.text import significant
from backtrail.run.cpu import threads_for, torch_threads
from backtrail.run.pfrl_agents import fitted_to, is_batched, require_agent
from backtrail.run.player import Player
from backtrail.run.streams import SharedStreams
from backtrail.settings.env import EnvSettings
from backtrail.settings.run import EPISODE_CAP, EvalSettings

MOST_SIDE_BY_SIDE = 16


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Each episode's unclipped return and length. `cut` of them were stopped at `max_episode_steps`.

    A team's return is the sum over its agents, and `by_agent` has each one's returns. For an agent that plans,
    `planning_changed` is the share of steps at which planning changed the best action, and
    `returns_without_planning` are those of the same episodes played by its network alone.
    """

    returns: list[float]
    lengths: list[int]
    cut: int
    by_agent: dict[Any, list[float]] = dataclasses.field(default_factory=dict)
    planning_changed: float | None = None
    returns_without_planning: list[float] | None = None

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def mean_without_planning(self) -> float | None:
        return None if self.returns_without_planning is None else float(np.mean(self.returns_without_planning))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean, by Student's t. It is unbounded if all returns are alike."""
        ends = mean_interval(self.returns)
        return ends if is_telling(*ends) else (-math.inf, math.inf)

    def __str__(self) -> str:
        count, (low, high) = len(self.returns), self.interval
        text = f"{significant(self.mean)} over {count} episode{'s' * (count != 1)}"
        if math.isfinite(low):
            text += f" (95% interval {significant(low, spread=high - low)} to {significant(high, spread=high - low)})"
        if (unplanned := self.mean_without_planning) is not None:
            text += f"; {significant(unplanned)} without planning, which changed {self.planning_changed:.0%} of actions"
        return text + (f"; {self.cut} cut at the step cap" if self.cut else "")


def evaluate(
    agent: Any,
    env: Any,
    episodes: int = 10,
    policy: str | None = None,
    *,
    n_envs: int | None = None,
    seed: int = 0,
    explorer: Any = None,
    max_episode_steps: int = EPISODE_CAP,
    **env_options: Any,
) -> Evaluation:
    """Play so many whole `episodes` by the `agent`'s "greedy" or "stochastic" `policy`. Training is not affected.

    A stochastic Q-agent has ε = 0.01, or follows `explorer`. `env` and `env_options` are as in `make_env`. At most
    `n_envs` copies are open at once. `seed` is that of the episodes and of the policy's draws, and an episode is
    stopped after `max_episode_steps`.
    """
    require_agent(agent)
    if explorer is not None and policy == "greedy":
        raise UsageError("An explorer makes the policy stochastic. Pass policy='stochastic', or no explorer.")
    chosen: Any = policy or ("greedy" if explorer is None else "stochastic")
    settings = EvalSettings(
        episodes=episodes, policy=chosen, n_envs=n_envs, seed=seed, max_episode_steps=max_episode_steps
    )
    options = options_for(agent, env, EnvSettings(**env_options))
    with evaluation_envs(agent, env, settings, options) as envs, torch_threads(threads_for(agent)):
        fitted = fitted_to(agent, envs)
        with SharedStreams(envs).set_aside(seed), normalised_for(agent, envs):
            return play(fitted, envs, settings, explorer)


def normalised_for(agent: Any, envs: Envs) -> contextlib.AbstractContextManager[None]:
    """Hold the environments' normalising wrappers at the statistics that the agent was trained with."""
    normalisers, statistics = Normalisers(envs), getattr(agent, "env_statistics", {})
    if not statistics and getattr(agent, "t", 0) > 0 and normalisers.are_blank():
        raise UsageError(
            "This environment normalizes observations by running statistics, which are blank, and the agent has none "
            "from its training. Train with bt.train, which keeps them, or evaluate on the environment that it knows."
        )
    return normalisers.frozen_at(statistics)


def options_for(agent: Any, env: Any, options: EnvSettings) -> EnvSettings:
    """Unless told otherwise, a game stacks as many frames as the agent was made for, and in colour if it was."""
    if isinstance(agent, Agent) and agent.chose_colour and not (options.colour or leaves_colour_open(env, options)):
        agent.settle_for_grey(getattr(getattr(env, "single_observation_space", None), "shape", None))
    space = getattr(agent, "observation_space", None)
    shape: tuple[int, ...] = getattr(space, "shape", None) or ()
    if not is_preprocessed(env, options) or shape[1:] != (84, 84):
        return options
    fitting = (
        dict(frame_stack=space.frames, colour=True) if isinstance(space, ColourStack) else {"frame_stack": shape[0]}
    )
    return options.updated({name: value for name, value in fitting.items() if getattr(options, name) is None})


@contextlib.contextmanager
def evaluation_envs(agent: Any, env: Any, settings: EvalSettings, options: EnvSettings) -> Iterator[Envs]:
    rounds = -(-settings.episodes // (settings.n_envs or (MOST_SIDE_BY_SIDE if is_batched(agent) else 1)))
    n_envs = size_of(env) or -(-settings.episodes // rounds)  # no more than the last round needs
    with opened(env, n_envs, settings.seed, options, usable_cores(), may_rest=True) as envs:
        yield envs


@contextlib.contextmanager
def opened(
    env: Any, n_envs: int, seed: int, options: EnvSettings, threads: int, may_rest: bool = False
) -> Iterator[Envs]:
    """Environments that are closed afterwards, unless they are the caller's."""
    envs = open_envs(env, n_envs, seed, options, threads, may_rest)
    try:
        yield envs
    finally:
        if not is_instance(env):
            envs.close()


def play(
    agent: Any, envs: Envs, settings: EvalSettings, explorer: Any = None, check: Callable[[], None] | None = None
) -> Evaluation:
    """Episodes are played in rounds of one for each environment, and each is played to its end.

    So the episodes that count are chosen before they start. Taking the first to finish would favour short ones.
    `check` is called at every step, and may raise. If planning made a difference, they are played again without it.
    """
    result = unplanned = _play(agent, envs, settings, explorer, check)
    if result.planning_changed is None:
        return result
    if result.planning_changed or explorer is not None:
        with agent.without_planning():
            unplanned = _play(agent, envs, settings, explorer, check)
    if settings.policy == "greedy" and agent.loop.plans_in_evaluation:  # `export` goes by these
        agent.last_scores = dict(t=int(agent.loop.clock.t), mean=result.mean, without_planning=unplanned.mean)
    return dataclasses.replace(result, returns_without_planning=unplanned.returns)


def _play(
    agent: Any, envs: Envs, settings: EvalSettings, explorer: Any, check: Callable[[], None] | None
) -> Evaluation:
    player, lanes, seed = Player(envs), envs.num_envs, settings.seed
    returns, lengths = np.zeros((settings.episodes, player.returns.shape[1])), np.zeros(settings.episodes, np.int64)
    cut, changed, plans = 0, 0, bool(getattr(agent, "memory_weight", 0))
    for first in range(0, settings.episodes, lanes):
        episode = first + np.arange(lanes)
        playing = episode < settings.episodes
        player.reset([derive_seed(seed, "episode", int(index)) for index in episode])
        envs.rest(~playing)
        with (
            agent.eval_mode(settings.policy, explorer, derive_seed(seed, "round", first)),
            seeded_torch(seed, device_of(agent)),
        ):
            for step in range(1, settings.max_episode_steps + 1):
                at_cap = step == settings.max_episode_steps
                ended = player.step(agent.batch_act(player.obs, player.mask), agent, last=playing & (not at_cap))
                changed += int(agent.last_decision.changed[playing].sum()) if plans else 0
                done = playing & (ended | at_cap)
                returns[episode[done]], lengths[episode[done]] = player.returns[done], player.lengths[done]
                cut += int((done & (~ended | player.truncated & envs.truncation_is_a_cap)).sum())
                playing &= ~done
                if not playing.any():
                    break
                if ended.any():
                    player.reset(None, ended)
                    envs.rest(~playing)  # one game may stall for a hundred times as long as the others last
                if check is not None:
                    check()
    by_agent, share = dict(zip(envs.agent_names, returns.T.tolist())), changed / int(lengths.sum()) if plans else None
    return Evaluation(returns.sum(1).tolist(), lengths.tolist(), cut, by_agent, share)
