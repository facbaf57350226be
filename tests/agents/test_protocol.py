"""What every agent does: any space, masks, saving, and clear refusals."""

import os

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from tests.toys import SMALL, VECTOR, Counter, Faulty, Masked, Sampled, statistic, train, two_layers, weights

CARTPOLE = bt.spaces_of("CartPole-v1")
KINDS = {
    "dqn": (bt.agents.DQN, SMALL),
    "recurrent-eva": (bt.agents.EVA, dict(SMALL, recurrent=True, double=True, prioritized=True)),
    "reinforce": (bt.agents.REINFORCE, dict(hidden_size=16, episodes_per_update=2)),
    "ppo": (bt.agents.PPO, dict(hidden_size=16, update_interval=16, minibatch_size=8, epochs=1)),
}
SPACES = {
    "integers": spaces.Box(-5, 500, (3,), np.int64),
    "float64": spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar": spaces.Box(-1, 1, ()),
    "discrete": spaces.Discrete(4, start=-2),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(3)]),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "bool-grid": spaces.Box(0, 1, (10, 10, 4), bool),
    "raw-atari": spaces.Box(0, 255, (210, 160, 3), np.uint8),
    "nested": spaces.Dict(
        {"eye": spaces.Box(0, 1, (3, 12, 9)), "body": spaces.Dict({"x": VECTOR, "n": spaces.Discrete(3)})}
    ),
}


@pytest.fixture(params=KINDS)
def make(request):
    cls, settings = KINDS[request.param]
    return lambda env, **more: cls(*bt.spaces_of(env), **{**settings, **more})


@pytest.mark.parametrize("space", SPACES)
def test_any_space_trains_with_no_wrapper_and_loads_again(make, space, tmp_path):
    def env():
        return Sampled(SPACES[space], spaces.Discrete(3, start=5))

    train(agent := make(env), env, 40, n_envs=2)
    agent.save(tmp_path)
    assert np.isfinite(statistic(agent, "average_loss"))
    assert bt.evaluate(bt.load(tmp_path), env, 2) == bt.evaluate(agent, env, 2)


@pytest.mark.parametrize("in_obs", [False, True])
def test_masks_are_obeyed_and_an_empty_one_on_the_last_step_is_harmless(make, in_obs):
    def env():
        return Masked(in_obs)

    train(agent := make(env), env, 200, n_envs=3, eval_interval=100, eval_episodes=3)
    assert np.isfinite(statistic(agent, "average_loss"))


def test_an_empty_or_misshapen_mask_is_explained(make):
    with pytest.raises(ValueError, match="environment 1 is all false"):
        make(Counter).batch_act([[0], [0]], action_mask=[[1, 0], [0, 0]])
    with pytest.raises(ValueError, match=r"shape \(1, 3\), where \(1, 2\)"):
        make(Counter).act([0], action_mask=[1, 0, 1])


def test_five_round_trips_change_nothing_and_run_no_code(make, tmp_path):
    train(first := make("CartPole-v1", gamma=0.9), "CartPole-v1", 400, n_envs=4)
    agent = first
    for _ in range(5):
        agent.save(tmp_path)
        agent = bt.load(tmp_path)
    assert (type(agent), agent.settings, agent.t) == (type(first), first.settings, 400)
    assert torch.equal(weights(agent), weights(first))
    torch.testing.assert_close(agent.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
    assert all(torch.load(path, weights_only=True) for path in tmp_path.glob("*.pt"))
    train(agent, "CartPole-v1", 200, n_envs=2)
    assert agent.t == 600 and not torch.equal(weights(agent), weights(first))


def test_a_file_that_would_run_code_is_refused(make, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    make(Counter).save(tmp_path)
    torch.save(Payload(), tmp_path / "model.pt")
    with pytest.raises(bt.BacktrailError, match="more than tensors"):
        bt.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_weights_that_do_not_fit_are_refused(make, tmp_path):
    make(Counter, hidden_size=8).save(tmp_path)
    with pytest.raises(ValueError, match="does not fit this agent's network"):
        make(Counter).load(tmp_path)


def test_evaluating_more_often_changes_no_weight_and_global_streams_are_left_alone(make):
    results, before = [], (torch.get_rng_state(), np.random.get_state()[1].copy())
    for interval, seed in ((None, 0), (70, 0), (None, 1)):
        train(
            agent := make("CartPole-v1", seed=seed),
            "CartPole-v1",
            300,
            n_envs=2,
            eval_interval=interval,
            eval_episodes=2,
        )
        results.append(weights(agent))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    assert torch.equal(torch.get_rng_state(), before[0]) and (np.random.get_state()[1] == before[1]).all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda obs, *rest: (obs * np.nan, *rest), r"Environment 1 gave a non-finite observation \(nan\) at step 90"),
        (lambda obs, _, *rest: (obs, np.inf, *rest), r"Environment 1 gave a non-finite reward \(inf\) at step 90"),
        (lambda _, *rest: (np.zeros(3), *rest), r"Environment 1 gave an observation of shape \(3,\), but .* \(1,\)"),
    ],
)
def test_bad_data_stops_the_run_and_leaves_the_last_save(make, fault, message, tmp_path):
    envs = iter([Counter(10), Faulty(45, fault)])
    with pytest.raises(ValueError, match=message):
        train(make(Counter), lambda: next(envs), 200, n_envs=2, outdir=tmp_path, checkpoint_interval=40)
    saved = bt.load(tmp_path)
    assert saved.t == 80 and weights(saved).isfinite().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_non_finite_loss_stops_the_run_before_it_reaches_the_weights(make):
    agent = make(Counter)

    def poison(envs, agent, t):
        if t == 30:
            for weight in agent.model.head.parameters():
                weight.data[:] = 3e38

    with pytest.raises(FloatingPointError, match=r"loss is non-finite .* at step \d+, on data from environment"):
        train(agent, Counter, 100, n_envs=2, hooks=[poison])
    assert weights(agent).isfinite().all()


