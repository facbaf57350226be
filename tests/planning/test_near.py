"""Joining near states, exploring, and the figure of both."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import backtrail as bt
from backtrail.planning import metric, neighbour_kernels
from backtrail.planning.neighbours import Neighbours
from tests.planning.test_graph import episode
from tests.toys import SMALL, Corridor, statistic, train, weights

FROZEN = dict(lr=0, update_interval=10**6, hidden_size=4)


class Lock(gymnasium.Env):
    """Thirty right choices in a row pay 1. A wrong one ends the episode, and each right one costs a little."""

    observation_space, action_space = spaces.Discrete(31), spaces.Discrete(2)
    code = np.random.default_rng(0).integers(2, size=30)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        right = bool(action == self.code[self.place])
        self.place += right
        return self.place, right * ((self.place == 30) - 0.001), self.place == 30 or not right, False, {}


class Bend(gymnasium.Env):
    """A noisy point must go right along a strip, and then up along another. It also sees two features of noise."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(4)

    def __init__(self, scale=1, offset=0, reward=1):
        self.scale, self.offset, self.reward = np.array(scale), offset, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(0.2, 0.8, 2), 0
        return self.seen(), {}

    def step(self, action):
        x, y = moved = (
            self.place + [(0.5, 0), (0, 0.5), (-0.5, 0), (0, -0.5)][action] + self.np_random.normal(0, 0.05, 2)
        )
        self.place, self.steps = moved if 0 < x < 6 and y > 0 and (y < 1 or x > 5) else self.place, self.steps + 1
        return self.seen(), self.reward * float(won := self.place[1] > 6), bool(won), self.steps == 60, {}

    def seen(self):
        return np.float32((np.append(self.place, self.np_random.normal(size=2)) + self.offset) * self.scale)


def linked(points, tries, links, gain):
    neighbours = Neighbours(tries.shape[1], points.shape[1], links)
    neighbours.arrays = neighbours.arrays._replace(node_point=np.float32(points))
    neighbours.link_by(gain, np.int32(tries))
    return neighbours.arrays


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_the_links_are_those_that_comparing_every_pair_gives(seed):
    rng = np.random.default_rng(seed)
    points, tries, gain = rng.normal(size=(400, 2)).cumsum(0), rng.random((400, 3)) < 0.4, rng.uniform(0.5, 3, 2)
    near = linked(points, tries, 4, gain)
    distance = np.linalg.norm((points[:, None] - points) * gain, axis=2) + np.diag([np.inf] * 400)
    nearest = np.sort(np.where(tries.T, distance[:, None], np.inf))[..., :4]
    expected = (nearest < neighbour_kernels.REACH) / (1 + nearest**4)
    assert near.node_weight == pytest.approx(expected, rel=1e-3)
    found = np.take_along_axis(distance[:, None], near.node_link, 2)
    assert found[expected > 0] == pytest.approx(nearest[expected > 0], rel=1e-4)


def test_the_links_are_weighted_so_that_their_mean_is_the_state_itself():
    points = np.random.default_rng(0).uniform(0, 10, (500, 2))
    near = linked(points, np.ones((500, 1)), 12, np.ones(2))
    inside = np.flatnonzero((abs(points - 5) < 4).all(1))
    links, weights, mix = (x[inside, 0] for x in (near.node_link, near.node_weight, near.node_mix))
    offsets = points[links] - points[inside, None]
    plain, balanced = (np.linalg.norm((x[..., None] * offsets).sum(1), axis=1) / x.sum(1) for x in (weights, mix))
    assert balanced.mean() < 0.05 * plain.mean() and mix.min() > 0 and mix.sum(1) == pytest.approx(weights.sum(1))


def test_the_metric_follows_the_units_and_leaves_out_what_nothing_drives(seed):
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=2000)
    speed = np.cumsum(2 * actions - 1 + rng.normal(0, 0.1, 2000))
    angle, goal = np.cumsum(speed) / 100, np.repeat(rng.normal(size=1000), 2)
    driven = [speed, angle]
    idle = [rng.normal(size=2000), rng.normal(size=2000).cumsum(), np.ones(2000)]
    points = np.column_stack([*driven, goal, *idle, 3 * rng.integers(2, size=2000)])
    before, after, taken = points[:-1:2], points[1::2], actions[1::2]
    gain = metric.gains(before, taken, after, 0.5)
    assert gain[0] == pytest.approx(1 / (0.5 * np.sqrt(1.005 * before[:, 0].std())), rel=0.02)
    assert gain[1] > 0 and gain[2] == pytest.approx(1 / (0.5 * goal.std()))
    assert gain[3:].tolist() == [0, 0, 0, metric.APART / 3]
    scale = 10 ** rng.uniform(-3, 3, 7)
    assert metric.gains((before + 5) * scale, taken, (after + 5) * scale, 0.5) * scale == pytest.approx(gain)
    assert not metric.gains(before[:, 5:], taken, after[:, 5:], 0.5).any()


