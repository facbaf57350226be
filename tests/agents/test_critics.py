"""SAC and TD3 as a user meets them."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces, wrappers

import backtrail as bt
from backtrail.agents import SAC, TD3
from backtrail.cli import main
from tests.toys import SMALL, VECTOR, Counter, Masked, Sampled, Target, statistic, train, weights

both = pytest.mark.parametrize("cls", [SAC, TD3])
QUICKLY = dict(hidden_size=32, minibatch_size=32, replay_start_size=100, lr=3e-3)
BOX, OBS = spaces.Box(-1, 1, (1,)), np.float32([[-0.6], [0.0], [0.6]])
LOPSIDED = spaces.Box(np.float32([[-3, 10], [2, 0]]), np.float32([[-1, 500], [2, 1e-3]]))


def trained(cls, env=Target, steps=60, **settings):
    train(agent := cls(*bt.spaces_of(env), **SMALL | settings), env, steps, n_envs=1)
    return agent


def greedy(agent, obs=OBS):
    with agent.eval_mode():
        return agent.batch_act(obs)


@both
def test_it_learns_where_to_aim(cls, seed):
    train(agent := cls(*bt.spaces_of(Target), seed=seed, **QUICKLY), Target, 700, n_envs=4)
    assert greedy(agent) == pytest.approx(3 + OBS, abs=0.3)
    assert agent.critic_values(OBS, 3.5 + OBS).mean() == pytest.approx(-0.5, abs=0.35)
    with agent.eval_mode("stochastic"):
        assert 0.01 < agent.batch_act(np.zeros((100, 1))).std() < 1


def test_discrete_sac_learns_the_best_legal_action(seed):
    train(agent := SAC(*bt.spaces_of(Masked), seed=seed, gamma=0.5, **QUICKLY), Masked, 500, n_envs=4)
    with agent.eval_mode():
        assert agent.batch_act([[1], [2]], [[1, 1, 0, 0], [0, 1, 0, 1]]).tolist() == [1, 3]
    assert agent.critic_values([[3], [3]], [1, 3]).mean(0) == pytest.approx([1, 3], abs=0.6)


@both
@pytest.mark.parametrize(("truncates", "value"), [(False, 1), (True, 2)])
def test_a_time_limit_bootstraps_and_an_ending_does_not(cls, truncates, value):
    agent = cls(
        VECTOR, BOX, gamma=0.5, soft_update_tau=0.2, **QUICKLY, **({"initial_temperature": 1e-3} if cls is SAC else {})
    )
    steps = dict(observations=np.zeros((2, 1)), rewards=[1], terminations=[not truncates], truncations=[truncates])
    agent.replay.add_episodes([steps | {"actions": [[action]]} for action in np.linspace(-1, 1, 9)])
    agent.learn(120)
    assert agent.critic_values([[0]], [[0]]).mean() == pytest.approx(value, abs=0.15)


@both
def test_units_change_nothing(cls):
    def rescaled():
        env = wrappers.TransformObservation(Target(), lambda x: 1024 * x, spaces.Box(-1024, 1024, (1,)))
        env = wrappers.TransformAction(env, lambda action: action / 64, spaces.Box(64, 320, (1,)))
        return wrappers.TransformReward(env, lambda reward: reward / 4096)

    plain, other = trained(cls, steps=120), trained(cls, rescaled, 120)
    assert greedy(other, 1024 * OBS) / 64 == pytest.approx(greedy(plain), abs=1e-4)
    assert np.ptp(greedy(plain)) > 1e-3
    assert 4096 * statistic(other, "average_q") == pytest.approx(statistic(plain, "average_q"), rel=1e-3)


@both
@pytest.mark.parametrize("space", [LOPSIDED, spaces.Box(-2, 7, (2,), np.int64), spaces.Box(0, 1, (1,), np.float64)])
def test_actions_fill_their_bounds_and_come_back_from_replay(cls, space):
    agent = trained(cls, lambda: Sampled(BOX, space), replay_start_size=50, prioritized=True, n_step=3)
    episodes = list(agent.replay.episodes())
    actions = np.concatenate([episode["actions"] for episode in episodes])
    assert actions.shape == (60, *space.shape) and (np.ptp(actions, 0) >= 0.7 * (space.high - space.low)).all()
    other = cls(BOX, space, **SMALL)
    other.replay.add_episodes(episodes)
    assert np.concatenate([x["actions"] for x in other.replay.episodes()]) == pytest.approx(actions, rel=1e-5)
    with pytest.raises(ValueError, match="at step 0 is not in Box"):
        other.replay.add_episodes([episodes[0] | {"actions": episodes[0]["actions"] + 1000}])


@both
def test_it_takes_parts_and_a_torso(cls):
    def doubled(episode):
        return [episode | {"rewards": 2 * episode["rewards"]}]

    torso = torch.nn.Linear(1, 6)
    before = torso.weight.clone()
    parts = dict(relabel=doubled, reward="ClipReward(-0.5, 0)", periodic="ShrinkAndPerturb(40, 0.5)")
    parts |= dict(sampler="Prioritized()", auxiliary=lambda batch, values: batch.mean(values.embedding.square().sum(2)))
    agent = trained(cls, model=bt.nn.Torso(torso), **parts)
    assert agent.prioritized and len(agent.replay) == 120 and agent.replay.store.reward.min() == -0.5
    assert not torch.equal(torso.weight, before) and agent.get_statistics()[-1][1] > 0


@pytest.mark.parametrize(("cls", "actions"), [(SAC, spaces.MultiDiscrete([2, 3])), (TD3, BOX)])
def test_the_critics_train_a_torso_on_images(cls, actions):
    env = lambda: Sampled(spaces.Box(0, 255, (3, 40, 40), np.uint8), actions)  # noqa: E731
    new, agent = (trained(cls, env, steps, augment="RandomShift()") for steps in (1, 32))
    assert not torch.equal(*(next(one.network.torso.parameters()) for one in (new, agent)))


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_a_run_is_loaded_exported_filmed_and_started_from(name, tmp_path):
    flags = "--steps 60 --hidden-size 8 --replay-start-size 20 --eval-episodes 1 --max-episode-steps 5"
    main(["train", name, "Pendulum-v1", "--out", str(tmp_path / "run"), "--no-progress", *flags.split()])
    agent, obs = bt.load(tmp_path / "run"), np.float32([[1, 0, 3], [0, -1, -5]])
    saved = weights(agent)
    agent.network.head[-1].bias.data += 1  # to where tanh is far from straight
    bt.export(agent, tmp_path / "agent.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "agent.onnx").run(["action"], {"obs": obs})
    assert exported == pytest.approx(greedy(agent, obs), abs=1e-4) and np.abs(exported).max() > 0.3
    assert bt.watch(agent, "Pendulum-v1", tmp_path / "out.gif", steps=2) < 0
    new = type(agent)(*bt.spaces_of("Pendulum-v1"), hidden_size=8)
    with pytest.raises(ValueError, match="has no weights"):
        new.init_from(tmp_path / "run", only="torso")
    new.init_from(tmp_path / "run")
    assert torch.equal(weights(new), saved) and new.t == 0


@pytest.mark.parametrize(("cls", "env"), [(SAC, "Hopper-v5"), (TD3, "LunarLanderContinuous-v3")])
def test_mujoco_and_box2d_resume_exactly(cls, env, tmp_path):
    for out, steps in (("alone", 90), ("extended", 50), ("extended", 90)):
        train(agent := cls(*bt.spaces_of(env), **SMALL), env, steps, outdir=tmp_path / out, resume=True)
    assert statistic(agent, "n_updates") > 10 and torch.equal(weights(agent), weights(bt.load(tmp_path / "alone")))


@both
def test_a_policy_that_has_diverged_never_reaches_the_environment(cls):
    agent = cls(VECTOR, BOX)
    agent.network.head[-1].bias.data += torch.nan
    with pytest.raises(bt.BacktrailError, match="policy's output is non-finite"):
        greedy(agent)


@both
def test_it_runs_under_pfrls_driver(cls, tmp_path):
    pfrl = pytest.importorskip("pfrl")

    class OldApi(gymnasium.Wrapper):
        def reset(self):
            return self.env.reset()[0]

        def step(self, action):
            obs, reward, terminated, _, info = self.env.step(action)
            return obs, reward, terminated, info

    agent = cls(*bt.spaces_of(Target), **SMALL)
    pfrl.experiments.train_agent_with_evaluation(agent, OldApi(Target()), 40, None, 2, 20, str(tmp_path))
    assert statistic(agent, "n_updates") > 4 and "average_q" in (tmp_path / "scores.txt").read_text()


@pytest.mark.parametrize(
    ("cls", "actions", "settings", "message"),
    [
        (TD3, Counter.action_space, {}, "Use SAC or DQN"),
        (SAC, spaces.Tuple([BOX, spaces.Text(3)]), {}, "Text"),
        (SAC, VECTOR, {}, "finite bounds"),
        (TD3, spaces.Box(0, np.finfo(np.float32).max, (2,)), {}, "finite bounds"),
        (SAC, BOX, {"entropy_target": 0.7}, "between -inf and 0.693"),
        (SAC, Counter.action_space, {"entropy_target": -1}, "between 0 and 0.693"),
        (SAC, BOX, {"entropy_target": 0, "learn_temperature": False}, "needs learn_temperature"),
        (SAC, BOX, {"model": torch.nn.Linear(1, 2)}, "Torso"),
        (SAC, BOX, {"head": "Quantile(4)"}, "takes no head"),
        (SAC, BOX, {"precision": "bf16"}, "Leave precision out"),
        (TD3, BOX, {"explorer": "Boltzmann()"}, "cannot explore continuous"),
        (TD3, BOX, {"explorer": "AdditiveGaussian([0.1, 0.2])"}, "flat list of 1"),
        (TD3, BOX, {"priorities": {"initial": "acting"}}, "initial='max'"),
        (TD3, BOX, {"sampler": "Uniform()", "prioritized": True}, "disagree"),
    ],
)
def test_what_it_cannot_take_is_refused(cls, actions, settings, message):
    with pytest.raises(ValueError, match=message):
        cls(VECTOR, actions, **settings)
