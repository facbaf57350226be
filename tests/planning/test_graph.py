import collections
import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import backtrail as bt
from backtrail.planning.value_errors import RECENT, ValueErrors
from tests.toys import SMALL, Corridor, Counter, Cue, Masked, Sampled, statistic, train, weights

ROOMS = spaces.Discrete(8), spaces.Discrete(2)
PLAIN = dict(trials=0, explore=0, links=0)


def episode(observations, actions, rewards, terminates=True, **more):
    last = np.arange(len(actions)) == len(actions) - 1
    ends = dict(terminations=last & terminates, truncations=last & (not terminates))
    return dict(observations=np.array(observations), actions=actions, rewards=rewards, **ends, **more)


def valuing_all_at(value, **settings):
    """An agent whose network never changes."""
    agent = bt.agents.EVA(*ROOMS, dueling=False, hidden_size=4, gamma=0.5, lr=0, **settings)
    agent.model.head.weight.data[:], agent.model.head.bias.data[:] = 0, value
    return agent


def planned(agent, *rooms):
    return agent.q_values(list(rooms), planned=True).tolist()


def test_a_value_crosses_from_one_trajectory_to_another_at_an_equal_state():
    agent = valuing_all_at(0)
    agent.replay.add_episodes([episode([0, 1, 2], [1, 0], [0, 0]), episode([3, 1, 4, 5], [0, 1, 1], [0, 0, 8])])
    assert planned(agent, 0, 1, 6) == [[0, 2], [0, 4], [0, 0]]


def test_chance_is_averaged_and_an_explanation_shows_each_outcome():
    agent = valuing_all_at(0, memory_weight=0.25)
    agent.replay.add_episodes([episode([0, 1, 2], [1, 0], [1, 8]), *[episode([0, 3], [1], [r]) for r in (0.5, 0.5, 2)]])
    with pytest.raises(RuntimeError, match="batch_act first"):
        agent.explain(0)
    with agent.eval_mode():
        agent.batch_act([7, 0])
    unknown, known = agent.explain(0), agent.explain(1)
    assert unknown.trajectories == [] and (known.action, known.planned_values[1], known.values[1]) == (1, 2, 0.5)
    often, once = known.trajectories
    assert (often.counts.tolist(), often.rewards.tolist()) == ([3], [1])
    assert (once.observations.ravel().tolist(), once.actions.tolist(), once.values.tolist()) == ([0, 1], [1, 0], [2, 8])
    with pytest.raises(ValueError, match="from 0 to 1"):
        agent.explain(2)


def test_an_untried_action_has_the_networks_value_less_the_doubt_and_an_illegal_one_has_none():
    agent, masks = valuing_all_at(10), {"action_mask": np.array([[1, 1], [1, 0], [1, 1]], bool)}
    agent.replay.add_episodes([episode([0, 1], [0], [1], False), episode([2, 3, 4], [0, 0], [0, -2], infos=masks)])
    assert planned(agent, 0, 2, 7) == [[1 + 0.5 * 8, 8], [0.5 * -2, 8], [10, 10]]


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([60, 2000]))
def test_the_values_are_those_of_value_iteration_on_the_steps_that_replay_holds(seed, capacity):
    rng = np.random.default_rng(seed)
    agent = valuing_all_at(1, replay_capacity=capacity, explorer="ConstantEpsilonGreedy(1)", seed=seed, planning=PLAIN)
    obs, forgot = rng.integers(8, size=3), False
    for step in range(200):
        agent.batch_act(obs)
        if step > 40 and (capacity > 60 or (forgot := agent.loop.notes.advisor.planner.rows_added == capacity)):
            break
        obs, (done, cut, unnoticed) = rng.integers(8, size=3), rng.random((3, 3)) < 0.15
        agent.batch_observe(obs, rng.normal(size=3), done, cut)
        obs = np.where(done | cut | unnoticed, rng.integers(8, size=3), obs)
    assert forgot == (capacity == 60)
    outcomes, q = collections.defaultdict(list), np.full((8, 2), 0.8)
    for held in agent.replay.episodes():
        rooms = held["observations"]
        for room, action, *outcome in zip(rooms, held["actions"], held["rewards"], held["terminations"], rooms[1:]):
            outcomes[room, action].append(outcome)
    for _ in range(40):
        for pair, some in outcomes.items():
            q[pair] = np.mean([reward + 0.5 * (not done) * q[room].max() for reward, done, room in some])
    agent.loop.notes.advisor.planner.graph.sweep(5000, 0.5)
    found = np.array(planned(agent, *range(8)))
    assert [found[pair] for pair in outcomes] == pytest.approx([q[pair] for pair in outcomes], abs=1e-5)