@pytest.mark.parametrize(("links", "solved"), [(5, True), (0, False)])
def test_near_states_carry_a_reward_in_any_units_and_past_noise(links, solved, seed, tmp_path):
    def env():
        return Bend(scale=[1e-3, 50, 1e3, 1], offset=3, reward=1e3)

    agent = bt.agents.EVA(*bt.spaces_of(env), seed=seed, planning={"links": links}, **FROZEN)
    agent.model.head.weight.data[:] = 0
    train(agent, env, 5000 if solved else 1000, n_envs=4, outdir=tmp_path)
    returns = bt.evaluate(agent, env, 10).returns
    assert (np.mean(returns) > 750) == solved and bt.evaluate(bt.load(tmp_path), env, 10).returns == returns


def test_dropping_old_steps_keeps_the_values_and_follows_the_states_to_a_new_region():
    env, settings = Bend(), dict(FROZEN, replay_capacity=2000, planning={"trials": 0})
    agent = bt.agents.EVA(*bt.spaces_of(env), **settings)
    train(agent, env, 2000)
    graph = agent.loop.planner.graph
    graph.sweep(10**6, 0.99)
    again = graph.newest(graph.edges - 5, 0.99)
    before, after = (x.arrays.node_value[x.find(again.arrays.node_key[: again.nodes])] for x in (graph, again))
    assert before.std(0).max() > 0.01 and np.median(abs(after - before), 0).max() < 0.01
    env.offset = 100
    train(agent, env, 3000)
    assert agent.loop.planner.graph.neighbours.arrays.box[0, 0] > 80


def test_a_loaded_plan_without_the_lead_is_followed_if_trials_are_off_and_by_the_links_that_are_given(tmp_path):
    agent, at = bt.agents.EVA(*bt.spaces_of(Bend), **FROZEN), np.float32([[0.5, 0.5, 0, 0]])
    train(agent, Bend, 800, n_envs=8, outdir=tmp_path)
    agent.loop.planner.record.verdict = False
    agent.save(tmp_path / "behind")
    for planning, plans in (({}, False), ({"trials": 0}, True)):
        loaded = bt.load(tmp_path / "behind", planning=planning)
        assert (loaded.q_values(at, planned=True) != loaded.q_values(at)).any() == plans
    loaded = bt.load(tmp_path / "behind", planning={"trials": 0, "links": 0})
    assert (loaded.q_values(at, planned=True) == loaded.q_values(at)).all()


@pytest.mark.parametrize(("explore", "score"), [(0.9, 0.97), (0, 0)])
def test_the_planner_leads_to_what_is_untried_thirty_steps_away(explore, score, seed):
    agent = bt.agents.EVA(*bt.spaces_of(Lock), seed=seed, planning={"explore": explore}, **FROZEN)
    train(agent, Lock, 3000, n_envs=4)
    assert bt.evaluate(agent, Lock, 1).mean == pytest.approx(score, abs=0.03)


def test_explain_says_why_and_exploring_ends_when_all_is_tried(seed):
    agent, env, reasons = bt.agents.EVA(*bt.spaces_of(Corridor), seed=seed, **FROZEN), Corridor(), []
    obs, _ = env.reset()
    for _ in range(1500):
        obs, reward, done, cut, _ = env.step(agent.act(obs))
        reasons.append((why := agent.explain(0)).reason)
        assert why.reason == "explore" or (why.reason == "reward") == (why.action == why.values.argmax())
        agent.observe(obs, reward, done, cut)
        obs = env.reset()[0] if done or cut else obs
    assert "explore" in reasons[:100] and set(reasons[-200:]) == {"reward", "random"}
    with agent.eval_mode(policy="greedy"):
        agent.act(0)
    assert agent.explain(0).reason == "reward"


