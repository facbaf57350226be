"""The scripts in examples/extending change the algorithm from outside."""

import ast
import functools
import re
import runpy
import types

import pytest
import torch

from backtrail.base.group import Group
from backtrail.storage.checkpoints import Checkpoints
from tests.toys import ROOT, train, weights

# The least score with the change, and the most without it.
SCORES = {
    "attention_core": (0.9, 0.5),
    "cql": (-13, -50),
    "demonstrations": (1, 0),
    "self_predictive": (0.95, 0.85),
    "expected_sarsa": (0.25, 0.1),
    "recent_sampler": (1, 0),
    "count_bonus": (5, 0),
    "recycle_dormant": (1, 0.7),
    "bootstrapped": (1, 0),
    "replay_ratio": (0.85, 0.8),
    "transfer": (0.9, 0.88),
    "episodic_control": (1, 0),
}
FOLDER = ROOT / "examples/extending"


@functools.cache
def example(name):
    return types.SimpleNamespace(**runpy.run_path(FOLDER / f"{name}.py"))


def test_each_is_short_and_uses_public_names_only():
    assert {path.stem for path in FOLDER.glob("*.py")} == set(SCORES)
    for path in FOLDER.glob("*.py"):
        nodes = list(ast.walk(ast.parse(source := path.read_text(encoding="utf-8"))))
        assert len(source.splitlines()) <= 85
        assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)]
        assert not [node for node in nodes if isinstance(node, ast.ImportFrom) and "backtrail" in node.module]


@pytest.mark.parametrize("name", SCORES)
def test_it_learns_a_task_that_needs_it(name, seed):
    script, (least, most) = example(name), SCORES[name]
    assert script.score(script.make_agent(seed)) >= least
    assert script.score(script.make_agent(seed, changed=False)) <= most


@pytest.mark.parametrize("name", SCORES)
def test_it_resumes_bit_identically(name, tmp_path):
    script = example(name)
    whole, first, second = (script.make_agent() for _ in range(3))
    before = weights(whole)
    if hasattr(script, "make_env"):
        steps = min(script.STEPS, 880)
        train(whole, script.make_env, steps)
        train(first, script.make_env, steps * 2 // 3, outdir=tmp_path)
        train(second, script.make_env, steps, outdir=tmp_path, resume=True)
    else:
        whole.learn(40)
        first.learn(25)
        Checkpoints(tmp_path, Group()).save(first.state_dict())
        second.load_state_dict(Checkpoints(tmp_path, Group()).load())
        second.learn(15)
    assert torch.equal(weights(second), weights(whole)) and not torch.equal(weights(whole), before)
    assert second.get_statistics() == whole.get_statistics()
