"""From an agent's arguments to its settings, its observation layout and its network."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from gymnasium import spaces
from torch import nn

from backtrail import explorers
from backtrail.base.errors import UsageError, did_you_mean
from backtrail.base.observations import ObservationLayout, ReadAs
from backtrail.base.seeding import derive_seed
from backtrail.base.text import parse
from backtrail.compat.pfrl import PfrlExplorer, PfrlRecurrentNetwork, PlainNetwork, is_pfrl_recurrent
from backtrail.explorers import Explorer
from backtrail.nn.cores import Core
from backtrail.nn.custom import Reader, Torso, UserSequenceNetwork, UserTorso
from backtrail.nn.dense import dense_chain
from backtrail.nn.device import use_bf16
from backtrail.nn.heads import made_noisy
from backtrail.nn.network import ComposedNetwork, Network
from backtrail.nn.noise import Noise
from backtrail.nn.seeding import SeededWeights
from backtrail.nn.torsos import SMALL_FRAME, SMALL_FROM, BuiltinTorso, use_fast_paths, width_of_images
from backtrail.settings.common import MODELS, PARTS, AgentSettings, Family

S = TypeVar("S", bound=AgentSettings)
Model = str | nn.Module | Torso
NOT_SETTINGS = ("model", "explorer", "optimizer", "lr_scheduler", *PARTS)


def family_of(space: spaces.Space, read_as: ReadAs) -> Family:
    layout = ObservationLayout(space, read_as=read_as)
    if all(leaf.kind == "category" for leaf in layout.leaves):
        return "table"
    width = width_of_images(layout)
    return "screen" if width >= SMALL_FROM else "grid" if width else "vector"


def require_choice(name: str, value: object, choices: Iterable[str], otherwise: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise UsageError(
            f"{name} must be one of {listed}{otherwise}, not {value!r}.{did_you_mean(str(value), choices)}"
        )


def settings_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in NOT_SETTINGS}


def layered(settings: S, layers: Iterable[Mapping[str, Any]]) -> tuple[S, dict[str, Any]]:
    """The settings after each layer in turn, and the last model, explorer and parts that the layers name."""
    parts: dict[str, Any] = {"model": "small"}
    for layer in layers:
        parts |= {key: copy.copy(layer[key]) for key in NOT_SETTINGS if key in layer}
        settings = settings.updated(settings_in(layer))
    return settings, parts


def implied_by(model: Model | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user's whole network fixes. Asking for the opposite is refused."""
    if not isinstance(model, nn.Module):
        return {}
    has_state = is_pfrl_recurrent(model) or getattr(model, "state_size", 0) > 0
    if given.get("recurrent", has_state) != has_state:
        fix = "Leave recurrent out." if has_state else "Pass model=bt.nn.Torso(module), or give it a state_size."
        raise UsageError(f"recurrent={not has_state}, but your model has {'a' if has_state else 'no'} state. {fix}")
    for name in ("dueling", "noisy"):
        if given.get(name):
            raise UsageError(f"{name}=True cannot change your own whole network. Pass model=bt.nn.Torso(module).")
    return {"recurrent": has_state}


def as_explorer(explorer: object, continuous: bool | None = False) -> Explorer:
    """`continuous` is None where either kind will do."""
    if isinstance(explorer, str):
        explorer = parse(explorer, explorers.BUILT_IN, "explorer")
    if not isinstance(explorer, Explorer):
        if isinstance(explorer, type) or not hasattr(explorer, "select_action"):
            raise UsageError(f"explorer must be an instance from bt.explorers or pfrl.explorers, not {explorer!r}.")
        explorer = PfrlExplorer(explorer)
    if continuous not in (None, explorer.continuous):
        kind, example = ("continuous", "AdditiveGaussian") if continuous else ("discrete", "ConstantEpsilonGreedy")
        raise UsageError(f"{type(explorer).__name__} cannot explore {kind} actions. Use {example}, for one.")
    return explorer


