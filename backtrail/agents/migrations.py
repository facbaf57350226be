"""What earlier formats saved, in today's form. Nothing else in the package knows of them."""

from typing import Any

import numpy as np

from backtrail.base.text import OWN
from backtrail.settings.common import AgentSettings, ReplaySettings
from backtrail.settings.fields import merged
from backtrail.settings.q import QSettings

_TEAM_STATISTICS = {
    5: ("loss", "grad_norm", "td_error_abs", "q_taken_mean", "target_mean"),
    6: ("critic_loss", "actor_loss", "model_loss", "grad_norm", "q_taken_mean", "target_mean"),
}


def upgraded_description(saved: dict[str, Any], blank: AgentSettings) -> dict[str, Any]:
    """A config.json or agent.json with nothing left for today's presets to decide.

    A setting that it lacks takes its value in `blank`, the dataclass's default. So that default must be what the
    releases before the setting did, for good.
    """
    parts: dict[str, Any] = {}
    if isinstance(blank, ReplaySettings):
        parts = dict(sampler="none", auxiliary=[], periodic=[], reward="none", columns=[])
    if isinstance(blank, QSettings):
        parts |= dict(head="Scalar()", target="NStep()", augment=[])
    own = {name: OWN if name in saved.get("given", ()) else "none" for name in ("optimizer", "lr_scheduler")}
    return {
        **saved,
        "settings": merged(blank.as_json(), saved["settings"]),
        "parts": parts | own | saved.get("parts", {}),
    }


def upgraded_state(state: dict[str, Any], clips_rewards: bool) -> dict[str, Any]:
    """An agent's `state_dict`. Format 1's keys were the names of private attributes."""
    if "_network" not in state:
        return state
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
