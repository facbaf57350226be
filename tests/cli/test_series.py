"""Sweeps from greedy to random, and snapshots."""

import csv
import json
import math

import pytest
import torch

import backtrail as bt
from backtrail.cli import main
from backtrail.run.snapshots import evaluate_snapshots
from backtrail.run.sweeps import sweep
from tests.toys import SMALL, Counter, train, weights


class Choice(Counter):
    """Action 1 pays 1."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action), *rest


def dqn(env="CartPole-v1", **settings):
    return bt.agents.DQN(*bt.spaces_of(env), **settings)


@pytest.mark.parametrize(
    ("over", "expected"),
    [("epsilon", {0: 1, 0.4: 0.8, 1: 0.5}), ("temperature", {0: 1, 2: 1 / (1 + math.exp(-0.5)), math.inf: 0.5})],
)
def test_a_sweep_gives_the_scores_that_its_policies_must_have(over, expected, tmp_path):
    model, env = torch.nn.Linear(1, 2), lambda: Choice(100)
    model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([0.0, 1.0])})
    results = sweep(dqn(env, model=model), env, over, reversed(expected), csv=tmp_path / "a.csv", episodes=48)
    assert {value: result.mean / 100 for value, result in results.items()} == pytest.approx(expected, abs=0.03)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [(float(row[over]), float(row["mean"])) for row in rows] == [(x, results[x].mean) for x in expected]


def test_snapshots_are_the_agent_as_it_was_and_make_a_curve(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = dict(n_envs=2, max_episode_steps=9, label="mine")
    train(agent := dqn(**SMALL), "CartPole-v1", 100, outdir="a", snapshot_interval=40, **settings)
    train(earlier := dqn(**SMALL), "CartPole-v1", 80, **settings)
    assert torch.equal(weights(bt.load("a/snapshots/80")), weights(earlier))
    assert torch.equal(weights(bt.load("a/snapshots/100")), weights(agent))
    main(["evaluate", "a", "--snapshots", "--episodes=2", "--json", "--csv=a.csv"])
    scores = json.loads(capsys.readouterr().out)
    expected = bt.evaluate(earlier, "CartPole-v1", 2, max_episode_steps=9)
    assert list(scores) == ["40", "80", "100"] and scores["80"]["returns"] == expected.returns
    assert evaluate_snapshots("a", episodes=2)[80] == expected
    assert list(bt.plot("a.csv").axes[0].lines[0].get_ydata()) == [score["mean"] for score in scores.values()]
    main(["evaluate", "a/snapshots/80", "--sweep=epsilon=0,1", "--episodes=2"])
    assert str(expected) in capsys.readouterr().out.splitlines()[0]
    assert (tmp_path / "sweep.png").exists() and (tmp_path / "snapshots.png").exists()
    for flags in ("--sweep=epsilon --csv=a/scores.txt", "--sweep=epsilon=2", "--sweep=eps", "--out=x.png"):
        with pytest.raises(SystemExit, match="2"):
            main(["evaluate", "a", *flags.split()])
