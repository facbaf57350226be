import errno
import os
import shutil
import signal
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.agents.dqn import VECTOR
from backtrail.storage import checkpoints, folder
from tests.marks import thorough
from tests.team_toys import SMALL as TEAM
from tests.team_toys import MoveAndSpeak, Uneven
from tests.toys import SMALL, Counter, Masked, Sampled, Target, statistic, train, weights


class Crash(Exception):
    pass


def crash_at(step):
    def hook(envs, agent, t):
        if t >= step:
            raise Crash

    return [hook]


def dqn(env="CartPole-v1", **settings):
    return bt.agents.DQN(*bt.spaces_of(env), **{**SMALL, **settings})


def with_dropout(env):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
    return dqn(env, model=model, lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9))


def run(out, steps=300, agent=None, **settings):
    settings = {"n_envs": 2, "checkpoint_interval": 100, "resume": True, **settings}
    train(agent := agent or dqn(), "CartPole-v1", steps, outdir=out, **settings)
    return agent


def contents(path):
    return {
        file: (file.read_bytes(), file.stat().st_mtime_ns)
        for file in path.rglob("*")
        if file.is_file() and file.name != ".lock"
    }


def scores(path):
    return [line.split("\t")[:2] + line.split("\t")[3:] for line in (path / "scores.txt").read_text().splitlines()]


def recurrent_eva(env):
    settings = dict(SMALL, replay_capacity=150, sequence_length=4, burn_in=2, target_update_interval=30)
    return bt.agents.EVA(*bt.spaces_of(env), recurrent=True, prioritized=True, **settings)


def reinforce(env):
    return bt.agents.REINFORCE(*bt.spaces_of(env), recurrent=True, hidden_size=8, episodes_per_update=2)


def recurrent_ppo(env):
    settings = dict(hidden_size=8, update_interval=64, minibatch_size=32, epochs=2, sequence_length=4)
    return bt.agents.PPO(*bt.spaces_of(env), recurrent=True, **settings)


def recurrent_maddpg(env):
    explorer = "AdditiveOU()" if env is MoveAndSpeak else None
    return bt.agents.MADDPG(*bt.spaces_of(env), **TEAM, recurrent=True, model_others=True, explorer=explorer)


