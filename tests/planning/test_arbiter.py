"""The planner leads only where it does no worse than the network."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import backtrail as bt
from backtrail.planning.trials import EXPLORE, NETWORK, PLAN, USUAL, Trials
from tests.planning.test_graph import episode, planned, valuing_all_at
from tests.toys import statistic, train

QUICK = dict(hidden_size=16, minibatch_size=32, replay_start_size=100, update_interval=4, target_update_interval=40)


class Toll(gymnasium.Env):
    """Paying 0.2 at the gate is worth 1 at the end of a hall that looks the same either way."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place += 1
        self.paid = action if self.place == 1 else self.paid
        return self.place % 3, self.paid * (-0.2, 0, 1)[self.place - 1], self.place == 3, False, {}


class Coins(gymnasium.Env):
    """Of nine bits, the first names the action that pays 1 more, beside noise that is twice as large."""

    observation_space, action_space = spaces.MultiBinary(9), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(2, size=9, dtype=np.int8)
        return self.bits, {}

    def step(self, action):
        return self.bits, (action == self.bits[0]) + self.np_random.normal(0, 2), True, False, {}


def play(record, steps, score_of, length=1, trials=0.2, explore=0.5):
    ways = []
    for step in range(steps):
        ways += record.way.tolist()
        ended = np.full(len(record.way), step % length == length - 1)
        record.add(np.array([score_of[way] for way in record.way]), ended, trials, explore, 0.9)
    return np.bincount(ways, minlength=4) / len(ways)


@pytest.mark.parametrize(("lanes", "length"), [(1, 1), (1, 7), (8, 20), (2, 10**9)])
def test_each_way_gets_its_share_and_the_better_side_leads_even_if_no_episode_ends(lanes, length, monkeypatch):
    monkeypatch.setattr("backtrail.planning.trials.LONGEST", 100)
    (record := Trials()).begin(lanes, USUAL)
    shares = play(record, 3000, {USUAL: 0, NETWORK: 0, PLAN: 0, EXPLORE: 9}, length)
    assert shares[[USUAL, NETWORK, PLAN, EXPLORE]] == pytest.approx([0.4, 0.1, 0.1, 0.4], abs=0.03)
    play(record, 3000, {USUAL: 0, NETWORK: 1, PLAN: 0, EXPLORE: 9}, length)
    assert not record.verdict and play(record, 1000, {USUAL: 0, NETWORK: 1, PLAN: 0, EXPLORE: 9}, length)[EXPLORE] == 0
    play(record, 4000, {USUAL: 0, NETWORK: 1, PLAN: 3, EXPLORE: 0}, length)
    assert record.verdict


def test_a_long_trial_of_the_network_takes_the_lead_before_it_ends():
    (record := Trials()).begin(1, NETWORK)
    record.judge(PLAN, 9)
    leads = [record.add(np.ones(1), np.zeros(1, bool), 0.2, 0, 1) or record.verdict for _ in range(6)]
    assert leads == [None] * 4 + [False] * 2


def test_the_lead_is_the_gap_in_standard_errors_and_one_trial_of_each_proves_nothing(monkeypatch):
    monkeypatch.setattr("backtrail.planning.trials.SHORTEST_MEMORY", 1e12)
    record = Trials()
    record.verdict = False
    for way, score in ((NETWORK, 1), (PLAN, 6)):
        record.judge(way, score)
    assert not record.verdict
    for way, score in ((NETWORK, 3), (PLAN, 6)):
        record.judge(way, score)
    assert record.verdict and record.lead == pytest.approx(4 / np.sqrt((2 + 8) / 4 + (0 + 8) / 4))


@pytest.mark.parametrize(("trials", "score"), [(0.25, 0.8), (0, 0)])
def test_where_two_states_look_alike_the_record_gives_the_lead_to_the_network(trials, score, seed, tmp_path):
    agent = bt.agents.EVA(*bt.spaces_of(Toll), seed=seed, planning={"trials": trials}, **QUICK)
    train(agent, Toll, 1200, n_envs=4, outdir=tmp_path)
    assert [bt.evaluate(x, Toll, 1).mean for x in (agent, bt.load(tmp_path))] == pytest.approx([score] * 2)


