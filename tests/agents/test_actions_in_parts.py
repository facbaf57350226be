"""Any nest of action spaces."""

import functools
import json
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import backtrail as bt
from backtrail.agents import A2C, DQN, EVA, IQN, PPO, REINFORCE, SAC, TD3, Rainbow
from backtrail.base.actions import ActionLayout
from backtrail.base.errors import UsageError
from backtrail.nn.branches import Branches
from backtrail.report.panel import Panel
from tests.marks import thorough
from tests.toys import train, weights

DIALS = spaces.MultiDiscrete([4, 3, 5, 5], start=[1, 0, 0, 0])
DISCRETE = spaces.Dict(dials=DIALS, fire=spaces.Discrete(2))
MIXED = spaces.Dict(dials=DIALS, fire=spaces.Discrete(2), move=spaces.Box(0, 4, (2,)))
SMALL_MIXED = spaces.Dict(fire=spaces.Discrete(2), move=spaces.Box(0, 4, (2,)))
REPLAY = dict(hidden_size=16, minibatch_size=8, replay_start_size=20, replay_capacity=500)
CASES = {
    "reinforce": (REINFORCE, MIXED, dict(hidden_size=16, episodes_per_update=4)),
    "a2c": (A2C, SMALL_MIXED, dict(hidden_size=16, update_interval=16)),
    "ppo": (PPO, MIXED, dict(hidden_size=16, update_interval=16, epochs=2, recurrent=True)),
    "sac": (SAC, MIXED, REPLAY),
    "dqn": (DQN, DISCRETE, REPLAY | dict(recurrent=True, sequence_length=2, burn_in=1, update_interval=4)),
    "rainbow": (Rainbow, DISCRETE, REPLAY),
    "iqn": (IQN, DISCRETE, REPLAY | dict(target="QLambda")),
}
OTHERS = ("reinforce", "a2c", "rainbow", "iqn")


class Console(gymnasium.Env):
    """Each part should follow the cue, and pays its share of 1 if it does. The cue forbids one value of a dial."""

    observation_space = spaces.Discrete(2)
    render_mode = "rgb_array"

    def __init__(self, space):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def show(self):
        self.cue = int(self.np_random.integers(2))
        first = np.arange(4) != 3 - self.cue
        masked = "dials" in self.action_space.keys()  # noqa: SIM118
        return self.cue, {"action_mask": {"dials": (first, [1] * 3, [1] * 5, [1] * 5)}} if masked else {}

    def step(self, action):
        assert action in self.action_space
        paid = [action["fire"] == self.cue]
        if "dials" in action:
            assert action["dials"][0] != 4 - self.cue
            paid += list(action["dials"] - DIALS.start == self.cue)
        if "move" in action:
            paid += list(1 - abs(action["move"] - (1 + 2 * self.cue)) / 2)
        self.t += 1
        obs, info = self.show()
        return obs, float(np.mean(paid)) / 3, self.t == 3, False, info

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


def made(name):
    cls, space, settings = CASES[name]
    return cls(*bt.spaces_of(env := functools.partial(Console, space)), **settings), env


def test_log_probabilities_and_entropies_are_those_of_independent_parts():
    layout = ActionLayout(spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,)), spaces.Discrete(3)]))
    output = torch.tensor([0, math.log(3), 0.5, 0, 7, 0])
    action, mask = torch.tensor([0, 1, 1.5, 0, 0, 1]), torch.tensor([1, 1, 1, 1, 0, 1]).bool()
    log_prob, entropy = Branches(layout).log_prob_and_entropy(output, torch.zeros(1), action, mask)
    normal, choices = 0.5 * math.log(2 * math.pi) + 0.5, math.log(2) - 0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert (log_prob, entropy) == pytest.approx((math.log(0.75 * 0.5) - normal, choices + normal))
    soft, log_prob = Branches(layout).soft_action(torch.cat([output, torch.zeros(1)]), torch.ones(1), mask)
    assert soft.tolist() == pytest.approx([0.25, 0.75, math.tanh(1.5), 0.5, 0, 0.5])
    assert log_prob == pytest.approx(-choices / 2 - normal - math.log(1 - math.tanh(1.5) ** 2))


def test_branches_learn_towards_the_mean_of_their_best_legal_values():
    """The next values are 2 (as 5 is illegal) and 4, so the target is 1 + 0.5 × 3. The values taken are 1 and 4."""
    model = torch.nn.Linear(1, 5)
    model.load_state_dict({"weight": torch.zeros(5, 1), "bias": torch.tensor([1.0, 5, 2, 0, 4])})
    settings = dict(joint_actions=0, gamma=0.5, n_step=1, loss="squared", lr=0, minibatch_size=1)
    agent = DQN(spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([3, 2]), model=model, **settings)
    step = dict(observations=np.zeros((2, 1)), actions=[[0, 1]], rewards=[1], terminations=[0], truncations=[1])
    agent.replay.add_episodes([step | {"infos": {"action_mask": np.array([[1, 1, 1, 1, 1], [1, 0, 1, 1, 1]])}}])
    agent.learn(1)
    logged = dict(agent.get_statistics())
    assert (logged["average_q"], logged["average_loss"]) == pytest.approx((2.5, 0.5 * 1.5**2))