CASES = {
    "dqn": (dqn, lambda: "CartPole-v1"),
    "recurrent-eva": (recurrent_eva, lambda: "CartPole-v1"),
    "reinforce": (reinforce, lambda: "CartPole-v1"),
    "gaussian": (reinforce, lambda: Target),
    "a2c": (lambda env: bt.agents.A2C(*bt.spaces_of(env), update_interval=14), lambda: "Pendulum-v1"),
    "ppo": (recurrent_ppo, lambda: "CartPole-v1"),
    "sac": (lambda env: bt.agents.SAC(*bt.spaces_of(env), prioritized=True, **SMALL), lambda: "Pendulum-v1"),
    "td3": (lambda env: bt.agents.TD3(*bt.spaces_of(env), explorer="AdditiveOU()", **SMALL), lambda: Target),
    "masks": (recurrent_eva, lambda: Masked),
    "own-model": (with_dropout, lambda: "CartPole-v1"),
    "unstacked-images": (dqn, lambda: lambda: Sampled(spaces.Box(0, 255, (3, 8, 8), np.uint8))),
    "qmix": (lambda env: bt.agents.QMIX(*bt.spaces_of(env), **TEAM, burn_in=1, sequence_length=2), lambda: Uneven),
    "maddpg": (recurrent_maddpg, lambda: MoveAndSpeak),
    "real-team": (recurrent_maddpg, lambda: "mpe2/simple_speaker_listener_v4"),
    "ready-vector": (dqn, lambda: gymnasium.make_vec("CartPole-v1", 2)),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", [thorough(x) if x in ("gaussian", "real-team") else x for x in CASES])
def test_a_run_that_crashes_twice_ends_as_one_left_alone(case, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", 4096)
    (make, env), settings = CASES[case], dict(n_envs=2, eval_interval=90, eval_episodes=2)
    train(alone := make(env()), env(), 300, outdir=tmp_path / "alone", **settings)
    settings |= dict(outdir=tmp_path / "crashed", resume=True, checkpoint_interval=46)
    for step in (20, 130, 250):  # the first comes before any checkpoint
        with pytest.raises(Crash):
            train(make(env()), env(), 300, hooks=crash_at(step), **settings)
    train(resumed := make(env()), env(), 300, **settings)
    assert statistic(alone, "n_updates") and torch.equal(weights(resumed), weights(alone))
    assert (tmp_path / "crashed/episodes.csv").read_text() == (tmp_path / "alone/episodes.csv").read_text()
    assert scores(tmp_path / "crashed") == scores(tmp_path / "alone")
    assert bt.load(tmp_path / "crashed", best=True, model=make(env()).model if case == "own-model" else None).t > 0


@pytest.mark.filterwarnings("error::UserWarning")
def test_sticky_flickering_atari_is_retraced_across_games(tmp_path, monkeypatch):
    monkeypatch.setattr("backtrail.envs.atari.AtariEnvs.reseed_after", 250)
    settings, agents = dict(n_envs=2, flicker=0.2, resume=True), []
    planning = dict(SMALL, update_interval=50, planner="GraphPlanner")
    for out, steps in (("alone", 1000), ("extended", 860), ("extended", 1000)):
        agents.append(bt.agents.EVA(*bt.spaces_of("breakout"), preset="light", **planning))
        result = train(agents[-1], "breakout", steps, outdir=tmp_path / out, **settings)
    assert result.episodes >= 4 and torch.equal(weights(agents[0]), weights(agents[2]))


def test_epsilon_replay_and_logs_carry_on(tmp_path):
    def agent():
        return dqn(explorer=bt.explorers.LinearDecayEpsilonGreedy(1, 0.1, 1000))

    run(tmp_path, 500, agent())
    rows, seen = (tmp_path / "episodes.csv").read_text(), []
    run(tmp_path, 600, agent(), hooks=[lambda envs, agent, t: seen.append(dict(agent.get_statistics()))])
    assert (seen[0]["epsilon"], seen[0]["rlen"]) == (pytest.approx(0.55, abs=0.002), 502)
    assert (tmp_path / "episodes.csv").read_text().startswith(rows)


def test_resuming_a_finished_run_changes_nothing_and_gives_its_agent(tmp_path):
    first, before = run(tmp_path, eval_interval=1000), contents(tmp_path)
    assert torch.equal(weights(run(tmp_path, eval_interval=1000)), weights(first)) and contents(tmp_path) == before
    shutil.rmtree(tmp_path / "checkpoint")
    with pytest.raises(FileExistsError, match="checkpoint is gone"):
        run(tmp_path, 400)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: dict(agent=dqn(gamma=0.5)), "gamma was 0.99 and is now 0.5"),
        (lambda: dict(agent=bt.agents.DQN(*bt.spaces_of("CartPole-v1"))), "hidden_size was 16 and is now None"),
        (lambda: dict(agent=bt.agents.DoubleDQN(*bt.spaces_of("CartPole-v1"), **SMALL)), "agent was 'dqn'"),
        (lambda: dict(n_envs=3), "n_envs was 2 and is now 3"),
    ],
)
def test_resuming_with_other_settings_is_refused(change, message, tmp_path):
    run(tmp_path, 40)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(tmp_path, 80, **change())
    assert contents(tmp_path) == before