def layout_for(space: spaces.Space, model: Model, read_as: ReadAs) -> ObservationLayout:
    if isinstance(model, nn.Module | Torso):
        return ObservationLayout(space, for_builtin=False, read_as=read_as)
    require_choice("model", model, MODELS, " or a torch.nn.Module")
    if model in ("small", "pooled"):
        layout = ObservationLayout(space, frame_size=SMALL_FRAME, resize_from=SMALL_FROM, read_as=read_as)
        if model == "pooled" and width_of_images(layout) < SMALL_FROM:
            raise UsageError(f"model='pooled' reads images from {SMALL_FROM} pixels, not {space}. Leave model out.")
        return layout
    layout = ObservationLayout(space, frame_size=84, resize_from=0 if model == "nature" else 85, read_as=read_as)
    if not layout.has_images:
        raise UsageError(f"model={model!r} reads images, but the observations are {space}. Leave model out.")
    return layout


def build_network(
    layout: ObservationLayout,
    model: Model,
    settings: AgentSettings,
    device: torch.device,
    make_head: Callable[[int, Noise], nn.Module],
    read: Reader,
    *,
    previous_actions: int = 0,
    skip: bool = True,
    noisy_sigma: float | None = None,
    bare_features: bool = False,
) -> Network:
    """`make_head` ends a built-in network or the user's torso, and `read` reads the user's whole network.

    `previous_actions` is the number of actions that a recurrent core reads the last of, or 0 for none. With
    `bare_features`, a built-in torso ends with its convolutions.
    """
    network: Network
    with SeededWeights(derive_seed(settings.seed, "weights")):
        if isinstance(model, nn.Module):
            adapter = UserSequenceNetwork if hasattr(model, "state_size") else PlainNetwork
            network = (PfrlRecurrentNetwork if is_pfrl_recurrent(model) else adapter)(model.cpu(), layout, read)
        else:
            torso: UserTorso | BuiltinTorso
            if isinstance(model, Torso):
                torso = UserTorso(model.module.cpu(), layout)
            else:
                torso = BuiltinTorso(layout, model, settings.hidden_size)
                if bare_features:
                    torso.size, torso.dense = torso.dense[0].in_features, nn.Sequential()  # type: ignore[assignment]
            core = Core(settings.core, torso.size, previous_actions, skip) if settings.recurrent else None
            # cuDNN differentiates a recurrent layer only in training mode.
            has_modes = isinstance(model, Torso) or settings.recurrent
            network = ComposedNetwork(torso, torso.size, core, lambda noise: make_head(torso.size, noise), has_modes)
            if noisy_sigma is not None:
                network.head = made_noisy(network.head, noisy_sigma, network.noise)
                if isinstance(torso, BuiltinTorso):
                    made_noisy(torso.dense, noisy_sigma, network.noise)
    builtin = isinstance(model, str)
    if builtin and layout.has_images:
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.bf16 = use_bf16(settings.precision, device, worthwhile=builtin and width_of_images(layout) >= SMALL_FROM)
    network.to(device).train()
    if settings.optimization.fast_paths:
        use_fast_paths(network)
    return network


def use_dense_path(network: Network, layout: ObservationLayout, settings: AgentSettings) -> None:
    """Let a small dense network run in NumPy. Its output must be plain action values, logits or means."""
    optimization = settings.optimization
    if not optimization.fast_paths or optimization.compile or network.bf16 or network.state_size:
        return
    if isinstance(network, ComposedNetwork):
        if isinstance(network.torso, BuiltinTorso) and not layout.has_images:
            network.dense = dense_chain(network, nn.Sequential(network.torso.dense, network.head), layout.leaves)
    elif isinstance(layout.space, spaces.Box) and len(layout.space.shape) == 1:
        network.dense = dense_chain(network.model, network.model, layout.leaves)
