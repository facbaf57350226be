import collections

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import backtrail as bt
from backtrail.cli import main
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
@given(st.integers(0, 10**6))
def test_the_values_are_those_of_value_iteration_on_the_steps_that_replay_holds(seed):
    rng = np.random.default_rng(seed)
    agent = valuing_all_at(1, explorer="ConstantEpsilonGreedy(1)", seed=seed, planning=PLAIN)
    obs = rng.integers(8, size=3)
    for _ in range(40):
        agent.batch_act(obs)
        obs, (done, cut, unnoticed) = rng.integers(8, size=3), rng.random((3, 3)) < 0.15
        agent.batch_observe(obs, rng.normal(size=3), done, cut)
        obs = np.where(done | cut | unnoticed, rng.integers(8, size=3), obs)
    agent.batch_act(obs)
    outcomes, q = collections.defaultdict(list), np.full((8, 2), 0.8)
    for held in agent.replay.episodes():
        rooms = held["observations"]
        for room, action, *outcome in zip(rooms, held["actions"], held["rewards"], held["terminations"], rooms[1:]):
            outcomes[room, action].append(outcome)
    for _ in range(40):
        for pair, some in outcomes.items():
            q[pair] = np.mean([reward + 0.5 * (not done) * q[room].max() for reward, done, room in some])
    agent.loop.planner.graph.sweep(5000, 0.5)
    found = np.array(planned(agent, *range(8)))
    assert [found[pair] for pair in outcomes] == pytest.approx([q[pair] for pair in outcomes], abs=1e-5)


def test_a_graph_that_outgrows_its_arrays_keeps_every_state():
    agent = bt.agents.EVA(*bt.spaces_of(Counter), gamma=1, hidden_size=4, planning=PLAIN)
    agent.replay.add_episodes([episode(np.arange(3001)[:, None] / 3000, [0] * 3000, [0] * 2999 + [1e6])])
    assert statistic(agent, "planning_states") == 3000 and agent.q_values([[0.0]], planned=True)[0, 0] == 1e6


@pytest.mark.parametrize("recurrent", [False, True])
def test_planning_alone_solves_a_task_and_still_does_after_loading(recurrent, seed, tmp_path):
    settings = dict(
        lr=0, update_interval=500, explorer="ConstantEpsilonGreedy(1)", recurrent=recurrent, head="Scalar()"
    )
    agent = bt.agents.EVA(*bt.spaces_of(Corridor), seed=seed, **settings)
    agent.model.head.bias.data[-1] = 0.05  # so that the network is not right by chance
    train(agent, Corridor, 800, outdir=tmp_path)
    loaded = bt.load(tmp_path)
    assert bt.evaluate(agent, Corridor, 3).mean == bt.evaluate(loaded, Corridor, 3).mean == 1
    assert bt.evaluate(bt.load(tmp_path, memory_weight=0), Corridor, 3).mean == 0
    with loaded.eval_mode():
        loaded.act(0)
    assert [(x.rewards.sum(), x.observations[0].item()) for x in loaded.explain(0).trajectories] == [(0, 0), (1, 0)]
    assert loaded.explain(0).trajectories[1].observations.ravel().tolist() == [0, 1, 2, 3]
    without_run = bt.load(tmp_path / "final")
    with without_run.eval_mode():
        without_run.act(0)
    assert [x.observations for x in without_run.explain(0).trajectories] == [None, None]
    with pytest.warns(UserWarning, match="starts afresh"):
        published = bt.load(tmp_path, planner="TrajectoryPlanner")
    assert published.memory_weight == 0.4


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


def test_an_outcome_is_forgotten_once_replay_has_lost_it_and_one_that_recurs_stays():
    agent = valuing_all_at(0, replay_capacity=100)
    agent.replay.add_episodes([episode([0, 1], [0], [5]), episode([2, 3], [1], [7])])
    assert planned(agent, 0, 2) == [[5, 0], [0, 7]]
    for _ in range(120):
        agent.replay.add_episodes([episode([2, 3], [1], [7])])
    assert planned(agent, 0, 2) == [[0, 0], [0, 7]] and statistic(agent, "planning_states") == 1


def test_a_loaded_agent_that_trains_on_keeps_its_graph_and_counts_added_steps_once(tmp_path):
    agent = valuing_all_at(0)
    agent.replay.add_episodes([episode([0, 1, 2], [1, 0], [0, 8])])
    agent.save(tmp_path)
    loaded = bt.load(tmp_path)
    loaded.replay.add_episodes([episode([3, 0], [1], [0], False)])
    loaded.batch_act([3, 3])  # which shares replay out among two lanes
    (way,) = loaded.explain(0).trajectories
    assert way.values.tolist() == [2, 4, 8] and way.counts.tolist() == [1, 1, 1] and way.observations is None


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


def test_planning_is_off_while_states_seldom_repeat_and_then_saves_no_memory(tmp_path):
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
        settings = dict(
            SMALL, replay_capacity=100, planning={"min_repeats": 0.05}, optimization={"lr_decay_steps": 300}
        )
        return bt.agents.EVA(*bt.spaces_of(env), **settings, **schedules, **more)

    train(alone := make(), env, 300, n_envs=2)
    train(make(), env, 170, n_envs=2, outdir=tmp_path, eval_interval=50, eval_episodes=1)
    train(resumed := make(), env, 300, n_envs=2, outdir=tmp_path, resume=True)
    assert statistic(alone, "planning_changed_action") > 0 and torch.equal(weights(alone), weights(resumed))
    assert statistic(alone, "planning_lead") == statistic(resumed, "planning_lead")


