"""The weights and states that earlier formats saved, in today's form. settings/migrations.py has their settings."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backtrail.base.state import in_memory
from backtrail.loops.base import Loop
from backtrail.nn.device import to_host
from backtrail.nn.sizes import Readings, RewardSizes
from backtrail.nn.units import Scaling, Standardiser, Units
from backtrail.planning.graph_planner import GraphPlanner
from backtrail.planning.trials import NETWORK, PLAN, Scores

_TEAM_STATISTICS = {
    5: ("loss", "grad_norm", "td_error_abs", "q_taken_mean", "target_mean"),
    6: ("critic_loss", "actor_loss", "model_loss", "grad_norm", "q_taken_mean", "target_mean"),
}


def with_units(files: dict[str, Any], loop: Loop) -> dict[str, Any]:
    """A saved agent's weights by file, with their units in today's form."""
    units = loop.network.units
    if "units" in loop.saved_modules():
        return files | {"units": upgraded_units(files.get("units", {}), units)}
    return {name: _with_own_units(x, units) if name in ("model", "target_model") else x for name, x in files.items()}


def _with_own_units(weights: Mapping[str, Any], units: Units) -> dict[str, Any]:
    if not units.state_dict():
        return dict(weights)
    saved, rest = split_units(weights)
    return rest | {f"units.{key}": x for key, x in upgraded_units(saved, units).items()}


def split_units(weights: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state of a network's units, and the rest of its state."""
    units = {key.removeprefix("units."): x for key, x in weights.items() if key.startswith("units.")}
    return units, {key: x for key, x in weights.items() if not key.startswith("units.")}


def upgraded_units(saved: Mapping[str, Any], units: Units) -> dict[str, Any]:
    """Format 3 clipped its inputs, gave an image one range, and kept only means, deviations and root mean squares.

    Weights that were trained without units, as PFRL's and formats 1 and 2 are, get units that change nothing, for good.
    """
    found = dict(saved)
    for name, scaling in units.named_modules():
        if isinstance(scaling, Scaling) and f"{name}.tail" not in found:
            usual = dict(mean=0.0, gain=1.0, count=math.inf, limit=math.inf)
            old = {key: torch.as_tensor(found.pop(f"{name}.{key}", x)) for key, x in usual.items()}
            found |= {f"{name}.{key}": x for key, x in _upgraded_scaling(old, scaling).items()}
    if units.scales_returns and "reward_sizes._extra_state" not in found:
        scale, count = found.setdefault("rewards", torch.tensor([1.0, math.inf])).tolist()
        (sizes := RewardSizes()).add(np.array([scale]), times=count if count < math.inf else 0)
        found["reward_sizes._extra_state"] = sizes.get_extra_state()
    return found


def _upgraded_scaling(old: dict[str, Tensor], scaling: Scaling) -> dict[str, Tensor]:
    shape = old["mean"].shape or scaling.mean.shape
    found = old | {key: old[key].expand(shape) for key in ("mean", "gain")} | {"tail": torch.tensor(0.0)}
    if not isinstance(scaling, Standardiser):
        return found
    columns = found.pop("count").expand(shape), found["mean"], found["gain"]
    count, mean, gain = (to_host(x).ravel().astype(np.float64) for x in columns)
    readings = Readings(len(count))
    readings.assume(count, mean, np.divide(scaling.unit, gain, out=np.zeros_like(gain), where=gain > 0))
    return found | {"remainder": torch.zeros(shape), "readings._extra_state": readings.get_extra_state()}


def upgraded_state(state: dict[str, Any], clips_rewards: bool, loop: Loop) -> dict[str, Any]:
    """An agent's `state_dict`, of any format."""
    state = _from_format_1(state, clips_rewards) if "_network" in state else state
    networks = [name for name in ("network", "target_network") if name in state]
    state = state | {name: _with_own_units(state[name], loop.network.units) for name in networks}
    state = state if "frozen" in state else _before_format_3(state)
    return _with_planner_as_part(state, loop) if "notes" in state else state


def _before_format_3(state: dict[str, Any]) -> dict[str, Any]:
    found = {"env_statistics": {}, "parts": {}, "frozen": [], **state, "clock": {**state["clock"], "run_start": 0}}
    if "rollout" in state:
        return found | {"updated_at": state["clock"]["steps"]}
    learner = {"learner": {"rng": state["learner_rng"]}} if state["learner_rng"] else {}
    return found | {
        "replay": {**state["replay"], "waiting": [], "waited": 0},
        "parts": state["parts"] | learner,
        "notes": {name: state[name] for name in ("planner",) if name in state},
        "units": {"measured": None, "due": 0},
    }