def test_a_graph_that_outgrows_its_arrays_keeps_every_state():
    agent = bt.agents.EVA(*bt.spaces_of(Counter), gamma=1, hidden_size=4, planning=PLAIN)
    agent.replay.add_episodes([episode(np.arange(3001)[:, None] / 3000, [0] * 3000, [0] * 2999 + [1e6])])
    assert statistic(agent, "planning_states") == 3000 and agent.q_values([[0.0]], planned=True)[0, 0] == 1e6


@pytest.mark.parametrize("recurrent", [False, True])
def test_planning_alone_solves_a_task_and_still_does_after_loading(recurrent, seed, tmp_path):
    settings = dict(lr=0, update_interval=500, explorer="ConstantEpsilonGreedy(1)", recurrent=recurrent)
    agent = bt.agents.EVA(*bt.spaces_of(Corridor), seed=seed, **settings)
    agent.model.head.bias.data[-1] = 0.05  # so that the network is not right by chance
    train(agent, Corridor, 800, outdir=tmp_path)
    loaded = bt.load(tmp_path)
    assert bt.evaluate(agent, Corridor, 3).mean == bt.evaluate(loaded, Corridor, 3).mean == 1
    assert bt.evaluate(bt.load(tmp_path, memory_weight=0), Corridor, 3).mean == 0
    with loaded.eval_mode():
        loaded.act(0)
    assert [(x.rewards.sum(), x.observations) for x in loaded.explain(0).trajectories] == [(0, None), (1, None)]
    with pytest.warns(UserWarning, match="starts afresh"):
        published = bt.load(tmp_path, planning={"neighbours": 3})
    assert (published.planning.method, published.memory_weight) == ("trajectories", 0.4)


def test_a_recurrent_agent_joins_only_equal_histories():
    agent = bt.agents.EVA(*bt.spaces_of(Cue), recurrent=True, lr=0, update_interval=10**6, hidden_size=4)
    env, cues = Cue(delay=1), []
    for cue, action in np.ndindex(2, 2):
        cues += [np.float32([2 * cue - 1, 0])]
        rewards = [0, 1 if action == cue else -1]
        agent.replay.add_episodes(
            [episode(np.float32([cues[-1], [0, 1], [0, 0]]), [first, action], rewards) for first in (0, 1)]
        )
    assert bt.evaluate(agent, lambda: Cue(delay=1), 16).mean == 1
    with agent.eval_mode():
        obs, *_ = env.step(agent.act(env.reset(seed=0)[0]))
        agent.observe(obs, 0, False, False)
        before_acting = agent.q_values([obs], planned=True)
        agent.act(obs)
        assert before_acting[0, env.cue] == 1 and np.array_equal(before_acting, agent.q_values([obs], planned=True))


@pytest.mark.parametrize(
    ("env", "more"),
    [
        (Corridor, {"memory_weight": 0}),
        ("CartPole-v1", {}),
        (lambda: Sampled(spaces.Box(0, 1, (3,))), {"recurrent": True, "memory_weight": 0.4}),
    ],
)
def test_it_is_exactly_dqn_with_no_weight_or_where_no_state_repeats(env, more):
    common = dict(SMALL, recurrent="recurrent" in more, explorer="ConstantEpsilonGreedy(0.3)")
    agents = bt.agents.DQN(*bt.spaces_of(env), **common), bt.agents.EVA(*bt.spaces_of(env), **common | more)
    for agent in agents:
        train(agent, env, 200, n_envs=2)
    assert torch.equal(*map(weights, agents))


def test_it_rests_while_states_seldom_repeat_and_then_saves_no_memory(tmp_path):
    def env():
        return Sampled(spaces.Box(0, 1, (3,)))

    agent = bt.agents.EVA(*bt.spaces_of(env), update_interval=10**6)
    train(agent, env, 500, outdir=tmp_path)
    assert statistic(agent, "planning_repeats") == statistic(agent, "n_plans") == 0
    assert not (tmp_path / "final/memory.pt").exists()


@pytest.mark.parametrize("env", [Masked, lambda: gymnasium.make("FrozenLake-v1")])
@pytest.mark.parametrize(
    "more", [{}, {"recurrent": True, "sequence_length": 4, "burn_in": 2}, {"noisy": True, "head": "Quantile(4)"}]
)
def test_neither_resuming_nor_evaluating_changes_training(env, more, tmp_path):
    def make():
        schedules = dict(memory_weight="Linear(1, 0.5, steps=300)", gamma="Linear(0.9, 0.99, steps=300)")
        settings = dict(SMALL, replay_capacity=100, planning={"min_repeats": 0.05})
        return bt.agents.EVA(*bt.spaces_of(env), **settings, **schedules, **more)

    train(alone := make(), env, 300, n_envs=2)
    train(make(), env, 170, n_envs=2, outdir=tmp_path, eval_interval=50, eval_episodes=1)
    train(resumed := make(), env, 300, n_envs=2, outdir=tmp_path, resume=True)
    assert statistic(alone, "planning_changed_action") > 0 and torch.equal(weights(alone), weights(resumed))
    assert statistic(alone, "planned_value_error") == statistic(resumed, "planned_value_error")


