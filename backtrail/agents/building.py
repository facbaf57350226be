"""From an agent's arguments to its settings, its observation layout and its network."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from gymnasium import spaces
from torch import nn

from backtrail.base.errors import UsageError, did_you_mean
from backtrail.base.observations import ObservationLayout
from backtrail.base.seeding import derive_seed
from backtrail.compat.pfrl import PfrlExplorer, PfrlRecurrentNetwork, PlainNetwork, is_pfrl_recurrent
from backtrail.explorers import Explorer
from backtrail.explorers.text import parse
from backtrail.nn.cores import Core
from backtrail.nn.custom import Torso, UserSequenceNetwork, UserTorso
from backtrail.nn.dense import DenseChain, Features, chain_of
from backtrail.nn.device import seeded_torch, use_bf16
from backtrail.nn.heads import DuelingHead, LinearHead
from backtrail.nn.network import ComposedNetwork, Network
from backtrail.nn.torsos import SMALL_FRAME, SMALL_FROM, BuiltinTorso, width_of_images
from backtrail.settings.common import MODELS, PRESETS, AgentSettings, Family

S = TypeVar("S", bound=AgentSettings)


def family_of(space: spaces.Space) -> Family:
    layout = ObservationLayout(space)
    if all(leaf.kind == "category" for leaf in layout.leaves):
        return "table"
    width = width_of_images(layout)
    return "screen" if width >= SMALL_FROM else "grid" if width else "vector"


def require_choice(name: str, value: Any, choices: Iterable[str], otherwise: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise UsageError(
            f"{name} must be one of {listed}{otherwise}, not {value!r}.{did_you_mean(str(value), choices)}"
        )


def require_preset(preset: str) -> None:
    require_choice("preset", preset, PRESETS)


def layered(settings: S, layers: Iterable[Mapping[str, Any]]) -> tuple[S, dict[str, Any]]:
    """The settings after each layer in turn, and the last `model` and `explorer` that the layers name."""
    parts: dict[str, Any] = {"model": "small"}
    for layer in layers:
        parts |= {key: copy.copy(layer[key]) for key in ("model", "explorer") if key in layer}
        settings = settings.updated({key: value for key, value in layer.items() if key not in ("model", "explorer")})
    return settings, parts


def implied_by(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the user's whole network fixes. Asking for the opposite is refused."""
    if not isinstance(model, nn.Module):
        return {}
    has_state = is_pfrl_recurrent(model) or getattr(model, "state_size", 0) > 0
    if given.get("recurrent", has_state) != has_state:
        fix = "Leave recurrent out." if has_state else "Pass model=bt.nn.Torso(module), or give it a state_size."
        raise UsageError(f"recurrent={not has_state}, but your model has {'a' if has_state else 'no'} state. {fix}")
    if given.get("dueling"):
        raise UsageError("dueling=True cannot change your own whole network. Pass model=bt.nn.Torso(module).")
    return {"recurrent": has_state}


def as_explorer(explorer: Any, continuous: bool | None = False) -> Explorer:
    """`continuous` is None where either kind will do."""
    if isinstance(explorer, str):
        explorer = parse(explorer)
    if not isinstance(explorer, Explorer):
        if isinstance(explorer, type) or not hasattr(explorer, "select_action"):
            raise UsageError(f"explorer must be an instance from bt.explorers or pfrl.explorers, not {explorer!r}.")
        explorer = PfrlExplorer(explorer)
    if continuous not in (None, explorer.continuous):
        kind, example = ("continuous", "AdditiveGaussian") if continuous else ("discrete", "ConstantEpsilonGreedy")
        raise UsageError(f"{type(explorer).__name__} cannot explore {kind} actions. Use {example}, for one.")
    return explorer


def layout_for(space: spaces.Space, model: Any) -> ObservationLayout:
    if isinstance(model, nn.Module | Torso):
        return ObservationLayout(space, for_builtin=False)
    require_choice("model", model, MODELS, " or a torch.nn.Module")
    if model == "small":
        return ObservationLayout(space, frame_size=SMALL_FRAME, resize_from=SMALL_FROM)
    layout = ObservationLayout(space, frame_size=84, resize_from=0 if model == "nature" else 85)
    if not layout.has_images:
        raise UsageError(f"model={model!r} reads images, but the observations are {space}. Leave model out.")
    return layout


def build_network(
    layout: ObservationLayout,
    model: Any,
    n_outputs: int,
    settings: AgentSettings,
    device: torch.device,
    *,
    dueling: bool = False,
    previous_actions: int = 0,
    skip: bool = True,
) -> Network:
    """`previous_actions` is the number of actions that a recurrent core reads the last of, or 0 for none."""
    network: Network
    with seeded_torch(derive_seed(settings.seed, "weights")):
        if isinstance(model, nn.Module):
            adapter = UserSequenceNetwork if hasattr(model, "state_size") else PlainNetwork
            network = (PfrlRecurrentNetwork if is_pfrl_recurrent(model) else adapter)(model.cpu(), layout, n_outputs)
        else:
            own = isinstance(model, Torso)
            torso = UserTorso(model.module.cpu(), layout) if own else BuiltinTorso(layout, model, settings.hidden_size)
            core = Core(settings.core, torso.size, previous_actions, skip) if settings.recurrent else None
            head = (DuelingHead if dueling else LinearHead)(torso.size, n_outputs)
            # cuDNN differentiates a recurrent layer only in training mode.
            network = ComposedNetwork(torso, torso.size, core, head, has_modes=own or settings.recurrent)
    builtin = isinstance(model, str)
    if builtin and layout.has_images:
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.bf16 = use_bf16(settings.precision, device, worthwhile=builtin and width_of_images(layout) >= SMALL_FROM)
    network.to(device).train()
    if settings.optimization.fast_paths and not (settings.optimization.compile or network.bf16 or network.state_size):
        network.dense = _dense_chain(network, layout, model)
    return network


def _dense_chain(network: Any, layout: ObservationLayout, model: Any) -> DenseChain | None:
    layers = None
    if isinstance(model, str) and not layout.has_images:
        layers = chain_of(nn.Sequential(network.torso.dense, network.head))
    elif isinstance(model, nn.Module) and isinstance(layout.space, spaces.Box) and len(layout.space.shape) == 1:
        layers = chain_of(model)
    return DenseChain(network.model, layers, Features(layout.leaves)) if layers and DenseChain.suits(layers) else None
