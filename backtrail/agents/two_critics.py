"""What SAC and TD3 share: how their presets are chosen, how they are built, and what they are from outside."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import nn

from backtrail.agents import building
from backtrail.agents.arguments import Model, as_explorer
from backtrail.agents.off_policy import OffPolicyAgent
from backtrail.base.actions import ActionLayout
from backtrail.base.errors import UsageError
from backtrail.base.seeding import derive_seed
from backtrail.envs.normalisers import reward_unit
from backtrail.explorers import AdditiveGaussian, Explorer, Greedy
from backtrail.learners.critics import CriticLearner
from backtrail.learners.gradient_step import GradientStep, OwnScheduler
from backtrail.learners.optimizers import OwnOptimizer
from backtrail.loops.codec import Codec
from backtrail.loops.off_policy import OffPolicyLoop
from backtrail.loops.parts import Parts
from backtrail.loops.squashed_actor import SquashedActor
from backtrail.nn.branches import Branches
from backtrail.nn.critics import BatchNorm, Critics, CriticsInParts, perceptron
from backtrail.nn.device import to_host, upload
from backtrail.nn.heads import start_as_published
from backtrail.nn.initialization import initialize
from backtrail.nn.seeding import SeededWeights
from backtrail.settings.resolution import (
    ATARI_RULES,
    ON_A_TAPE,
    Table,
    Task,
    is_prioritized,
    name_of,
    own_model_tables,
)

USUAL_WIDTH = 256
EVERY_PRESET = {
    "loss": "squared",
    "update_interval": 1,
    "target_update_interval": 1,
    "optimization.epsilon": 1e-8,
    "optimization.max_grad_norm": None,  # one norm over all the losses would let the critics' errors slow the policy
}
RECURRENT = ON_A_TAPE | {"tape_length": 256, "minibatch_size": 2, "hidden_size": 64, "update_interval": 2}
RECURRENT_SCREEN = {"sequence_length": 8, "burn_in": 4, "minibatch_size": 16, "update_interval": 16}
IMAGES = {"lr": 3e-4, "minibatch_size": 64, "update_interval": 4, "target_update_interval": 4, "n_step": 3}


def tables_for(
    values: Mapping[str, Any], agent: Table, preset: str, task: Task, given: Mapping[str, Any]
) -> list[Table]:
    """`values` are those of the agent's `preset`."""
    if task.own_model == "network":
        raise UsageError(
            f"{agent.name.upper()} has a policy and two critics, so one module cannot be its whole network. Pass "
            "model=bt.nn.Torso(module), and all three read its features."
        )
    tables = [*[ATARI_RULES] * task.is_atari, Table(preset, {**EVERY_PRESET, **values})]
    if task.family in ("vector", "table"):
        tables.append(Table("vector", {"replay_capacity": 1_000_000}))
    elif preset != "paper":
        tables.append(Table("quick images", IMAGES))
    elif task.family == "screen":
        tables.append(Table("paper screen", {"model": "nature"}))
    if given.get("recurrent") is True:
        tables.append(Table("recurrent", RECURRENT_SCREEN if task.family == "screen" else RECURRENT))
    if preset == "paper" and not task.is_atari and task.family == "screen":  # a million would not fit in memory
        tables.append(Table("paper screen", {"replay_capacity": 100_000}))
    if preset == "paper" and values.get("first_hidden_size") and "hidden_size" in given:
        tables.append(Table("with hidden_size", {"first_hidden_size": None}))
    if name_of(sampler := given.get("sampler")) not in ("none", "MissingPart"):
        prioritized = is_prioritized(sampler)
        if given.get("prioritized", prioritized) != prioritized:
            raise UsageError(f"prioritized={not prioritized} and your sampler disagree. Leave prioritized out.")
        tables.append(Table("with this sampler", {"prioritized": prioritized}))
    return [*tables, agent, *own_model_tables(task, given)]


def codec_for(plan: building.Blueprint, agent: str, takes_discrete: bool) -> Codec:
    actions = ActionLayout(space := plan.action_space, plan.settings.joint_actions if takes_discrete else 0)
    if actions.choices and not takes_discrete:
        other = "PPO" if len(actions.numbers) else "DQN"
        raise UsageError(f"{agent} needs Box actions, not {space}. Use SAC or {other}.")
    codec = Codec(building.layout_for(plan), actions)
    if not actions.bounded.all():
        raise UsageError(
            f"{agent} squashes actions to their bounds, and {space} lacks some. Give the space finite bounds (take "
            "off any ClipAction wrapper), or use PPO."
        )
    return codec