def test_misuse_of_the_protocol_is_explained(make):
    agent = make(Counter)
    with pytest.raises(RuntimeError, match="without a batch_act"):
        agent.observe([0], 0, False, False)
    with pytest.raises(ValueError, match=r"shape \(2,\), but the observation space says \(1,\)"):
        agent.batch_act([[0, 0]])
    agent.batch_act([[0], [0]])
    with pytest.raises(RuntimeError, match=r"batch_reward has 1 entries.* was 2"):
        agent.batch_observe([[0]], [0], [False], [False])
    with pytest.raises(RuntimeError, match="batch size of 2 environments, and now got 3"):
        agent.batch_act([[0]] * 3)
    with pytest.raises(ValueError, match="gamma is fixed"):
        agent.gamma = 0.5


def test_the_users_optimiser_and_schedule_are_used(make):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    agent = make(Counter, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01), lr_scheduler=schedule)
    train(agent, Counter, 60, n_envs=2)
    assert type(agent.optimizer) is torch.optim.SGD
    assert agent.optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.9 ** statistic(agent, "n_updates"))


class Remembering(nn.Module):
    state_size = 6

    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 6), nn.Linear(6, 2)

    def forward(self, obs, state):
        embedding, state = self.rnn(obs, state[None])
        return self.head(embedding), embedding, state[0]


@pytest.mark.parametrize("cls", [bt.agents.EVA, bt.agents.REINFORCE])
@pytest.mark.parametrize("model", [two_layers, Remembering, lambda: bt.nn.Torso(nn.Linear(4, 5))])
def test_the_users_own_network_trains_and_loads(cls, model, tmp_path):
    agent = cls(*CARTPOLE, model=model(), **(SMALL if cls is bt.agents.EVA else {"episodes_per_update": 2}))
    before = weights(agent)
    train(agent, "CartPole-v1", 200, n_envs=2)
    agent.save(tmp_path)
    assert agent.recurrent == (model is Remembering) and not torch.equal(weights(agent), before)
    with pytest.raises(ValueError, match="model="):
        bt.load(tmp_path)
    assert bt.evaluate(bt.load(tmp_path, model=model()), "CartPole-v1", 2) == bt.evaluate(agent, "CartPole-v1", 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(gamma=1.5), r"gamma must be a number \(at least 0 and at most 1\), not 1.5"),
        (dict(lr=float("nan")), "lr must be a number"),
        (dict(n_step=2.5), "n_step must be a whole number"),
        (dict(double="yes"), "double must be True or False"),
        (dict(gama=0.9), "Did you mean gamma"),
        (dict(neighbours=3), "Did you mean planning.neighbours"),
        (dict(planning={"neighbours": 0}), "neighbours must be"),
        (dict(preset="quik"), "Did you mean quick"),
        (dict(model="nature"), "reads images"),
        (dict(device="cuda:99"), "no device 'cuda:99'"),
        (dict(replay_capacity=10, replay_start_size=20), "more than replay_capacity"),
        (dict(recurrent=True, sequence_length=4, recurrence={"period": 5}), "never be trained on"),
        (dict(explorer=bt.explorers.AdditiveOU()), "cannot explore discrete"),
        (dict(model=nn.Linear(4, 7)), r"shape \(6, 7\), where \(6, 2\) is needed"),
        (dict(model=nn.Linear(5, 2)), r"failed on a batch of observations of shape \(2, 3, 4\)"),
        (dict(model=two_layers(), recurrent=True), "bt.nn.Torso"),
        (dict(model=nn.Sequential(nn.Linear(4, 2), nn.Sigmoid()), planner="TrajectoryPlanner"), "EVA needs"),
        (dict(planning={"neighbours": 3}), "neighbours means nothing"),
        (dict(preset="paper", planning={"doubt": 0.5}), "pass planner='GraphPlanner'"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        bt.agents.EVA(*CARTPOLE, **settings)


def test_a_q_agent_refuses_continuous_actions():
    with pytest.raises(ValueError, match=r"continuous\. Use SAC"):
        bt.agents.DQN(VECTOR, VECTOR)


def test_a_group_of_settings_changes_only_what_it_names():
    agent = bt.agents.DQN(*CARTPOLE, preset="paper", optimization=bt.Optimization(max_grad_norm=3))
    assert (agent.optimization.max_grad_norm, agent.optimization.algorithm) == (3, "rmsprop")


@pytest.mark.parametrize(("capacity", "message"), [(10**12, r"needs [\d,.]+ GB.*Set replay_capacity"), (8, "at least")])
def test_a_replay_of_impossible_size_is_refused_before_anything_is_written(capacity, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(bt.agents.DQN(*CARTPOLE, replay_capacity=capacity), "CartPole-v1", 10, outdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