def test_saved_rows_keeps_the_newest_steps(tmp_path):
    agent = bt.agents.EVA(*ROOMS, planning={"saved_rows": 1})
    agent.replay.add_episodes([episode([0, 1], [0], [5]), episode([2, 3], [1], [7])])
    agent.save(tmp_path)
    loaded = bt.load(tmp_path)
    assert planned(loaded, 2)[0][1] == 7 and planned(loaded, 0) == loaded.q_values([0]).tolist()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, ("graph", 1, 1)),
        ({"memory_weight": 0.4, "target": "Munchausen()"}, ("graph", 0.4, 1)),
        ({"planning": {"method": "trajectories"}}, ("trajectories", 0.4, 1)),
        ({"planner": "none"}, ("graph", 0, 1)),
        ({"preset": "paper"}, ("trajectories", 0.4, 1)),
        ({"planner": "TrajectoryPlanner"}, ("trajectories", 0.4, 1)),
        ({"planning": bt.Planning(neighbours=5)}, ("trajectories", 0.4, 1)),
    ],
)
def test_which_planner_the_arguments_choose(arguments, expected):
    agent = bt.agents.EVA(*ROOMS, **arguments)
    assert (agent.planning.method, agent.memory_weight, agent.planning.teach) == expected


def test_an_atari_agent_that_was_saved_without_min_tries_keeps_its_planner(tmp_path):
    bt.agents.EVA(*bt.spaces_of("pong"), planning={"min_repeats": 0.5, "teach": 1}).save(tmp_path / "old")
    described = json.loads((tmp_path / "old/agent.json").read_text())
    del described["settings"]["planning"]["min_tries"]
    (tmp_path / "old/agent.json").write_text(json.dumps(described))
    assert bt.load(tmp_path / "old").planning == bt.Planning(min_repeats=0.5)


@pytest.mark.parametrize("steps", [30, 2 * RECENT + 7])
def test_the_logged_errors_are_against_the_discounted_returns_that_followed(steps):
    rng, errors = np.random.default_rng(steps), ValueErrors()
    values, rewards = rng.normal(size=(steps, 2, 3)), rng.normal(size=(steps, 3))
    terminal, truncated = rng.random((2, steps, 3)) < [0.2, 0.02, 0]
    for t in range(steps):
        errors.predict(values[t, 0, :, None], values[t, 1, :, None], np.zeros(3, int))
        errors.observe(rewards[t], terminal[t], terminal[t] | truncated[t], None)
    plain = []
    for lane in range(3):
        following = 0
        for t in reversed(range(max(steps - RECENT + 1, 0), steps)):
            if (truncated[t, lane] or t == steps - 1) and not terminal[t, lane]:
                following = values[t, 0, lane]
            else:
                following = rewards[t, lane] + 0.99 * following * (not terminal[t, lane])
                plain.append(abs(values[t, :, lane] - following))
    assert [error for _, error in errors.means(0.99)] == pytest.approx(np.mean(plain, 0), rel=1e-4)


def test_evaluation_reports_what_planning_changed_and_the_score_without_it(tmp_path):
    agent = bt.agents.EVA(*bt.spaces_of(Corridor), lr=0, dueling=False, explorer="ConstantEpsilonGreedy(1)")
    agent.model.head.bias.data[:] = torch.tensor([0, 0.5])  # wrong in one room of the four
    result = train(agent, Corridor, 600, outdir=tmp_path, eval_interval=600, eval_episodes=3).greedy
    assert (result.mean, result.mean_without_planning, result.planning_changed) == (1, 0, 0.25)
    assert "without planning, which changed 25% of actions" in str(result) and agent.explain(0).trajectories
    row = dict(zip(*(line.split("\t") for line in (tmp_path / "scores.txt").read_text().splitlines())))
    assert (row["mean"], row["greedy_without_planning"], row["greedy_planning_changed"]) == ("1.0", "0.0", "0.25")
    assert bt.evaluate(bt.load(tmp_path, memory_weight=0), Corridor, 1).planning_changed is None


def test_while_no_state_repeats_the_graph_keeps_only_the_newest_steps(monkeypatch):
    monkeypatch.setattr("backtrail.planning.graph_planner.RESTING_VALUES", 200)
    monkeypatch.setattr("backtrail.planning.graph_planner.RECENT_STEPS", 50)
    agent, states = bt.agents.EVA(spaces.Discrete(1000), spaces.Discrete(2), hidden_size=4, lr=0), []
    for obs in [*range(0, 900, 2), *list(range(900, 940, 2)) * 10]:
        agent.act(obs)
        agent.observe(obs + 1, 0.0, False, True)
        states.append(statistic(agent, "planning_states"))
    assert max(states) < 300 and statistic(agent, "planning_repeats") > 0.9