def test_lucky_draws_do_not_overrule_the_network(seed):
    agent = bt.agents.EVA(*bt.spaces_of(Coins), seed=seed, **QUICK | dict(update_interval=16, hidden_size=4, lr=0.01))
    train(agent, Coins, 6000, n_envs=16)
    states = np.int8(list(np.ndindex(*[2] * 9)))
    assert np.mean(agent.q_values(states, planned=True).argmax(1) == states[:, 0]) > 0.9


@pytest.mark.parametrize(("before", "after"), [((1, 1), (2, 0)), ((1, 1), (1, 0)), ((1, 0), (1, -1))])
def test_a_run_of_new_outcomes_replaces_what_the_old_rules_gave(before, after):
    agent = valuing_all_at(0)
    agent.replay.add_episodes([episode([0, room, 3], [0, 0], [r, 0]) for room, r in [before] * 100 + [after] * 2])
    assert planned(agent, 0)[0][0] == pytest.approx((100 * before[1] + 2 * after[1]) / 102)
    agent.replay.add_episodes([episode([0, after[0], 3], [0, 0], [after[1], 0])])
    assert planned(agent, 0)[0][0] == after[1]


def test_chance_is_not_taken_for_a_change_of_rules():
    agent, wins = valuing_all_at(0), np.random.default_rng(0).random(1000) < 0.3
    agent.replay.add_episodes([episode([0, 1], [0], [float(win)]) for win in wins])
    assert planned(agent, 0)[0][0] == pytest.approx(wins.mean())


@pytest.mark.parametrize("order", [1, -1])
def test_a_state_is_worth_the_mean_over_the_masks_that_it_comes_with(order):
    agent, open_door, shut = valuing_all_at(0), [1, 1], [1, 0]
    visits = [(open_door, 1, 8), (shut, 0, 0), (shut, 0, 0), (shut, 0, 0)][::order]
    agent.replay.add_episodes(
        [
            episode([0, 1, 2], [0, action], [0, reward], infos={"action_mask": np.array([[1, 1], mask, [1, 1]], bool)})
            for mask, action, reward in visits
        ]
    )
    assert planned(agent, 0)[0][0] == 0.5 * 8 / 4
    assert agent.q_values([1], planned=True, action_mask=[open_door])[0, 1] == 8


def test_a_mask_that_allows_nothing_at_a_time_limit_makes_no_new_state():
    agent, masks = valuing_all_at(10), {"action_mask": np.array([[1, 0], [1, 0], [0, 0]], bool)}
    agent.replay.add_episodes([episode([0, 0, 0], [0, 0], [-1, -1], False, infos=masks)] * 2)
    assert statistic(agent, "planning_states") == 1 and planned(agent, 0)[0][0] == pytest.approx(-2)


class Prefers(bt.parts.Planner):
    def __init__(self, action):
        self.action, self.steps = action, 0

    def on_step(self, step):
        self.steps += len(step.action)

    def values(self, situation):
        return np.float32([[self.action == 0, self.action == 1]] * len(situation.q))


@pytest.mark.parametrize(("planners", "networks"), [(0, 1), (1, 0)])
def test_your_own_planner_under_an_arbiter_leads_only_if_it_plays_better(planners, networks, tmp_path):
    planner = bt.parts.Arbiter(Prefers(planners), trials=0.5)
    agent = bt.agents.DQN(*bt.spaces_of(Toll), planner=planner, lr=0, dueling=False, **QUICK)
    agent.model.head.weight.data[:], agent.model.head.bias.data[networks] = 0, 1
    train(agent, Toll, 90, n_envs=2, outdir=tmp_path)
    loaded = bt.load(tmp_path, planner=bt.parts.Arbiter(again := Prefers(planners), trials=0.5))
    assert (statistic(agent, "planning_lead") > 0) == planners and again.steps == 90
    assert bt.evaluate(agent, Toll, 1).mean == bt.evaluate(loaded, Toll, 1).mean == pytest.approx(0.8)
