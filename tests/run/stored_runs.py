"""The runs in tests/run/format-*: how each was made, and what is recorded of it. Only public names are used."""

import json
from collections.abc import Mapping
from pathlib import Path

import gymnasium
import numpy as np
import torch

import backtrail as bt
from tests.run import stored_code
from tests.toys import statistic, two_layers, weights

STORED = Path(__file__).parent
RECIPES = {
    f"{file.parent.name}/{name}": recipe
    for file in sorted(STORED.glob("format-*/recipes.json"))
    for name, recipe in json.loads(file.read_text()).items()
}
LANES = 2  # of the recorded observations


def own_parts(recipe):
    if recipe.get("own_auxiliary"):
        return {"auxiliary": [stored_code.RewardModel()]}
    if recipe.get("own_torso"):
        return {"model": stored_code.torso()}
    return {"model": two_layers()} if recipe.get("own_model") else {}


def own_hooks(recipe):
    return [stored_code.StepCounter()] if recipe.get("own_hook") else []


def new_agent(recipe, **settings):
    """What the script that began the run makes."""
    both = bt.spaces_of(recipe["env"], **recipe.get("env_options", {}))
    return getattr(bt.agents, recipe["agent"])(*both, **upgraded(recipe["settings"]), **own_parts(recipe), **settings)


def upgraded(settings):
    """The changelog's step for a script that chose its planner in `planning`."""
    if "planning" not in settings:
        return settings
    planning = dict(settings["planning"])
    planner = "GraphPlanner" if planning.pop("method", None) == "graph" else "TrajectoryPlanner"
    return settings | {"planner": planner, "planning": planning}


def load(recipe, path):
    """The precision is the machine's unless given, and the runs were made in fp32."""
    return bt.load(path, precision="fp32", **own_parts(recipe))


def batch_space(agent):
    space = agent.observation_space
    single = gymnasium.spaces.Dict(dict(space)) if isinstance(space, Mapping) else space
    return gymnasium.vector.utils.batch_space(single, LANES)


def numbers(nested):
    """Every number in nested dicts, lists, arrays and tensors, in one row."""
    if isinstance(nested, Mapping):
        return numbers([nested[key] for key in sorted(nested, key=str)])
    if isinstance(nested, list | tuple):
        return np.concatenate([np.zeros(0), *map(numbers, nested)])
    return np.asarray(nested.detach() if isinstance(nested, torch.Tensor) else nested, float).ravel()


def digest(nested):
    """How many numbers there are, their total size, and 40 of them."""
    row = numbers(nested)
    return np.array([len(row), np.abs(row).sum(), *row[:: len(row) // 40 + 1]])


def behaviour(agent, observations):
    """What the agent makes of a sequence of flattened batches, as one episode in each lane."""
    actions, values, going_on = [], [], np.zeros(LANES, bool)
    is_team = isinstance(agent, bt.agents.QMIX | bt.agents.MADDPG)
    reward = dict.fromkeys(agent.action_space, np.ones(LANES)) if is_team else np.ones(LANES)
    with agent.eval_mode():
        for row in observations:
            obs = gymnasium.spaces.unflatten(batch_space(agent), row)
            actions.append(agent.batch_act(obs))
            if not isinstance(agent, bt.agents.MADDPG):
                values.append(numbers([agent.last_decision.network_values, agent.last_decision.values]))
            agent.batch_observe(obs, reward, going_on, going_on)
    return {"actions": numbers(actions), "values": numbers(values)}


def contents(agent):
    """What a saved agent holds."""
    return {
        "counters": np.array([agent.t, statistic(agent, "n_updates")]),
        "weights": digest(weights(agent)),
        "optimizer": digest(agent.optimizer.state_dict()["state"]),
    }


def replay_contents(agent):
    """What only a checkpoint holds."""
    if not hasattr(agent, "replay"):
        return {}
    if isinstance(agent, bt.agents.QMIX | bt.agents.MADDPG):
        batch = agent.replay.batch(agent.replay.starts())
        fields = {"observations": batch.observations(slice(None)), "actions": batch.action, "rewards": batch.reward}
    else:
        episodes = agent.replay.episodes()
        names = ("observations", "actions", "rewards", "terminations")
        fields = {name: [episode[name] for episode in episodes] for name in names}
    return {"replay size": np.array(len(agent.replay))} | {f"replay {name}": digest(x) for name, x in fields.items()}
