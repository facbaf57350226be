"""Runs that say what they are, and that can be repeated."""

import json
from pathlib import Path

import gymnasium
import pytest
import torch

import backtrail as bt
from backtrail.agents.dqn import VECTOR
from backtrail.cli import main
from backtrail.report.groups import distinct_runs, grouped
from backtrail.settings.fields import nested
from tests.toys import SMALL, Counter, train, weights

QUICK = "--hidden-size=8 --n-envs=2 --eval-episodes=1 --replay-start-size=16 --no-progress"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cli(text):
    main(["train", *text.split()])


def halved(step):
    return step.reward / 2


def config_of(run):
    return json.loads(Path(run, "config.json").read_text())


def test_a_config_repeats_its_run_exactly_though_it_was_extended_and_its_preset_has_changed(monkeypatch):
    agent = bt.agents.EVA(*bt.spaces_of("FrozenLake-v1"), **SMALL, seed=3, lr="Linear(0.01, 0)", head="Quantile(4)")
    options = dict(env_kwargs={"is_slippery": False}, wrappers=[gymnasium.wrappers.RecordEpisodeStatistics])
    for steps in (60, 120):
        train(agent, "FrozenLake-v1", steps, outdir="a", resume=True, seed=8, n_envs=2, label="mine", **options)
    monkeypatch.setitem(VECTOR, "gamma", 0.5)
    cli("--config a/config.json --out b")
    assert torch.equal(weights(bt.load("b")), weights(agent))
    assert Path("b/episodes.csv").read_text() == Path("a/episodes.csv").read_text()
    assert {**config_of("a"), "provenance": None} == {**config_of("b"), "provenance": None}
    cli("--config a --seed 5 --n-step 2 --steps 20")
    other = config_of("runs/eva-FrozenLake-v1/seed-5")
    assert (other["run"]["seed"], other["settings"]["n_step"], other["run_length"]) == (5, 2, 20)


def test_a_config_never_imports_the_users_code(capsys):
    own = "tests.toys:cartpole --model=tests.toys:two_layers --reward=tests.cli.test_config:halved"
    cli(f"dqn {own} --steps=40 --out=a {QUICK}")
    for count, missing in enumerate(("own environment", "own model", "own reward")):
        with pytest.raises(SystemExit):
            cli(f"dqn {' '.join(own.split()[:count])} --config=a --out=b")
        assert missing in capsys.readouterr().err and not Path("b").exists()
    cli(f"dqn {own} --config=a --out=b")
    assert torch.equal(*(torch.load(f"{run}/final/model.pt")["0.weight"] for run in "ab"))


def test_a_run_records_where_it_came_from_and_resuming_remembers_every_option(monkeypatch):
    monkeypatch.setattr("sys.argv", ["/bin/backtrail", "train", "a b"])
    cli(f"dqn CartPole-v1 --steps=20 --precision=fp32 --eval-env=CartPole-v0 --label=x --out=a {QUICK}")
    cli("--resume --steps=40 --out=a")
    config = config_of("a")
    assert config["provenance"]["command"] == "backtrail train 'a b'" and len(config["provenance"]["resumed"]) == 1
    assert config["provenance"]["hardware"]["cores"] >= 1 and config["versions"]["torch"]
    assert (bt.load("a").precision, config["eval_env"], config["run"]["label"]) == ("fp32", "CartPole-v0", "x")
    cli("--resume --label=y --out=a")
    assert config_of("a")["run"]["label"] == "y"


def test_the_users_own_environments_models_and_parts_make_arms_and_their_seeds_are_pooled():
    def linear(width):
        return torch.nn.Sequential(torch.nn.Linear(1, width), torch.nn.Linear(width, 2))

    arms = [(3, 4, 1), (4, 4, 1), (3, 5, 1), (3, 4, 2)]
    for seed, (length, width, scale) in enumerate([*arms, arms[0]]):
        env = lambda length=length: Counter(length)  # noqa: E731
        agent = bt.agents.DQN(
            *bt.spaces_of(env), model=linear(width), reward=lambda step, k=scale: k * step.reward, seed=seed
        )
        train(agent, env, 8, n_envs=1, outdir=str(seed))
    ((title, panel),) = grouped(distinct_runs(".")).items()
    assert title == "Counter" and [len(runs) for runs in panel.values()] == [2, 1, 1, 1]


@pytest.mark.parametrize("flag", ["--n-envs=1e12", "--eval-episodes=1e15", "--threads=1e6", "--seeds=0-10000000000"])
def test_what_cannot_fit_is_refused_at_once(flag):
    with pytest.raises(SystemExit) as stop:
        cli(f"dqn CartPole-v1 {flag}")
    assert stop.value.code == 2 and not list(Path().iterdir())


@pytest.mark.parametrize("name", ["planning.links", "planning.backups", "planning.buffer_size", "burn_in"])
@pytest.mark.parametrize("value", [10**9, 10**400], ids=["large", "beyond floats"])
def test_an_absurd_count_is_refused_by_name(name, value):
    with pytest.raises(bt.BacktrailError, match=f"{name.rpartition('.')[2]} must be .* at most"):
        bt.agents.EVA(*bt.spaces_of("CartPole-v1"), **nested({name: value}))