def test_saved_rows_keeps_the_newest_steps(tmp_path):
    agent = bt.agents.EVA(*ROOMS, planning={"saved_rows": 1})
    agent.replay.add_episodes([episode([0, 1], [0], [5]), episode([2, 3], [1], [7])])
    agent.save(tmp_path)
    loaded = bt.load(tmp_path)
    assert planned(loaded, 2)[0][1] == 7 and planned(loaded, 0) == loaded.q_values([0]).tolist()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, ("GraphPlanner()", 1)),
        ({"memory_weight": 0}, ("none", 0)),
        ({"planner": "none"}, ("none", 0)),
        ({"preset": "paper"}, ("TrajectoryPlanner()", 0.4)),
        ({"preset": "paper", "planner": bt.parts.GraphPlanner()}, ("GraphPlanner()", 1)),
        ({"planner": "TrajectoryPlanner"}, ("TrajectoryPlanner()", 0.4)),
    ],
)
def test_which_planner_the_arguments_choose_and_a_saved_agent_keeps(arguments, expected, tmp_path):
    (agent := bt.agents.EVA(*ROOMS, **arguments, replay_capacity=100)).save(tmp_path)
    for one in (agent, bt.load(tmp_path)):
        assert (one.description()["parts"]["planner"], one.memory_weight) == expected


def test_a_loaded_dqn_may_be_given_a_planner(tmp_path):
    bt.agents.DQN(*ROOMS).save(tmp_path)
    assert bt.load(tmp_path, planner="TrajectoryPlanner").memory_weight == 0.4
    assert isinstance(bt.load(tmp_path, memory_weight=0.5).loop.planner, bt.parts.GraphPlanner)
    with pytest.raises(ValueError, match="Leave one out"):
        bt.agents.DQN(*ROOMS, planner="none", memory_weight=0.5)


def test_evaluation_reports_what_planning_changed_and_the_score_without_it(tmp_path):
    agent = bt.agents.EVA(*bt.spaces_of(Corridor), lr=0, dueling=False, explorer="ConstantEpsilonGreedy(1)")
    agent.model.head.bias.data[:] = torch.tensor([0, 0.5])  # wrong in one room of the four
    result = train(agent, Corridor, 600, outdir=tmp_path, eval_interval=600, eval_episodes=3).greedy
    assert (result.mean, result.mean_without_planning, result.planning_changed) == (1, 0, 0.25)
    assert "without planning, which changed 25% of actions" in str(result) and agent.explain(0).trajectories
    row = dict(zip(*(line.split("\t") for line in (tmp_path / "scores.txt").read_text().splitlines())))
    assert (row["mean"], row["greedy_without_planning"], row["greedy_planning_changed"]) == ("1.0", "0.0", "0.25")
    assert bt.evaluate(bt.load(tmp_path, memory_weight=0), Corridor, 1).planning_changed is None
    main(["report", str(tmp_path), f"--out={tmp_path}/report.html"])
    header, _, row = [x for x in (tmp_path / "report.md").read_text().splitlines() if x.startswith("|")][:3]
    assert [line.split("|")[-2].strip() for line in (header, row)] == ["Greedy without planning", "0.00"]


def test_an_agent_is_exported_only_if_its_network_plays_as_well_or_that_alone_is_asked_for(tmp_path):
    agent, out = bt.agents.EVA(*bt.spaces_of(Corridor), lr=0, dueling=False, hidden_size=4), tmp_path / "q.onnx"
    agent.model.head.weight.data[:], agent.model.head.bias.data[:] = 0, torch.tensor([0, 0.5])
    agent.replay.add_episodes([episode([0, 1, 2, 3, 4], [1, 0, 1, 1], [0, 0, 0, 1])])
    with pytest.raises(bt.BacktrailError, match="Evaluate it first"):
        bt.export(agent, out)
    bt.evaluate(agent, Corridor, 1)
    agent.save(tmp_path)
    with pytest.raises(bt.BacktrailError, match=r"scored 1\.00 with it and 0\.00 without"):
        bt.export(bt.load(tmp_path), out)
    assert not out.exists()
    main(["export", str(tmp_path), f"--out={out}", "--without-planning"])
    bt.evaluate(agent, Corridor, 1, max_episode_steps=1)  # in which the plan gains nothing
    assert out.exists() and bt.export(agent, out) == (["obs"], ["q_values"])


def test_while_planning_is_off_the_graph_takes_in_few_steps_and_still_notices_when_states_repeat(monkeypatch):
    monkeypatch.setattr("backtrail.planning.graph_values.RECENT_STEPS", 32)
    agent = bt.agents.EVA(spaces.Discrete(1000), spaces.Discrete(2), hidden_size=4, lr=0)
    for obs in [*range(0, 900, 2), *[900, 902, 904] * 40]:
        agent.act(obs)
        agent.observe(obs + 1, 0.0, False, True)
    assert statistic(agent, "planning_states") < 350 and statistic(agent, "planning_repeats") > 0.7
