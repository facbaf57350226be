"""The built-in auxiliary losses."""

import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.base.errors import UsageError
from backtrail.parts import predictions

BOTH = ["SelfPrediction", "RewardPrediction"]
SCREEN = spaces.Box(0, 255, (1, 84, 84), np.uint8)


def having_played(actions, rewards, terminated, states=None, **settings):
    """An agent with these steps of one environment in its replay."""
    agent = bt.agents.DQN(spaces.Discrete(8), spaces.Discrete(3), auxiliary=BOTH, replay_start_size=900, **settings)
    states = np.zeros(len(actions) + 1, int) if states is None else states
    last = np.arange(len(actions)) == len(actions) - 1
    ends = dict(terminations=last & terminated, truncations=last & (not terminated))
    agent.replay.add_episodes([dict(observations=states, actions=actions, rewards=rewards, **ends)])
    return agent


def test_the_events_are_those_of_each_stretch_and_stop_at_a_terminal_step():
    rewards = np.zeros(40)
    rewards[[0, 3, 20]], rewards[9] = 1, -2
    agent = having_played(np.zeros(40, int), rewards, True)
    assert predictions._events(agent.replay.batch(np.array([0, 9, 38])))[0].tolist() == [
        [1, 0, 1, 0, 0, 1, 0, 0, 0, 0, 1, 0],
        [0, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 1],
        [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0],
    ]
    agent.replay.store.terminal[1] = True  # as at a lost life
    assert predictions._events(agent.replay.batch(np.array([0])))[0, 0].tolist() == [1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0]


def test_self_prediction_is_told_the_first_action_and_the_shares_of_all():
    agent = having_played(np.array([2, 0, 0, 1, 1]), np.zeros(5), True, n_step=4)
    found = agent.loop.parts.of("auxiliary")[0]._actions(agent.replay.batch(np.array([0, 3])))
    assert found[0].tolist() == [[0, 0, 1, 1, 0.5, 0.5], [0, 1, 0, 0, 1, 0]]


def test_both_learn_what_can_be_foreseen(seed):
    """The next state is the action taken, and state 2 pays."""
    actions = np.random.default_rng(seed).integers(3, size=300)
    states = np.concatenate([[0], actions])
    agent = having_played(actions, 1.0 * (states[:-1] == 2), False, states, n_step=1, gamma=0.5, seed=seed)

    def shares_of_the_td_loss():
        loss = agent.learner.loss(agent.learner.prepare(agent.replay.batch(np.arange(250))))
        own = np.array([loss.statistics[name].item() for name in ("loss_self_prediction", "loss_reward_prediction")])
        return own / (loss.total.item() - own.sum())

    agent.learn(1)
    before = shares_of_the_td_loss()
    agent.learn(200)
    assert (shares_of_the_td_loss() < [0.3, 0.6] * before).all()


def test_self_prediction_takes_no_further_pass():
    agent, passes = having_played(np.zeros(9, int), np.ones(9), True, optimization={"fast_paths": False}), []
    agent.target_model.torso.register_forward_hook(lambda *_: passes.append(1))
    agent.learn(1)
    assert len(passes) == 1


def test_a_recurrent_agent_can_have_them():
    agent = having_played(np.arange(30) % 3, np.ones(30), True, np.arange(31) % 8, recurrent=True)
    agent.learn(2)
    assert min(dict(agent.get_statistics())[f"loss_{x}_prediction"] for x in ("self", "reward")) > 0


@pytest.mark.parametrize(
    ("actions", "given"),
    [
        (spaces.Discrete(3), dict(head="Quantile(8)")),
        (spaces.Discrete(3), dict(target="QLambda()")),
        (spaces.Discrete(3), dict(auxiliary=[])),
        (spaces.MultiDiscrete([2, 2]), {}),
    ],
)
def test_they_are_defaults_on_screens_only_where_they_were_made_for(actions, given):
    assert len(bt.agents.DQN(SCREEN, spaces.Discrete(3)).learner.auxiliary) == 2
    assert not bt.agents.DQN(SCREEN, actions, **given).learner.auxiliary


@pytest.mark.parametrize("part", BOTH)
def test_they_are_refused_where_they_cannot_work(part):
    vector = spaces.Box(-1, 1, (3,))
    with pytest.raises(UsageError, match="for DQN and its family"):
        bt.agents.PPO(vector, spaces.Discrete(2), auxiliary=[part])
    with pytest.raises(UsageError, match="your whole network hides"):
        bt.agents.DQN(vector, spaces.Discrete(2), model=nn.Linear(3, 2), auxiliary=[part])
    with pytest.raises(UsageError, match="weight"):
        bt.agents.DQN(vector, spaces.Discrete(2), auxiliary=[f"{part}(0)"])