def test_a_run_keeps_its_own_settings_when_a_preset_is_retuned(tmp_path, monkeypatch):
    alone = run(tmp_path / "alone")
    run(tmp_path / "old", 100)
    monkeypatch.setitem(VECTOR, "n_step", 7)
    monkeypatch.setitem(VECTOR, "explorer", "Greedy()")
    assert dqn().n_step == 7 and torch.equal(weights(run(tmp_path / "old")), weights(alone))


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:]]
)
@pytest.mark.parametrize("which", ["state.pt", "manifest.json", "chunk and parity"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(which, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", 4096)
    alone = run(tmp_path / "alone", 400)
    run(tmp_path / "run", 300)
    older, newer = sorted((tmp_path / "run/checkpoint").glob("0*"))
    own_chunk = next(
        path for path in newer.parent.glob("chunks/*") if path.name not in (older / "manifest.json").read_text()
    )
    victim = own_chunk if which == "chunk and parity" else newer / which
    victim.write_bytes(found := damage(victim.read_bytes()))
    (newer / "parity").write_bytes(bytes(4096))
    with pytest.warns(UserWarning, match=f"{victim.name} is damaged.*the checkpoint before"):
        assert torch.equal(weights(run(tmp_path / "run", 400)), weights(alone))
    assert run(tmp_path / "run", 400).t == 400
    kept = newer.with_name(f"{newer.name}.1.bak")
    assert (kept / "state.pt").exists() and (victim is own_chunk or (kept / which).read_bytes() == found)
    assert bt.load(tmp_path / "run/final.1.bak").t == 300


def test_when_all_checkpoints_are_damaged_or_too_new_nothing_is_touched(tmp_path):
    run(tmp_path)
    for path in tmp_path.glob("checkpoint/*/state.pt"):
        path.write_bytes(b"")
    before = contents(tmp_path)
    with pytest.raises(OSError, match="No checkpoint can be opened"):
        run(tmp_path, 400)
    assert contents(tmp_path) == before
    (config := tmp_path / "config.json").write_text(config.read_text().replace('"format": 4', '"format": 99'))
    for attempt in (lambda: run(tmp_path, 400), lambda: bt.load(tmp_path)):
        with pytest.raises(ValueError, match=r"format 99, newer.*Upgrade"):
            attempt()


def test_a_full_disk_at_any_write_is_named_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", 8192)
    alone, fsync = run(tmp_path / "alone", 120, eval_interval=60, eval_episodes=1), os.fsync
    run(tmp_path / "start", 60, eval_interval=60, eval_episodes=1)
    for allowed in range(100):
        left = iter(range(allowed))

        def fails_in_time(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        shutil.copytree(tmp_path / "start", out := tmp_path / str(allowed))
        monkeypatch.setattr(os, "fsync", fails_in_time)
        try:
            run(out, 120, eval_interval=60)
            break
        except bt.BacktrailError as error:
            assert "No space left" in str(error) and bt.load(out).t >= bt.load(out / "final").t == 60
        monkeypatch.setattr(os, "fsync", fsync)
        run(out, 120, eval_interval=60)
        assert torch.equal(weights(bt.load(out)), weights(alone))
    assert 10 < allowed < 99


def test_only_the_chunks_that_changed_are_written(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHUNK_BYTES", 1024)
    run(tmp_path, 1500, checkpoint_interval=None)
    before = contents(tmp_path / "checkpoint/chunks")
    run(tmp_path, 1520, checkpoint_interval=None)
    after = contents(tmp_path / "checkpoint/chunks")
    assert before.items() <= after.items() and len(after) - len(before) < len(before) / 3


def test_an_environment_that_is_not_reproducible_is_named_and_the_run_goes_on(tmp_path):
    class Unseeded(Counter):
        def observation(self):
            return np.float32([np.random.default_rng().random()])

    train(dqn(Unseeded), Unseeded, 40, outdir=tmp_path)
    with pytest.warns(UserWarning, match="not reproducible.*fresh episodes"):
        assert train(dqn(Unseeded), Unseeded, 80, outdir=tmp_path, resume=True).steps == 80


@pytest.mark.parametrize("during", ["step", "save", "evaluation"])
@pytest.mark.parametrize("number", [thorough(signal.SIGINT), signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_resume(during, number, tmp_path, monkeypatch):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    settings, handler = dict(eval_interval=150, eval_episodes=2), signal.getsignal(number)
    alone = run(tmp_path / "alone", **settings)
    owner, name = {
        "step": (bt.agents.DQN, "sync_target_network"),
        "save": (torch, "save"),
        "evaluation": (bt.agents.DQN, "eval_mode"),
    }[during]
    real = getattr(owner, name)

    def signalled(*arguments):
        monkeypatch.setattr(owner, name, real)
        signal.raise_signal(number)
        return real(*arguments)

    monkeypatch.setattr(owner, name, signalled)
    with pytest.raises(KeyboardInterrupt, match=r"Stopped at step \d+ and saved.*--resume"):
        run(tmp_path / "run", 500, **settings)
    assert signal.getsignal(number) is handler
    alone = run(tmp_path / "alone", 500, **settings)
    assert torch.equal(weights(run(tmp_path / "run", 500, **settings)), weights(alone))
    assert scores(tmp_path / "run") == scores(tmp_path / "alone")


def test_a_second_run_on_the_same_folder_is_refused(tmp_path):
    with folder.locked(tmp_path), pytest.raises(FileExistsError, match="Another process"):
        run(tmp_path)


def test_a_hook_that_names_its_state_resumes_with_it(tmp_path):
    class Tally(bt.Hook):
        state_fields = ("lengths",)

        def __init__(self):
            self.lengths = []

        def on_episode(self, agent, episode):
            self.lengths.append(episode.length)

    def run(steps, **more):
        agent = bt.agents.DQN(*bt.spaces_of("CartPole-v1"), **SMALL)
        train(agent, "CartPole-v1", steps, n_envs=1, hooks=[tally := Tally()], **more)
        return tally.lengths

    assert run(80, outdir=tmp_path) and run(160, outdir=tmp_path, resume=True) == run(160)
