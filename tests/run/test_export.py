import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import backtrail as bt
from tests.marks import thorough
from tests.toys import Target, two_layers


def exported(agent, path):
    torch.manual_seed(0)
    for weight in agent.model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    names = bt.export(agent, path / "net.onnx")
    session = onnxruntime.InferenceSession(path / "net.onnx")
    assert names == ([x.name for x in session.get_inputs()], [x.name for x in session.get_outputs()])
    return lambda **inputs: session.run(None, inputs)


@pytest.mark.parametrize(
    ("core", "space"),
    [("lstm", spaces.Box(0, 255, (4, 84, 84), np.uint8)), thorough("gru", spaces.Discrete(4, start=3))],
)
def test_a_recurrent_export_follows_the_agent_through_an_episode(core, space, tmp_path):
    agent = bt.agents.EVA(space, spaces.Discrete(3), recurrent=True, core=core, hidden_size=8, precision="fp32")
    step = exported(agent, tmp_path)
    state = np.zeros((1, 16 if core == "lstm" else 8), np.float32)
    action, reward = np.zeros((1, 3), np.float32), np.zeros(1, np.float32)
    space.seed(0)
    with agent.eval_mode():
        for _ in range(3):
            obs = np.array([space.sample()])
            q, state = step(obs=obs, state=state, previous_action=action, previous_reward=reward)
            assert q == pytest.approx(agent.q_values(obs), abs=1e-3)
            action, reward = np.eye(3, dtype=np.float32)[agent.batch_act(obs)], np.float32([-1])
            agent.batch_observe(obs, reward, [False], [False])


def test_an_export_reads_a_blank_frame_as_the_agent_does(tmp_path):
    agent = bt.agents.DQN(
        spaces.Box(0, 255, (1, 42, 42), np.uint8), spaces.Discrete(3), frame_stack=1, precision="fp32", model="small"
    )
    frames = np.random.default_rng(0).integers(200, 256, (8, 1, 42, 42), np.uint8)
    frames[::2] = 0
    pixels = agent.model.torso.encoders[0][0]
    pixels.calibrate(torch.from_numpy(frames).float())
    assert not pixels(torch.from_numpy(frames))[::2].any()
    assert exported(agent, tmp_path)(obs=frames)[0] == pytest.approx(agent.q_values(frames), abs=1e-3)


def test_the_users_own_network_exports(tmp_path):
    agent, obs = bt.agents.DQN(*bt.spaces_of("CartPole-v1"), model=two_layers()), np.ones((5, 4), np.float32)
    assert exported(agent, tmp_path)(obs=obs)[0] == pytest.approx(agent.q_values(obs), abs=1e-5)


def test_a_gaussian_policy_exports_its_greedy_action(tmp_path):
    agent, obs = bt.agents.PPO(*bt.spaces_of(Target), update_interval=16), np.float32([[-1], [0.3]])
    bt.train(agent, Target, 32, eval_interval=None, progress=False)
    step = exported(agent, tmp_path)
    with agent.eval_mode():
        assert step(obs=obs)[0] == pytest.approx(agent.batch_act(obs), abs=1e-4)


def test_whole_actions_are_exported_as_the_agent_rounds_them(tmp_path):
    agent = bt.agents.REINFORCE(spaces.Box(-1, 1, (1,)), spaces.Box(10, 90, (2,), np.int64))
    step, obs = exported(agent, tmp_path), np.float32([[-1], [0.3]])
    with agent.eval_mode():
        assert step(obs=obs)[0].tolist() == agent.batch_act(obs).tolist()
