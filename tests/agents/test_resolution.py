"""Where settings come from, and starting from another agent's weights."""

import json

import pytest
import torch
from gymnasium import spaces

import backtrail as bt
from backtrail.cli import main
from backtrail.nn.torsos import pixel_inputs
from tests.toys import SMALL, Catcher, train, weights

CARTPOLE = bt.spaces_of("CartPole-v1")


@pytest.mark.parametrize("env", ["CartPole-v1", "pong"])
@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (bt.agents.CategoricalDQN, dict(head=bt.parts.Categorical())),
        (bt.agents.QRDQN, dict(head="Quantile")),
        (bt.agents.RecurrentDQN, dict(double=True, recurrent=True)),
        (bt.agents.EVA, dict(planner="auto")),
    ],
)
def test_a_named_agent_is_dqn_with_its_defaults(cls, arguments, env):
    named, plain = cls(*(both := bt.spaces_of(env))), bt.agents.DQN(*both, **arguments)
    same = ("settings", "parts", "model", "explorer")
    assert [named.description()[key] for key in same] == [plain.description()[key] for key in same]


def test_a_dry_run_prints_each_setting_with_its_origin_and_writes_nothing(tmp_path, capsys):
    main(
        [
            "train",
            "eva",
            "CartPole-v1",
            "--dry-run",
            "--planner=TrajectoryPlanner",
            "--steps=50",
            f"--out={tmp_path}/run",
        ]
    )
    rows = {name: rest for name, *rest in (line.split(None, 2) for line in capsys.readouterr().out.splitlines())}
    assert rows["memory_weight"] == ["0.4", "with a planner"]
    assert [rows[name][1] for name in ("steps", "dueling", "gamma")] == ["given", "quick vector", "default"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("cls", [bt.agents.DQN, bt.agents.REINFORCE])
def test_a_torso_is_taken_with_its_background_and_without_its_clock(cls, tmp_path):
    train(old := bt.agents.DQN(*bt.spaces_of(Catcher), **SMALL), Catcher, 40, n_envs=2, outdir=tmp_path)
    new = cls(old.observation_space, spaces.Discrete(5), hidden_size=16, seed=1, model=old.model_given)
    head = new.model.head.weight.clone()
    new.init_from(tmp_path, freeze=True)
    assert all(map(torch.equal, new.model.torso.parameters(), old.model.torso.parameters()))
    assert not any(p.requires_grad for p in new.model.torso.parameters()) and torch.equal(new.model.head.weight, head)
    theirs, ours = (pixel_inputs(agent.network)[0] for agent in (old, new))
    assert new.t == 0 and ours.calibrated and torch.equal(ours.background, theirs.background)


def test_whole_weights_are_taken_or_refused_with_nothing_changed():
    train(old := bt.agents.DQN(*CARTPOLE, **SMALL), "CartPole-v1", 40)
    new, wider = bt.agents.DQN(*CARTPOLE, **SMALL, seed=1), bt.agents.DQN(*CARTPOLE)
    for agent, arguments, cause in [
        (wider, {}, "does not fit"),
        (new, {"freeze": True}, "nothing to"),
        (old, {}, "trained"),
    ]:
        before = weights(agent)
        with pytest.raises(ValueError, match=cause):
            agent.init_from(old, **arguments)
        assert torch.equal(weights(agent), before)
    new.init_from(old)
    assert torch.equal(weights(new), weights(old))
    assert torch.equal(new.target_model.head.weight, old.model.head.weight)


def test_the_command_starts_from_a_run_records_that_and_resumes(tmp_path):
    flags = ["--hidden-size=16", "--replay-start-size=16", "--eval-interval=none", "--no-progress"]
    main(["train", "dqn", "CartPole-v1", "--steps=40", f"--out={tmp_path}/old", *flags])
    taken = [f"--init-from={tmp_path}/old", "--init-only=torso", "--init-freeze"]
    main(["train", "c51", "CartPole-v1", "--steps=40", f"--out={tmp_path}/new", *taken, *flags])
    main(["train", "--steps=80", f"--out={tmp_path}/new", "--resume", "--no-progress"])
    old, new = (bt.load(tmp_path / name) for name in ("old", "new"))
    assert all(map(torch.equal, new.model.torso.parameters(), old.model.torso.parameters())) and new.t == 80
    assert json.loads((tmp_path / "new/config.json").read_text())["init_from"]["only"] == "torso"


def test_advantage_learning_needs_returns_of_several_steps_outside_atari():
    found = [bt.agents.DQN(*CARTPOLE, **more).advantage_learning for more in ({}, {"n_step": 8}, {"n_step": 1})]
    assert found == [0.9, 0.9, 0] and bt.agents.DQN(*bt.spaces_of("pong"), n_step=1).advantage_learning == 0.9