def test_neither_resuming_nor_evaluating_nor_explaining_changes_training(tmp_path):
    def make():
        return bt.agents.EVA(*bt.spaces_of(Bend), **SMALL | dict(replay_capacity=400, update_interval=16))

    train(alone := make(), Bend, 1200, n_envs=2)
    train(make(), Bend, 700, n_envs=2, outdir=tmp_path, eval_interval=300, eval_episodes=1)
    hook = [lambda env, agent, t: t % 50 or agent.explain(0)]
    train(resumed := make(), Bend, 1200, n_envs=2, outdir=tmp_path, resume=True, step_hooks=hook)
    assert statistic(alone, "n_plans") > 500 and torch.equal(weights(alone), weights(resumed))
    assert statistic(alone, "planning_lead") == statistic(resumed, "planning_lead")


def test_a_new_state_is_explained_by_the_nearest_steps_and_the_figure_shows_the_graph(tmp_path):
    agent = bt.agents.EVA(*bt.spaces_of(Bend), planning={"trials": 0}, **FROZEN)
    with pytest.raises(bt.BacktrailError, match="remembers nothing"):
        bt.plot_plan(agent)
    train(agent, Bend, 1500, n_envs=4)
    with agent.eval_mode():
        agent.act(np.float32([1, 0.5, 9, -9]))
    ways = agent.explain(0).trajectories
    assert {way.actions[0] for way in ways} == {0, 1, 2, 3}
    assert max(np.abs(way.observations[0, :2] - [1, 0.5]).max() for way in ways) < 1
    visited, valued, planned, *_ = bt.plot_plan(agent, tmp_path / "plan.pdf", (1, 0), ("up", "along")).axes
    shown = visited.collections[0].get_offsets()
    assert 500 < len(shown) <= statistic(agent, "planning_states") and shown[:, 1].max() > 3 and planned.lines
    assert valued.get_xlabel() == "Up" and (tmp_path / "plan.pdf").exists()
    for wrong, message in ((dict(features=(0, 4)), "from 0 to 3"), (dict(names="xy"), "each of the two")):
        with pytest.raises(bt.BacktrailError, match=message):
            bt.plot_plan(agent, **wrong)
    with pytest.raises(bt.BacktrailError, match="graph planner"):
        bt.plot_plan(bt.agents.DQN(*bt.spaces_of(Bend)))


def test_a_graph_with_links_keeps_only_its_newest_steps_and_links_only_to_those(monkeypatch):
    monkeypatch.setattr("backtrail.planning.neighbours.MOST_LINKED", 4 * 400)
    monkeypatch.setattr("backtrail.planning.neighbours.MOST_RELINKED", 4 * 10)
    agent = bt.agents.EVA(*bt.spaces_of(Bend), **FROZEN)
    train(agent, Bend, 1600, n_envs=4)
    graph = agent.loop.planner.graph
    near, tries = graph.neighbours.arrays, graph.arrays.node_tries
    node, action, rank = np.nonzero(near.node_weight[: graph.nodes])
    other = near.node_link[node, action, rank]
    distance = np.linalg.norm((near.node_point[node] - near.node_point[other]) * near.gain, axis=1)
    assert 380 < graph.nodes < 520 and len(node) > 4000 and tries[other, action].all() and distance.max() < 9


def test_the_figure_draws_a_grid_world_by_its_positions_also_after_loading(tmp_path):
    def env():
        return gymnasium.make("FrozenLake-v1", desc=["SFF", "FHG"], is_slippery=False)

    train(bt.agents.EVA(*bt.spaces_of(env), gamma=0.5, **FROZEN), env, 300, n_envs=2, outdir=tmp_path)
    figure = bt.plot_plan(bt.load(tmp_path), position=lambda cell: divmod(cell.item(), 3))
    cells = figure.axes[1].collections[0].get_array().filled(-1)
    assert cells.tolist() == [[0.25, 0.5, 1], [0.125, -1, -1]] and figure.axes[1].yaxis_inverted()
    assert figure.axes[2].lines[0].get_xydata().tolist() == [[0, 0], [1, 0], [2, 0]]
    for path, position, message in (
        (tmp_path, None, "Give position="),
        (tmp_path, int, "a row and a column"),
        (tmp_path / "final", int, "has its checkpoint"),
    ):
        with pytest.raises(bt.BacktrailError, match=message):
            bt.plot_plan(bt.load(path), position=position and (lambda cell: cell.item()))


def test_the_figure_gives_each_of_many_actions_its_own_look():
    agent = bt.agents.EVA(spaces.MultiDiscrete([11, 2]), spaces.Discrete(11), **FROZEN)
    agent.replay.add_episodes([episode([[a, 0], [a, 1]], [a], [9]) for a in range(11)])
    handles = bt.plot_plan(agent).legends[0].legend_handles[:-1]
    assert len({(handle.get_color(), handle.get_marker()) for handle in handles}) == 11