@pytest.mark.parametrize("name", ["ppo", "sac", "dqn", *(thorough(x) for x in OTHERS)])
def test_it_obeys_masks_and_resumes_bit_identically(name, tmp_path):
    (whole, env), (first, _) = made(name), made(name)
    first.run_length = 80
    train(whole, env, 80, n_envs=2)
    train(first, env, 46, n_envs=2, outdir=tmp_path)
    train(second := bt.load(tmp_path), env, 80, outdir=tmp_path, resume=True)
    assert torch.equal(weights(second), weights(whole)) and not torch.equal(weights(first), weights(whole))


@pytest.mark.parametrize(
    ("cls", "space", "steps", "settings"),
    [
        (PPO, MIXED, 2500, dict(update_interval=256, lr=3e-3, target_kl=None, epochs=4)),
        (SAC, MIXED, 800, dict(hidden_size=32, minibatch_size=32, replay_start_size=200, lr=5e-3)),
        (DQN, DISCRETE, 1200, dict(hidden_size=32, replay_start_size=200, minibatch_size=64)),
    ],
)
def test_every_part_is_learned(cls, space, steps, settings, seed):
    agent = cls(*bt.spaces_of(env := functools.partial(Console, space)), gamma=0.2, seed=seed, **settings)
    train(agent, env, steps)
    assert bt.evaluate(agent, env, 10).mean > 0.88  # with one part wrong, it is at most 0.86


@pytest.mark.parametrize("name", ["sac", "rainbow"])
def test_replay_gives_and_takes_the_environments_actions(name):
    (agent, env), (other, _) = made(name), made(name)
    train(agent, env, 12, n_envs=2)
    other.replay.add_episodes(episodes := list(agent.replay.episodes()))
    assert episodes[0]["actions"]["dials"][0] in DIALS
    np.testing.assert_equal(list(other.replay.episodes()), episodes)
    episodes[0]["actions"]["dials"][1, 0] = 4 - episodes[0]["observations"][1]
    with pytest.raises(UsageError, match="action at step 1 is one that its action_mask forbids"):
        other.replay.add_episodes(episodes)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_loops_of_ones_own(mode):
    agent, make = made("sac")
    envs = gymnasium.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
    obs, info = envs.reset(seed=0)
    for _ in range(20):
        obs, reward, terminated, truncated, info = envs.step(agent.batch_act(obs, info["action_mask"]))
        agent.batch_observe(obs, reward, terminated, truncated, info["action_mask"], info=info)
    assert dict(agent.get_statistics())["n_updates"] > 0
    with agent.eval_mode("stochastic"):
        assert [agent.act(0, {"fire": [0, 1]})["fire"] for _ in range(10)] == [1] * 10
        with pytest.raises(UsageError, match=r"all false for one part \(fire=0"):
            agent.act(0, {"fire": [0, 0]})


@pytest.mark.parametrize(
    ("cls", "space"), [(SAC, MIXED), thorough(DQN, spaces.Dict(a=DIALS[:2], fire=spaces.Discrete(2)))]
)
def test_an_export_gives_each_parts_greedy_action(cls, space, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    agent = cls(spaces.Box(-1, 1, (3,)), space, hidden_size=16, small_outputs=False)
    _, names = bt.export(agent, path := tmp_path / "agent.onnx")
    obs = np.random.default_rng(0).normal(0, 5, (8, 3)).astype(np.float32)
    found = dict(zip(names, runtime.InferenceSession(path).run(None, {"obs": obs})))
    with agent.eval_mode():
        for key, values in agent.batch_act(obs).items():
            np.testing.assert_allclose(found[f"action.{key}"], values, atol=1e-4)


def test_a_video_shows_each_parts_probabilities(tmp_path, monkeypatch):
    shown, draw = [], Panel.draw

    def spy(panel, screen, moment):
        shown.append((panel.actions, moment))
        return draw(panel, screen, moment)

    monkeypatch.setattr(Panel, "draw", spy)
    bt.watch(*made("reinforce"), tmp_path / "out.gif", steps=1)
    ((names, moment),) = shown
    assert [names[i].partition("=")[0] for i in moment.chosen] == ["dials.0", "dials.1", "dials.2", "dials.3", "fire"]
    assert moment.bars["probability"].sum() == pytest.approx(5) and len(names) == 19


def test_what_needs_whole_actions_keeps_them_joint_or_refuses():
    obs, many = spaces.Discrete(2), spaces.MultiDiscrete([10] * 50)
    assert [cls(obs, DISCRETE).q_values([0]).shape[1] for cls in (DQN, EVA)] == [19, 600]
    assert DQN(obs, many).q_values([0]).shape == (1, 500)
    for cls, settings in [(EVA, {}), (DQN, {"advantage_learning": 0.5}), (DQN, {"target": "Munchausen"})]:
        with pytest.raises(UsageError, match="needs one choice among"):
            cls(obs, many, **settings)
    for cls in (DQN, TD3):
        with pytest.raises(UsageError, match="Use SAC or PPO"):
            cls(obs, MIXED)
    boxes = spaces.Tuple([spaces.Box(2, 3, (1,)), spaces.Box(-9, -8, (2, 2))])
    assert TD3(obs, boxes).act(0) in boxes


def test_an_agent_that_was_saved_before_there_were_parts_stays_joint(tmp_path):
    PPO(spaces.Discrete(2), DIALS, joint_actions=4096).save(tmp_path)
    described = json.loads((tmp_path / "agent.json").read_text())
    del described["settings"]["joint_actions"]
    described["given"].remove("joint_actions")
    (tmp_path / "agent.json").write_text(json.dumps(described | {"format": 3}))
    assert bt.load(tmp_path).actions.size == 300
