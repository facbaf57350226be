"""Against the real pfrl and gym packages."""

import copy

import gym
import gymnasium
import numpy as np
import pfrl
import pytest
import torch
from torch import nn

import backtrail as bt
from tests.toys import SMALL, Cue, Masked, Target, statistic, train, weights

CARTPOLE = bt.spaces_of("CartPole-v1")
HEAD = pfrl.q_functions.DiscreteActionValueHead


class OldBandit(gym.Env):
    """The API before gym 0.26. The action that matches the observation pays; the third step times out."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)
    rng = np.random.default_rng(0)

    def seed(self, seed=None):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.count = 0
        return self.show()

    def show(self):
        self.side = int(self.rng.integers(2))
        return np.float32([2 * self.side - 1])

    def step(self, action):
        self.count += 1
        reward = float(action == self.side)
        return self.show(), reward, self.count == 3, {"TimeLimit.truncated": self.count == 3}


OURS = {
    "eva": lambda seed: bt.agents.EVA(
        OldBandit.observation_space, OldBandit.action_space, recurrent=True, gamma=0.5, lr=0.01, seed=seed, **SMALL
    ),
    "reinforce": lambda seed: bt.agents.REINFORCE(
        OldBandit.observation_space, OldBandit.action_space, gamma=0.5, seed=seed
    ),
    "ppo": lambda seed: bt.agents.PPO(
        OldBandit.observation_space, OldBandit.action_space, gamma=0.5, update_interval=64, seed=seed
    ),
}


def test_a_four_tuple_step_is_seeded_and_its_time_limit_is_a_truncation(seed):
    train(agent := bt.agents.DQN(*bt.spaces_of(OldBandit), gamma=0.5, lr=0.01, seed=seed, **SMALL), OldBandit, 600)
    assert bt.evaluate(agent, OldBandit, 5).mean == 3 and not agent.replay.store.terminal.any()
    assert np.array_equal(*(bt.make_env(OldBandit, 16, 3).reset()[0] for _ in range(2)))


def test_gym_0_26_and_its_five_tuple_step_give_gymnasiums_episodes():
    agent = bt.agents.DQN(*CARTPOLE)
    old = bt.evaluate(agent, lambda: gym.make("CartPole-v1", disable_env_checker=True), 4)
    assert old == bt.evaluate(agent, "CartPole-v1", 4)


@pytest.mark.parametrize("name", OURS)
def test_our_agents_learn_under_pfrls_serial_driver(name, tmp_path, seed):
    agent = OURS[name](seed)
    pfrl.experiments.train_agent_with_evaluation(agent, OldBandit(), 450, None, 3, 150, str(tmp_path))
    assert pfrl.experiments.eval_performance(OldBandit(), agent, None, 5)["mean"] == 3
    assert "n_updates" in (tmp_path / "scores.txt").read_text() and bt.load(tmp_path / "450_finish").t == 450


@pytest.mark.parametrize("name", OURS)
def test_our_agents_learn_under_pfrls_batch_driver(name, tmp_path, seed):
    agent, envs = OURS[name](seed), pfrl.envs.SerialVectorEnv([OldBandit() for _ in range(4)])
    pfrl.experiments.train_agent_batch_with_evaluation(agent, envs, 600, None, 4, 100, str(tmp_path))
    assert pfrl.experiments.eval_performance(envs, agent, None, 6)["mean"] == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: pfrl.explorers.LinearDecayEpsilonGreedy(1, 0.5, 100, gym.spaces.Discrete(4).sample),
        lambda: pfrl.explorers.ConstantEpsilonGreedy(0.5, lambda: np.random.randint(4)),
        lambda: pfrl.explorers.Boltzmann(5.0),
    ],
)
def test_pfrls_explorers_obey_masks_and_the_runs_seed(make):
    agents = [bt.agents.DQN(*bt.spaces_of(Masked), explorer=make(), **SMALL) for _ in range(2)]
    for agent in agents:
        train(agent, Masked, 100, n_envs=2)
    assert torch.equal(*map(weights, agents)) and len(set(agents[0].replay.store.action)) == 4


MODELS = {
    "fc": lambda: pfrl.q_functions.FCStateQFunctionWithDiscreteAction(4, 2, 8, 2),
    "lstm": lambda: pfrl.nn.RecurrentSequential(
        nn.Linear(4, 8), nn.ReLU(), nn.LSTM(8, 6, num_layers=2), nn.GRU(6, 5), nn.Linear(5, 2), HEAD()
    ),
}


def pfrl_dqn(model, **more):
    recurrent = isinstance(model, pfrl.nn.Recurrent)
    replay = (pfrl.replay_buffers.EpisodicReplayBuffer if recurrent else pfrl.replay_buffers.ReplayBuffer)(1000)
    explorer = pfrl.explorers.ConstantEpsilonGreedy(0.5, lambda: np.random.randint(2))
    settings = dict(replay_start_size=40, minibatch_size=4, update_interval=4, recurrent=recurrent, **more)
    return pfrl.agents.DQN(model, torch.optim.Adam(model.parameters(), 0.01), replay, 0.9, explorer, **settings)


@pytest.mark.parametrize("name", MODELS)
def test_weights_that_pfrl_saved_give_the_same_values_here_and_train_on(name, tmp_path):
    theirs = pfrl_dqn(MODELS[name]())
    train(theirs, "CartPole-v1", 200, n_envs=2, outdir=tmp_path)
    ours = bt.agents.EVA(*CARTPOLE, model=MODELS[name](), value_rescaling=False, **SMALL)
    ours.load(tmp_path / "final")
    with theirs.eval_mode(), ours.eval_mode(), torch.no_grad():
        for obs in np.random.default_rng(0).normal(size=(4, 3, 4)).astype(np.float32):
            expected = theirs._evaluate_model_and_update_recurrent_states(obs).q_values
            assert ours.q_values(obs) == pytest.approx(expected.numpy(), abs=1e-5)
            ours.batch_act(obs)
            ours.batch_observe(obs, [0] * 3, [False] * 3, [False] * 3)
    train(ours, "CartPole-v1", 100, n_envs=2)
    ours.save(tmp_path / "back")
    theirs.load(str(tmp_path / "back"))
    assert statistic(ours, "n_updates") > 0 and torch.equal(weights(theirs), weights(ours))


def test_a_recurrent_pfrl_q_function_is_not_silently_read_as_rescaled():
    assert not bt.agents.RecurrentDQN(*CARTPOLE, model=MODELS["lstm"]()).value_rescaling


@pytest.mark.draws_curve
def test_a_pfrl_dqn_gets_working_atari_and_its_weights_load_here(tmp_path):
    model = nn.Sequential(pfrl.nn.SmallAtariCNN(), nn.Linear(256, 6), HEAD())
    theirs = pfrl_dqn(copy.deepcopy(model), phi=lambda x: np.asarray(x, np.float32) / 255)
    result = train(
        theirs, "pong", 60, n_envs=2, outdir=tmp_path, eval_interval=100, eval_episodes=1, max_episode_steps=5
    )
    assert theirs.optim_t > 0 and result.stochastic.cut == 1 and (tmp_path / "curve.png").exists()
    (ours := bt.agents.DQN(*bt.spaces_of("pong"), model=model)).load(tmp_path / "final")
    obs = bt.make_env("pong").reset()[0]
    assert ours.q_values(obs) == pytest.approx(
        theirs.model(torch.from_numpy(obs) / 255).q_values.detach().numpy(), abs=1e-5
    )


def test_a_pfrl_policy_gradient_agent_without_batch_act_trains_and_has_both_policies(seed):
    def env():
        return Cue(delay=0)

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2, bias=False), pfrl.policies.SoftmaxCategoricalHead())
    nn.init.zeros_(model[0].weight)  # 30 small updates do not undo a bad start
    agent = pfrl.agents.REINFORCE(model, torch.optim.SGD(model.parameters(), 0.02), batchsize=5)
    assert bt.evaluate(agent, env, 40).mean < 0.7
    train(agent, env, 150, seed=seed)
    assert bt.evaluate(agent, env, 40).mean == 1 > bt.evaluate(agent, env, 40, "stochastic").mean
    with pytest.raises(ValueError, match="own agents can be resumed"):
        train(agent, env, 10, resume=True)


def gaussian_policy():
    policy = nn.Sequential(nn.Linear(1, 1), pfrl.policies.GaussianHeadWithFixedCovariance(0.4))
    policy[0].weight.data[:], policy[0].bias.data[:] = 0, 2
    return policy


def pfrl_ppo():
    model = pfrl.nn.Branched(gaussian_policy(), nn.Linear(1, 1))
    return pfrl.agents.PPO(
        model, torch.optim.Adam(model.parameters(), 0.05), update_interval=32, minibatch_size=32, epochs=2
    )


def pfrl_sac():
    def critic():
        centred = pfrl.nn.Lambda(lambda x: x - torch.tensor([0.0, 3.0]))
        return nn.Sequential(pfrl.nn.ConcatObsAndAction(), centred, nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))

    networks = gaussian_policy(), critic(), critic()
    optimizers = (torch.optim.Adam(network.parameters(), lr) for network, lr in zip(networks, (0.02, 0.01, 0.01)))
    settings = dict(gamma=0.9, replay_start_size=64, minibatch_size=64, update_interval=4, initial_temperature=0.01)
    return pfrl.agents.SoftActorCritic(*networks, *optimizers, pfrl.replay_buffers.ReplayBuffer(1000), **settings)


def test_pfrls_ppo_and_sac_learn_on_our_environments_and_appear_in_our_plots(tmp_path, seed):
    def env():
        return gymnasium.wrappers.ClipAction(Target())

    torch.manual_seed(seed)
    for make in (pfrl_ppo, pfrl_sac):
        before = bt.evaluate(agent := make(), env, 32).mean
        result = train(agent, env, 960, outdir=tmp_path / make.__name__, eval_interval=960, eval_episodes=32, seed=seed)
        assert before < -0.7 and result.greedy.mean > -0.4, make
    labels = [text.get_text() for text in bt.plot(tmp_path).axes[0].get_legend().get_texts()]
    assert {"pfrl-ppo", "pfrl-softactorcritic"} <= set(labels)
