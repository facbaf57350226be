"""Writes the runs of recipes.json, and what Backtrail 0.1.0 (commit 1be0847) itself makes of them. From the root:

    git archive --prefix=released/ 1be0847 backtrail | tar -x -C /tmp
    PYTHONPATH=/tmp/released:. python tests/run/format-1/make.py

Nothing that exists is written again. The runs' environments, some in tests/toys.py, must stay as they are.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import backtrail as bt
from backtrail.run import checkpoints
from backtrail.settings import q
from tests.toys import statistic, two_layers, weights

HERE = Path(__file__).parent
SAMPLES = 400  # of the weights, evenly spread
OTHER_PRESET = dict(
    explorer=bt.explorers.LinearDecayEpsilonGreedy(0.9, 0.2, 150),
    lr=4e-3,
    gamma=0.9,
    dueling=False,
    n_step=2,
    optimization=dict(final_lr_ratio=0.5, lr_decay_steps=170),
)


class Crash(Exception):
    pass


def own_parts(recipe):
    torch.manual_seed(0)
    return {"model": two_layers()} if recipe.get("own_model") else {}


def train(recipe, out, steps, hooks=()):
    both = bt.spaces_of(recipe["env"], **recipe.get("env_options", {}))
    agent = getattr(bt.agents, recipe["agent"])(*both, **recipe["settings"], **own_parts(recipe))
    settings = {**recipe["run"], **recipe.get("env_options", {})}
    bt.train(agent, recipe["env"], steps, outdir=out, resume=True, hooks=hooks, progress=False, **settings)
    return agent


def write(recipe, out):
    """`ending` says how the run is left at step `stored_at`."""

    def stop(envs, agent, t):
        if t >= recipe["stored_at"]:
            raise {"interrupted": KeyboardInterrupt, "crashed": Crash}[recipe["ending"]]

    if recipe["ending"] in ("interrupted", "crashed"):
        with contextlib.suppress(KeyboardInterrupt, Crash):
            train(recipe, out, recipe["steps"], [stop])
    else:
        if recipe["ending"] == "extended":
            train(recipe, out, recipe["stored_at"] // 2)
        train(recipe, out, recipe["stored_at"])
    (out / ".lock").unlink(missing_ok=True)
    (out / "curve.png").unlink(missing_ok=True)  # never read, and larger than the rest


def sampled_weights(agent):
    values = weights(agent).numpy()
    return values[np.linspace(0, len(values) - 1, SAMPLES).astype(int)]


def summary(agent):
    return {"t": agent.t, "updates": statistic(agent, "n_updates")}


def record(name, recipe):
    out = HERE / name
    agent = bt.load(out, **own_parts(recipe))
    played = bt.evaluate(agent, recipe["env"], 2, max_episode_steps=30, **recipe.get("env_options", {}))
    expected = {"stored": summary(agent), "returns": played.returns, "lengths": played.lengths}
    arrays = {"stored": sampled_weights(agent)}
    if recipe.get("also_saved"):
        agent.save(HERE / "saved" / name)
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(out, Path(scratch, name))
        agent = train(recipe, copy, recipe["steps"])
        expected["resumed"] = summary(agent)
        expected["episodes"] = (copy / "episodes.csv").read_text()
    (HERE / "expected").mkdir(exist_ok=True)
    (HERE / "expected" / f"{name}.json").write_text(json.dumps(expected, indent=1) + "\n")
    np.savez(HERE / "expected" / f"{name}.npz", **arrays, resumed=sampled_weights(agent))


if __name__ == "__main__":
    assert Path(bt.__file__).parent.parent.name == "released", "Run this with the released code, as shown above."
    for name, recipe in json.loads((HERE / "recipes.json").read_text()).items():
        # A real Atari run keeps its frames in chunks, which a tiny one has only if chunks are tiny too.
        with (
            mock.patch.object(checkpoints, "CHUNK_BYTES", 1 << 16),
            mock.patch.dict(q._QUICK["vector"], OTHER_PRESET if recipe.get("other_preset") else {}),
        ):
            if not (HERE / name).exists():
                write(recipe, HERE / name)
            if not (HERE / "expected" / f"{name}.json").exists():
                record(name, recipe)
