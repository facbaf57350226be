"""These skip without CUDA."""

import copy

import pytest
import torch

import backtrail as bt
from tests.run.every_agent import CAPTURED, CASES, built, moved
from tests.toys import python, statistic, train, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("case", CASES)
def test_the_gpu_learns_what_the_cpu_does(case):
    on_gpu, on_cpu = (moved(*built(case, device=device, precision="fp32"), 40) for device in ("cuda", "cpu"))
    assert (on_gpu - on_cpu).norm() < 0.05 * on_cpu.norm()


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumes_exactly_and_opens_on_a_cpu(case, tmp_path):
    (whole, env), (stopped, _), (resumed, _) = (built(case, device="cuda") for _ in range(3))
    for agent in (whole, stopped):
        agent.run_length = 80
    train(whole, env, 80, n_envs=2)
    train(stopped, env, 40, n_envs=2, outdir=tmp_path)
    train(resumed, env, 80, n_envs=2, outdir=tmp_path, resume=True)
    assert torch.equal(weights(whole), weights(resumed))
    assert torch.equal(weights(bt.load(tmp_path, device="cpu")), weights(whole).cpu())


@pytest.mark.parametrize("case", CASES)
def test_no_update_waits_for_the_device_and_all_run_in_deterministic_mode(case, monkeypatch):
    agent, env = built(case, device="cuda")
    train(agent, env, 40, n_envs=2)
    update, before = agent.learner.update, statistic(agent, "n_updates")

    def watched(batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return update(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    agent.learner.update = watched
    train(agent, env, 40, n_envs=2)
    assert statistic(agent, "n_updates") > before
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        train(*built(case, device="cuda"), 40, n_envs=2)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", sorted(CAPTURED))
def test_graphs_change_no_bit(case):
    (agent, env), (plain, _) = (built(case, device="cuda", optimization=dict(cuda_graphs=x)) for x in (True, False))
    held = [weight.sum() for weight in agent.model.parameters()]  # as a user's own computation would
    assert torch.equal(moved(agent, env, 120), moved(plain, env, 120))
    traced = agent.learner.executor.traced
    assert traced.replays == traced.calls > 0 and agent.network.traced.replays and held, traced.fault


@pytest.mark.parametrize("algorithm", ["adam", "rmsprop", "sgd"])
def test_a_loss_that_is_not_finite_does_not_reach_the_weights(algorithm):
    agent, env = built("dqn", device="cuda", optimization=dict(algorithm=algorithm))
    train(agent, env, 40, n_envs=2)
    before = weights(agent)
    agent.learner.target_network.head.bias.fill_(torch.nan)
    with pytest.raises(bt.BacktrailError, match="non-finite"):
        agent.learn(2)
    assert torch.equal(weights(agent), before)


def test_fp32_convolves_with_all_its_digits(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    agent, _ = built("nature", device="cuda", precision="fp32")
    layer, x = agent.model.torso.encoders[0][3], torch.randn(32, 32, 20, 20, device="cuda")
    exact = copy.deepcopy(layer).double()(x.double())
    assert (layer(x) - exact).norm() < 1e-5 * exact.norm()


def test_a_compiled_learner_learns_the_same():
    found = [
        moved(*built("dqn", device="cuda", optimization=dict(compile=x, cuda_graphs=False)), 40) for x in (True, False)
    ]
    assert (found[0] - found[1]).norm() < 0.05 * found[1].norm()


@pytest.mark.parametrize("name", ["eva", "reinforce"])
def test_a_run_made_on_a_gpu_resumes_on_a_cpu(name, tmp_path):
    command = [
        "-m",
        "backtrail",
        "train",
        name,
        "CartPole-v1",
        "--recurrent",
        "--out",
        tmp_path,
        "--eval-interval=none",
    ]
    python(*command, "--steps=2000", "--device=cuda", *["--replay-on-device"] * (name == "eva"))
    python(*command, "--steps=2400", "--resume", env={"CUDA_VISIBLE_DEVICES": ""})
    agent = bt.load(tmp_path, device="cpu")
    assert agent.t == 2400 and weights(agent).isfinite().all()
