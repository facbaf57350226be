"""How much each of a recurrent agent's decisions depends on each earlier observation."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from backtrail.agents.base import Agent
from backtrail.base.errors import UsageError
from backtrail.base.seeding import derive_seed
from backtrail.nn.device import to_host, upload
from backtrail.nn.network import ComposedNetwork
from backtrail.run.evaluation import evaluation_envs, normalised_for, options_for
from backtrail.run.pfrl_agents import fitted_to
from backtrail.run.player import Player
from backtrail.settings.run import EnvSettings, EvalSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_DECISIONS = 200  # each takes a backward pass


def plot_memory(
    agent: Any, env: Any, out: str | os.PathLike | None = None, *, steps: int = 2000, seed: int = 0, **env_options: Any
) -> "Figure":
    """What a recurrent `agent` remembers in one greedy episode of `env`, or in its first `steps`.

    One panel shows how much each decision depends on each earlier observation, and the other does so for the last
    decision. `seed` is the episode's, and `env_options` are as in `make_env`. `out` saves the figure.
    """
    from backtrail.report.memory import draw_dependence  # matplotlib is slow to import
    from backtrail.report.style import require_format

    require_format(out)
    settings = EvalSettings(episodes=1, seed=seed, max_episode_steps=steps)
    return draw_dependence(*dependence(agent, env, settings, EnvSettings(**env_options)), out)


def dependence(agent: Any, env: Any, settings: EvalSettings, options: EnvSettings) -> tuple[np.ndarray, np.ndarray]:
    """The steps of D decisions, and each one's dependence on each step's observation, [D, T].

    That is the first-order change in the decision, if the observation's features were the episode's mean ones.
    """
    network = agent.network if isinstance(agent, Agent) else None
    if not isinstance(network, ComposedNetwork) or network.core is None:
        raise UsageError(
            "plot_memory needs a single agent with recurrent=True. Its core may be your own, but not its whole network."
        )
    *obs, action, reward = (upload(x, agent.device) for x in _played(agent, env, settings, options))
    network.set_training(False)
    with torch.inference_mode(False), torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
        features = network.torso(network.units(tuple(obs))).detach()[:, None].requires_grad_()
        state = torch.zeros(1, network.state_size, device=agent.device)
        embedding, _ = network.core(features, state, (action[:, None], network.units.scaled(reward)[:, None]))
        decision = _decisions(agent, network.head(embedding)[:, 0])
        times = np.linspace(0, len(decision) - 1, min(len(decision), MOST_DECISIONS)).round().astype(int)
        unusual = (features - features.mean(0)).detach()
        slopes = (torch.autograd.grad(decision[t], features, retain_graph=True)[0] for t in times)
        return times, np.stack([to_host((slope * unusual).sum((1, 2)).abs()) for slope in slopes])


def _played(agent: Any, env: Any, settings: EvalSettings, options: EnvSettings) -> list[np.ndarray]:
    """Each step's stored observation, and then the action and reward before it."""
    rows = []
    with evaluation_envs(agent, env, settings, options_for(agent, env, options)) as envs:
        player = Player(envs)
        fitted_to(agent, envs)
        with agent.eval_mode(), normalised_for(agent, envs):
            player.reset([derive_seed(settings.seed, "episode", lane) for lane in range(envs.num_envs)])
            for _ in range(settings.max_episode_steps):
                action, actor = agent.batch_act(player.obs, player.mask), agent.actor_in_use
                obs = agent.loop.codec.seen(player.obs, player.mask, agent.t).obs
                rows.append([np.array(x[0]) for x in (*obs, actor.last_action, actor.last_reward)])
                if player.step(action, agent)[0]:
                    break
    return [np.stack(column) for column in zip(*rows)]


def _decisions(agent: Any, output: torch.Tensor) -> torch.Tensor:
    """[T]: how strongly the agent prefers what it prefers. Raising all actions' values alike decides nothing."""
    actions = agent.actions
    scores = agent.valuation.q(output) if hasattr(agent, "valuation") else output
    choices = [scores[:, places[exists].tolist()] for places, exists in zip(actions.places, actions.exists)]
    preferences = [x - x.mean(1, keepdim=True) for x in choices]
    return torch.cat([*preferences, scores[:, actions.numbers.tolist()]], 1).norm(dim=1)