def _with_planner_as_part(state: dict[str, Any], loop: Loop) -> dict[str, Any]:
    """Up to format 3, the graph planner's state lay apart from the parts', and its trials were rows of one array."""
    old, planner = state["notes"].get("planner") or {}, getattr(loop, "planner", None)
    if "graph" not in old or not isinstance(planner, GraphPlanner):
        return state
    new = planner.state_dict()
    steps = dict(steps=max(old["rows_added"], 1), next_tidied=old.get("next_measured", 0))
    new["inner"] |= {name: old[name] for name in ("graph", "repeats", "offline_steps")} | steps
    new["inner"]["has_reward_scale"] = bool(state["network"].get("units.rewards", [1, 0])[1])
    if lanes := state["replay"]["lanes"]:
        columns = state["replay"]["store"]["columns"]
        columns["route_id"] = np.zeros(columns["state_key"].shape, np.int64)
    new["record"] |= dict(way=np.zeros(lanes, np.int64), length=np.zeros(lanes, np.int64), score=np.zeros(lanes))
    if record := in_memory(old.get("record")):
        new["record"] |= {name: record[name] for name in ("way", "score", "length", "owed", "steps")}
        new["record"]["verdict"] = bool(record["plan_leads"])
        for name, way in (("network", NETWORK), ("plan", PLAN)):
            new["record"][name] = dict(zip(Scores.state_fields, [*record["sums"][way], record["scored_at"][way]]))
    return state | {"parts": state["parts"] | {"planner/0": {"name": "GraphPlanner", "state": new | {"slots": None}}}}


def _from_format_1(state: dict[str, Any], clips_rewards: bool) -> dict[str, Any]:
    """Its keys were the names of private attributes."""
    actor = state["_actor"] and {**state["_actor"], "plans": state["_actor"]["planner"]}
    if actor and "_noise" in actor["explorer"]:
        actor["explorer"] = {"noise": actor["explorer"]["_noise"], **actor["explorer"]}
    found = {
        "n_envs": state["lanes"],
        "clock": {"steps": state["t"], "offline_steps": 0, "run_length": None},
        "network": state["_network"],
        "gradient_step": state["_stepper"],
        "actor": actor,
    }
    if "_rollout" in state:
        own = {key: state[f"_{key}"] for key in ("extras", "rollout", "expected")}
        return {**found, **own, "statistics": {name: [value] for name, value in state["_statistics"].items()}}
    if "_replay" in state:
        replay = state["_replay"] and {**state["_replay"], "lost_raw_rewards": clips_rewards}
        statistics = dict(
            average_loss=state["_losses"], average_q=state["_q_means"], planning_changed_action=state["_changes"]
        )
    else:
        replay, recent = state["_store"] and _team_replay(state), state["_recent"]
        statistics = dict(zip(_TEAM_STATISTICS[len(recent[0])], zip(*recent))) if recent else {}
    return {
        **found,
        "target_network": state["_target"],
        "replay": _upgraded_replay(replay, state["lanes"]) if replay else {"lanes": 0},
        "learning": state["_learning"],
        "target_updates": state["_syncs"],
        "statistics": statistics,
        "parts": {},
        "learner_rng": None,
    }


def _team_replay(state: dict[str, Any]) -> dict[str, Any]:
    columns = state["_store"]["columns"]
    store = {**state["_store"], "columns": {"state": columns["state"], "illegal": ~np.asarray(columns["legal"])}}
    return {"store": store, "windows": state["_windows"], "sampler": state["_sampler"], "masked": True}


def _upgraded_replay(replay: dict[str, Any], lanes: int) -> dict[str, Any]:
    """Format 1 kept neither raw rewards nor true terminations. A terminal step that ends an episode counts as one."""
    store = replay["store"]
    goes_on = np.roll(np.asarray(store["acted"]), -lanes)
    goes_on[(store["newest"] - lanes)[store["open"]] % len(goes_on)] = True
    store = {**store, "raw_reward": store["reward"], "terminated": np.asarray(store["terminal"]) & ~goes_on}
    sampler = {{"_floor": "oldest", "_frontier": "frontier"}.get(key, key): x for key, x in replay["sampler"].items()}
    return {**replay, "lanes": lanes, "store": store, "sampler": sampler}
