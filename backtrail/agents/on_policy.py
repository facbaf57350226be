"""How REINFORCE, A2C and PPO are put together on the on-policy loop."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.agents import building
from backtrail.agents.arguments import Model
from backtrail.agents.base import Agent
from backtrail.base.actions import ActionLayout
from backtrail.base.checks import require_fit
from backtrail.base.errors import UsageError
from backtrail.base.observations import ObservationLayout
from backtrail.base.seeding import derive_seed
from backtrail.explorers import Boltzmann, Greedy
from backtrail.learners.actor_critic import ActorCriticLearner, Critic
from backtrail.learners.gradient_step import OwnScheduler
from backtrail.learners.optimizers import OwnOptimizer
from backtrail.learners.policy import PolicyExtras, PolicyLearner
from backtrail.loops.codec import Codec
from backtrail.loops.on_policy import OnPolicyLoop
from backtrail.loops.parts import Parts
from backtrail.loops.policy_actor import PolicyActor, PolicyReader
from backtrail.loops.rollout import Rollout
from backtrail.nn.branches import Branches
from backtrail.nn.heads import LinearHead
from backtrail.nn.initialization import initialize
from backtrail.nn.network import ComposedNetwork, Network
from backtrail.nn.seeding import SeededWeights
from backtrail.nn.torsos import BuiltinTorso
from backtrail.settings.policy import A2cSettings
from backtrail.settings.resolution import (
    ATARI_RULES,
    Resolved,
    Table,
    Task,
    own_model_tables,
    resolve,
)

PAPER_MODELS = {"screen": "nature", "grid": "small", "vector": "tanh", "table": "tanh"}


def first_tables(preset: str, task: Task) -> list[Table]:
    """Atari's rules, and the network."""
    if preset == "paper":
        return [*[ATARI_RULES] * task.is_atari, Table(preset, {"model": PAPER_MODELS[task.family]})]
    return [ATARI_RULES, Table("quick atari", {"model": "pooled"})] * task.is_atari


def resolve_actor_critic(
    kind: type[A2cSettings], presets: Mapping[str, Any], agent: Table, preset: str, task: Task, given: Mapping[str, Any]
) -> Resolved:
    is_recurrent = task.model_has_state or given.get("recurrent") is True
    kinds = (f"recurrent {task.family}", task.family, "recurrent") if is_recurrent else (task.family,)
    name = next((f"{preset} {kind}" for kind in kinds if f"{preset} {kind}" in presets), preset)
    tables = [*first_tables(preset, task), Table(name, presets[name]), agent]
    for table in own_model_tables(task, given):  # the critic's head is ours, so it can learn in any units
        tables.append(Table(table.name, {key: x for key, x in table.values.items() if key != "normalize_returns"}))
    if is_recurrent and preset == "quick" and task.family != "screen" and task.own_model != "network":
        tables.append(Table(name, {"end_to_end": True, "sequence_length": 2048}))
    if task.family in ("vector", "table") and task.own_model != "torso" and not is_recurrent:
        tables.append(Table(name, {"separate_critic": True}))
    tables += [Table("with continuous actions", presets.get(f"{preset} continuous", {"beta": 0.0}))] * task.continuous
    return resolve(kind, tables, given)


class OnPolicyAgent(Agent):
    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        preset: str = "quick",
        model: Model | None = None,
        optimizer: OwnOptimizer = None,
        lr_scheduler: OwnScheduler = None,
        **settings: object,
    ) -> None:
        arguments = dict(model=model, optimizer=optimizer, lr_scheduler=lr_scheduler, **settings)
        super().__init__(observation_space, action_space, preset, arguments)


def build_on_policy(
    plan: building.Blueprint,
    agent: str,
    learner: type[PolicyLearner],
    make_extras: Callable[[Network, ObservationLayout, int], PolicyExtras],
    make_rollout: Callable[[int, int], Rollout],
) -> OnPolicyLoop:
    """`make_extras` also gets the number of spreads to learn: 0 for discrete actions, or if the network has its own."""
    settings = plan.settings
    actions = ActionLayout(plan.action_space, settings.joint_actions, settings.unbounded_from)
    if "explorer" in plan.choices:
        raise UsageError(f"{agent} explores by sampling its policy. Leave explorer out, and see beta.")
    codec, parts = Codec(building.layout_for(plan), actions), Parts(plan.parts(), settings.seed)
    layout, size, reader = codec.layout, codec.size, PolicyReader(codec)
    network = building.build_network(
        plan, layout, lambda width, _: LinearHead(width, size), reader, previous_actions=size if actions.is_index else 0
    )
    with SeededWeights(derive_seed(settings.seed, "baseline")):
        extras = make_extras(network, layout, 0 if reader.has_spread else len(actions.numbers)).to(plan.device)
        extras.branches = Branches(actions).to(plan.device) if actions.in_parts else None
        if isinstance(network, ComposedNetwork):
            initialize(network, settings.initialization, settings.small_outputs)
        initialize(extras, settings.initialization, small_outputs=False)
    basics = building.learner_basics(plan, building.context_of(plan, network, parts), parts, extras.parameters())
    augmentation = building.augmentation_of(parts, layout, network, settings.optimization.fast_paths)
    return OnPolicyLoop(
        settings=settings,
        clock=plan.clock,
        codec=codec,
        parts=parts,
        learner=learner(*basics, extras, settings, augmentation, parts.streams["learner"]),
        make_actor=functools.partial(PolicyActor, network, plan.device, extras=extras, continuous=codec.continuous),
        explorers=dict(training=Boltzmann(), stochastic=Boltzmann(), greedy=Greedy()),
        make_rollout=make_rollout,
    )


def build_actor_critic(agent: str, learner: type[ActorCriticLearner], plan: building.Blueprint) -> OnPolicyLoop:
    settings = plan.settings
    context = settings.sequence_length if settings.recurrent and settings.end_to_end else 0
    make_rollout = functools.partial(Rollout, steps=settings.update_interval, context=context)
    loop = build_on_policy(plan, agent, learner, functools.partial(_critic, plan), make_rollout)
    row = sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in loop.codec.layout.leaves) + 64
    require_fit(plan.settings.update_interval * row, "A rollout", "Lower update_interval.")
    return loop


def _critic(plan: building.Blueprint, network: Network, layout: ObservationLayout, spreads: int) -> Critic:
    settings = plan.settings
    if not settings.separate_critic:
        return Critic(network, None, spreads, settings.first_std)
    if layout.has_images or network.state_size:
        raise UsageError("With images or recurrence, the critic shares the policy's torso. Leave separate_critic out.")
    torso = BuiltinTorso(layout, "tanh" if plan.choices["model"] == "tanh" else "small", settings.hidden_size)
    return Critic(network, torso, spreads, settings.first_std)
