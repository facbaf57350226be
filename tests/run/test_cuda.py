"""These skip without CUDA."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import backtrail as bt
from tests.toys import SMALL, Sampled, python, statistic, train, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def screen():
    return Sampled(spaces.Box(0, 255, (4, 84, 84), np.uint8))


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("extra", [{}, {"replay_on_device": True}, {"optimization": {"compile": True}}], ids=str)
def test_the_gpu_learns_what_the_cpu_does(recurrent, extra):
    settings = dict(SMALL, recurrent=recurrent, precision="fp32", explorer="ConstantEpsilonGreedy(1)", lr=1e-5)
    agents = [
        bt.agents.EVA(*bt.spaces_of(screen), device=device, **settings, **more)
        for device, more in (("cuda", extra), ("cpu", {}))
    ]
    for agent in agents:
        train(agent, screen, 60, n_envs=2)
    assert statistic(agents[0], "average_loss") == pytest.approx(statistic(agents[1], "average_loss"), rel=0.05)


def test_no_update_waits_for_the_device():
    agent = bt.agents.EVA(*bt.spaces_of(screen), device="cuda", replay_on_device=True, **SMALL)
    train(agent, screen, 64, n_envs=8)
    agent.batch_act([screen().reset(seed=seed)[0] for seed in range(8)])
    before = statistic(agent, "n_updates")
    torch.cuda.set_sync_debug_mode("error")
    try:
        agent.learn_ahead()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert statistic(agent, "n_updates") == before + 2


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
