"""Files that were damaged, edited or saved again are read whole, or refused by name."""

import json
import shutil

import pytest
import torch

import backtrail as bt
from backtrail.cli import main
from tests.toys import SMALL, train, weights


def run(out, steps, **settings):
    agent = bt.agents.DQN(*bt.spaces_of("CartPole-v1"), **SMALL)
    settings = dict(n_envs=2, eval_interval=100, eval_episodes=1, **settings)
    train(agent, "CartPole-v1", steps, outdir=out, resume=True, **settings)
    return agent


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    home = tmp_path_factory.mktemp("originals")
    run(home / "short", 200), run(home / "long", 300)
    return home


@pytest.fixture
def out(originals, tmp_path):
    return shutil.copytree(originals / "short", tmp_path / "run")


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


RESAVED = {
    "windows": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "german": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "unicode": lambda text: text.encode("utf-16"),
    "note": lambda text: f"My run\n{text}".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "rows of a run that was killed": lambda text: (text + "250,1.0,1\n26").replace("\n", "\r\n").encode(),
}


@pytest.mark.parametrize("form", RESAVED)
def test_a_log_that_was_saved_again_loses_no_row(form, out, originals):
    found = RESAVED[form]((out / "episodes.csv").read_text())
    (out / "episodes.csv").write_bytes(found)
    with pytest.warns(UserWarning, match="changed after the checkpoint"):
        run(out, 300)
    assert (out / "episodes.csv").read_bytes() == (originals / "long/episodes.csv").read_bytes()
    assert (out / "episodes.csv.1.bak").read_bytes() == found


def test_a_row_that_was_cut_is_joined_to_no_other(out, originals):
    *whole, last = (out / "episodes.csv").read_text().splitlines(keepends=True)
    (out / "episodes.csv").write_text("".join(whole) + last.rpartition(",")[0])
    (out / "scores.txt").write_text((out / "scores.txt").read_text().replace(".", ","))
    with pytest.warns(UserWarning):
        run(out, 300)
    assert (out / "episodes.csv").read_text() == (originals / "long/episodes.csv").read_text().replace(last, "")
    means = [
        [float(line.split("\t")[3]) for line in (side / "scores.txt").read_text().splitlines()[1:]]
        for side in (out, originals / "long")
    ]
    assert means[0] == means[1]


def test_a_log_without_its_header_is_refused_and_kept(out):
    rows = (out / "episodes.csv").read_text().partition("\n")[2]
    (out / "episodes.csv").write_text(rows)
    with pytest.raises(bt.BacktrailError, match=r"episodes\.csv is damaged"):
        run(out, 300)
    assert (out / "episodes.csv").read_text() == rows


@pytest.mark.parametrize(
    "change",
    [
        *(lambda config, key=key: config.pop(key) for key in ("run", "settings", "given", "model", "preset", "env")),
        lambda config: config["run"].pop("seed"),
        lambda config: config["run"].update(n_envs=4),
        lambda config: config["run"].update(steps="many"),
        lambda config: config["settings"].update(hidden_size=32),
        lambda config: config["settings"].update(gamma=0.5),
        lambda config: config["settings"].update(gama=0.5),
        lambda config: config["settings"].update(planning=3),
        lambda config: config["env_options"].update(flicker=0.5),
        lambda config: config["parts"].update(head="Quantile(8)"),
        lambda config: config.update(observation_space={}),
    ],
)
def test_an_edited_config_is_refused_by_name(change, out, capsys):
    edit(out / "config.json", change)
    with pytest.raises(SystemExit):
        main(["train", "dqn", "CartPole-v1", "--resume", "--steps=300", f"--out={out}"])
    assert "config.json" in capsys.readouterr().err and bt.load(out / "final").t == 200


def test_a_runs_length_may_be_edited(out):
    edit(out / "config.json", lambda config: config["run"].update(steps=220))
    main(["train", "--resume", f"--out={out}"])
    assert bt.load(out).t == 220


@pytest.mark.parametrize("name", ["model.pt", "target_model.pt", "optimizer.pt"])
def test_damaged_weights_are_refused_and_resuming_writes_them_again(name, out):
    expected, path = weights(bt.load(out)), out / "final" / name
    data = bytearray(path.read_bytes())
    state = torch.load(path)
    tensor = state["state"][0]["exp_avg"] if "state" in state else next(iter(state.values()))
    data[data.index(tensor.numpy().tobytes()) + 5] ^= 1
    path.write_bytes(data)
    with pytest.raises(bt.BacktrailError, match=f"{name} is damaged"):
        bt.load(out)
    run(out, 200)
    assert torch.equal(weights(bt.load(out)), expected)


@pytest.mark.parametrize("key", ["settings", "action_space", "model", "agent"])
def test_an_edited_description_is_refused_by_name(key, out):
    edit(out / "final/agent.json", lambda described: described.pop(key))
    with pytest.raises(bt.BacktrailError, match=r"agent\.json"):
        bt.load(out)


def test_the_newest_state_of_a_run_that_is_being_extended_is_loaded(out):
    def stop(envs, agent, t):
        if t >= 250:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(out, 300, hooks=[stop])
    assert (bt.load(out).t, bt.load(out / "final").t) == (250, 200)
    (max(out.glob("checkpoint/0*")) / "manifest.json").write_text("")
    with pytest.warns(UserWarning, match="damaged"):
        assert bt.load(out).t == 200
