import contextlib
import csv
import json
import os
import shutil
import signal
import time

import psutil
import pytest

import backtrail as bt
from backtrail.cli import main
from tests.toys import ROOT, python, start

QUICK = ["--hidden-size=8", "--n-envs=2", "--eval-episodes=2", "--no-progress"]


def cli(*arguments):
    main(list(map(str, arguments)))


def test_help_needs_no_torch():
    script = "from backtrail.cli import *; main(['-h']); main(['train', '-h']); print('torch' in sys.modules)"
    out = python("-c", script)
    assert "--planning.neighbours" in out and out.endswith("False\n")


def test_train_evaluate_plot_and_resume(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [
        "--recurrent",
        "--n-step",
        2,
        "--planner=TrajectoryPlanner",
        "--planning.neighbours=3",
        "--no-dueling",
        "--explorer=Boltzmann(2)",
        "--seed=4",
    ]
    cli("train", "eva", "CartPole-v1", "--steps=1e2", "--optimization.max-grad-norm=none", *flags, *QUICK)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["greedy", "stochastic", "Trained"]
    out = tmp_path / "runs/eva-CartPole-v1/seed-4"
    cli("train", "eva", "CartPole-v1", "--steps=140", "--seed=4", "--resume")
    agent = bt.load(out)
    assert (agent.t, agent.recurrent, agent.n_step, agent.planning.neighbours, agent.dueling) == (
        140,
        True,
        2,
        3,
        False,
    )
    assert agent.explorer == bt.explorers.Boltzmann(2) and agent.optimization.max_grad_norm is None
    capsys.readouterr()
    cli("evaluate", out, "--episodes=3", "--seed=5", "--epsilon=1", "--json")
    scores = json.loads(capsys.readouterr().out)
    assert (
        scores["greedy"]["returns"]
        == bt.evaluate(agent, "CartPole-v1", 3, seed=5).returns
        != scores["stochastic"]["returns"]
    )
    cli("plot", "runs", "--out=all.png", "--csv=all.csv")
    assert (tmp_path / "all.csv").read_text().startswith("label,run,steps,return,environment,point\neva,") and (
        tmp_path / "all.png"
    ).exists()


def test_the_users_environment_and_model_are_named_on_the_command_line_and_never_by_a_file(tmp_path, capsys):
    cli(
        "train",
        "reinforce",
        "tests.toys:cartpole",
        "--model=tests.toys:two_layers",
        "--steps=100",
        "--out",
        tmp_path,
        *QUICK,
    )
    with pytest.raises(SystemExit):
        cli("evaluate", tmp_path, "--model=tests.toys:two_layers")
    assert "--env tests.toys:cartpole" in capsys.readouterr().err
    cli("evaluate", tmp_path, "--model=tests.toys:two_layers", "--env=tests.toys:cartpole", "--best")
    assert "95% interval" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train eva PongNoFramskip-v4", "Did you mean PongNoFrameskip-v4"),
        ("train evaa pong", "Did you mean eva"),
        ("train dqn pong --gamma 2", "gamma must be"),
        ("train dqn pong --steps many", "steps must be a whole number"),
        ("train dqn pong --n-stepp 2", "--n-step"),
        ("train dqn Pendulum-v1", "continuous"),
        ("train reinforce pong --double", "--double does not apply"),
        ("train dqn pong --seeds 5", "--seeds 0-4 for 5, or --seed 5"),
        ("train dqn pong --seeds 4-0", "--seeds takes"),
        ("evaluate nowhere", "holds no saved agent"),
        ("evaluate nowhere --epsilon 3", "epsilon must be"),
        ("plot nowhere", "does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        cli(*arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and message in line and not list(tmp_path.iterdir())


def test_seeds_run_side_by_side_and_a_finished_one_is_skipped(tmp_path, capfd):
    arguments = ["train", "dqn", "CartPole-v1", "--steps=60", "--no-dueling", "--planning.key-size=none", *QUICK]
    cli(*arguments, "--seed=1", "--out", tmp_path / "seed-1")
    written = (tmp_path / "seed-1/final/model.pt").stat().st_mtime_ns
    cli(*arguments, "--seeds=0-1", "--out", tmp_path)
    assert (tmp_path / "seed-1/final/model.pt").stat().st_mtime_ns == written
    assert (bt.load(tmp_path / "seed-0").seed, bt.load(tmp_path / "seed-0").dueling) == (0, False)
    assert "seed 0: greedy" in capfd.readouterr().out


def test_ctrl_c_leaves_a_short_message_no_child_and_a_run_that_resumes(tmp_path):
    arguments = ["train", "dqn", "CartPole-v1", "--subprocess", "--out", tmp_path, *QUICK]
    process = start("-m", "backtrail", *arguments, "--steps=1000000")
    try:
        deadline = time.monotonic() + 120
        while not (tmp_path / "episodes.csv").exists() or (tmp_path / "episodes.csv").stat().st_size < 60:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        children = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        (line,) = process.communicate(timeout=60)[1].strip().splitlines()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    assert process.returncode == 130 and "--resume" in line
    assert len(children) >= 2 and not psutil.wait_procs(children, timeout=10)[1]
    steps = bt.load(tmp_path).t + 20
    cli(*arguments, "--resume", "--steps", steps)
    assert bt.load(tmp_path).t == steps


def test_a_folder_of_runs_is_evaluated_into_one_table(tmp_path, capsys):
    study, flags = shutil.copytree(ROOT / "tests/run/format-2/study", tmp_path / "s"), ["--episodes=3", "--seed=4"]
    runs = sorted(study.glob("*/seed-*"))
    shutil.copytree(runs[0], study / "tuning/arm/trial-0/seed-1000")
    cli("evaluate", runs[1], "--json", *flags)
    alone = json.loads(capsys.readouterr().out)
    (runs[3] / "config.json").write_text("damaged")
    with pytest.raises(SystemExit) as stop:
        cli("evaluate", study, "--csv", tmp_path / "all.csv", *flags)
    said, rows = capsys.readouterr(), list(csv.DictReader((tmp_path / "all.csv").open(encoding="utf-8-sig")))
    assert [study / row["Run"] for row in rows] == runs[:3] and all(row["Run"] in said.out for row in rows)
    assert [float(rows[1][policy.title()]) for policy in alone] == [result["mean"] for result in alone.values()]
    assert [int(row["Steps"]) for row in rows] == [bt.load(run).t for run in runs[:3]]
    assert stop.value.code == 1 and "rainbow-CartPole-v1/seed-1: " in said.err