def build_loop(
    plan: building.Blueprint,
    codec: Codec,
    learner: type[CriticLearner],
    outputs: int,
    stochastic: Explorer,
    **modules: nn.Module,
) -> OffPolicyLoop:
    """The policy has so many `outputs`, and `stochastic` draws from it. `modules` become part of the network."""
    settings, parts = plan.settings, Parts(plan.parts(), plan.settings.seed)
    network = _network(plan, codec, outputs, modules)
    context = building.context_of(plan, network, parts)
    basics = building.learner_basics(plan, context, parts)
    augmentation = building.augmentation_of(parts, codec.layout, network, settings.optimization.fast_paths)
    is_warming_up = functools.partial(_is_warming_up, settings.replay_start_size, basics[1])
    training = as_explorer(plan.choices["explorer"], codec.continuous) if "explorer" in plan.choices else stochastic
    numbers = codec.actions.numbers.shape
    if isinstance(training, AdditiveGaussian) and np.shape(training.scale) not in ((), (1,), numbers):
        raise UsageError(
            f"The explorer's scale must be one number, or a flat list of {numbers[0]}: one for each dimension."
        )
    return OffPolicyLoop(
        settings=settings,
        clock=plan.clock,
        codec=codec,
        parts=parts,
        learner=learner(*basics, settings, augmentation, parts.streams["learner"]),
        make_actor=functools.partial(SquashedActor, network, plan.device, codec=codec, is_warming_up=is_warming_up),
        explorers=dict(training=training, stochastic=stochastic, greedy=Greedy()),
        replay=building.episodic_replay(plan, network, codec, parts),
        sampler=building.sampler_of(parts, context),
    )


def _network(plan: building.Blueprint, codec: Codec, outputs: int, modules: dict[str, nn.Module]) -> Any:
    """On vectors the built-in torso has no layers, so that the policy and the critics share nothing.

    Where those have one hidden layer each, it takes the place of the Nature network's own.
    """
    settings, model, last = plan.settings, plan.choices["model"], plan.settings.hidden_size or USUAL_WIDTH
    widths = [last] if settings.first_hidden_size == 0 else [settings.first_hidden_size or last, last]
    is_bare = not codec.layout.has_images and isinstance(model, str) and not settings.recurrent
    if model == "tanh":
        raise UsageError("On vectors this agent has no torso, and its own layers use ReLU. Leave model out.")
    if is_bare and settings.precision == "bf16":
        raise UsageError("Only a torso runs in bf16, and on vectors this agent has none. Leave precision out.")
    has_batch_norm = getattr(settings, "batch_norm", False)
    network: Any = building.build_network(
        plan,
        codec.layout,
        make_head=lambda size, _: perceptron(size, widths, outputs, nn.LayerNorm if has_batch_norm else None),
        read=lambda output, _: output,
        previous_actions=codec.size if codec.actions.is_index else 0,
        bare_features=is_bare or (model == "nature" and len(widths) == 1 and not settings.recurrent),
    )
    inputs, values = (network.embedding_size + codec.size, 1) if codec.continuous else (network.embedding_size, outputs)
    kind: Any = Critics
    network.branches = None
    if (actions := codec.actions).in_parts:
        network.branches = Branches(actions).to(plan.device)
        inputs, values = network.embedding_size + len(actions.numbers), 1 + actions.places.size
        kind = functools.partial(CriticsInParts, network.branches)
    norm: Any = BatchNorm if has_batch_norm else nn.LayerNorm if settings.layer_norm else None
    with SeededWeights(derive_seed(settings.seed, "critics")):
        critics = kind(perceptron(inputs, widths, values, norm) for _ in range(2))
        if not settings.small_outputs:
            start_as_published(critics)
        for module in (network, *critics):
            initialize(module, settings.initialization, settings.small_outputs)
    for name, module in dict(critics=critics, **modules).items():
        network.add_module(name, module.to(plan.device))
    network.squashes = not actions.is_index
    return network


def _is_warming_up(replay_start_size: int, gradient_step: GradientStep, t: int) -> bool:
    return t < replay_start_size and not gradient_step.count


class TwoCriticAgent(OffPolicyAgent):
    learner: CriticLearner

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        preset: str = "quick",
        model: Model | None = None,
        explorer: object = None,
        optimizer: OwnOptimizer = None,
        lr_scheduler: OwnScheduler = None,
        **settings: object,
    ) -> None:
        arguments = dict(model=model, explorer=explorer, optimizer=optimizer, lr_scheduler=lr_scheduler, **settings)
        super().__init__(observation_space, action_space, preset, arguments)

    @torch.no_grad()
    def critic_values(self, batch_obs: object, actions: ArrayLike) -> np.ndarray:
        """Both critics' values [2, B] of the environment's `actions` at `batch_obs`, in reward units.

        A recurrent agent uses its current states if it is acting in B environments, and otherwise starts afresh.
        """
        obs, taken = (
            self.loop.codec.seen(batch_obs, None, self.t).obs,
            self.actions.from_env(actions, check_boxes=False),
        )
        if len(taken) != len(obs[0]):
            raise UsageError(f"There are {len(taken)} actions for {len(obs[0])} observations. Give one for each.")
        embedding = upload(self._onlooker(len(taken)).look(obs)[1], self.device)
        if self.network.squashes:
            q = to_host(self.learner.network.critics(embedding, upload(taken, self.device)))
        else:
            q = to_host(self.learner.network.critics(embedding))[:, np.arange(len(taken)), taken]
        return q * self.network.units.reward_scale * reward_unit(self)
