import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import backtrail as bt
from backtrail.planning import memory as memory_module
from backtrail.planning.memory import Keys, Memory
from backtrail.planning.value_buffer import ValueBuffer
from backtrail.replay.store import Store
from tests.toys import SMALL, Corridor, Counter, statistic, train, weights

PUBLISHED = {"planner": "TrajectoryPlanner"}


def filled(rng, steps, draw, key_size=None):
    keys = Keys(6, key_size)
    memory = Memory(Store(300, 3, [], {**keys.columns(), "illegal": ((2,), bool)}), keys)
    for _ in range(steps):
        memory.store.begin_step(())
        memory.write(memory.store.newest_slots, draw(3))
        memory.store.add(np.zeros(3, int), np.zeros(3), np.zeros(3, bool), rng.random(3) < 0.2, ())
    return memory


@given(st.integers(0, 10**6), st.sampled_from([1, 20, 250]), st.sampled_from([None, 3]))
def test_search_finds_the_nearest_rows_that_have_an_action(seed, steps, key_size):
    rng = np.random.default_rng(seed)
    memory = filled(rng, steps, lambda n: rng.normal(size=(n, 6)).astype(np.float32), key_size)
    queries, slots = memory.keys(rng.normal(size=(4, 6)).astype(np.float32)), np.flatnonzero(memory.store.has_action)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_module, "CHUNK", 128)
        ids, found = memory.nearest(queries, 5)
    for query, row, flags in zip(queries, ids, found):
        nearest = sorted(slots, key=lambda slot: float((memory.keys_at(np.array([slot])) - query).norm()))[:5]
        assert row[flags].tolist() == memory.store.ids_of(np.array(nearest)).tolist()


def test_of_equally_near_rows_the_newest_are_followed():
    memory = filled(np.random.default_rng(0), 250, lambda n: np.ones((n, 6), np.float32))
    newest = np.sort(memory.store.ids_of(np.flatnonzero(memory.store.has_action)))[::-1][:5]
    assert memory.nearest(torch.ones(1, 6), 5)[0][0].tolist() == newest.tolist()


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_the_value_buffer_averages_each_lanes_own_nearest_recent_rows(seed, count):
    rng, buffer, plain = np.random.default_rng(seed), ValueBuffer(2, 7, 3, 2), [[], []]
    for size in rng.integers(1, 12, size=3):
        keys, values = rng.normal(size=(2, size, 3)).astype(np.float32), rng.normal(size=(2, size, 2))
        valid = (rng.random((2, size)) < 0.6) | (np.arange(size) == 0)
        buffer.add(torch.from_numpy(keys), values, valid, np.zeros((2, size), int))
        queries = rng.normal(size=(2, 3)).astype(np.float32)
        for lane, mean in enumerate(buffer.mean_of_nearest(torch.from_numpy(queries), count)):
            plain[lane] = [*plain[lane], *zip(keys[lane, valid[lane]], values[lane, valid[lane]])][-7:]
            nearest = sorted(plain[lane], key=lambda pair, lane=lane: np.linalg.norm(pair[0] - queries[lane]))[:count]
            assert mean == pytest.approx(np.mean([value for _, value in nearest], 0), abs=1e-5)


@pytest.mark.parametrize(("recurrent", "values"), [(False, "stored"), (True, "stored"), (False, "fresh")])
def test_planning_alone_finds_a_reward_on_the_last_step_and_still_does_after_loading(recurrent, values, seed, tmp_path):
    # A plan follows the newest of equally near trajectories, and ten may hold no win while the agent explores.
    planning = bt.Planning(values=values, trajectories=50)
    settings = dict(lr=0, update_interval=200, explorer="ConstantEpsilonGreedy(0.4)", planning=planning, **PUBLISHED)
    agent = bt.agents.EVA(*bt.spaces_of(Corridor), recurrent=recurrent, head="Scalar()", seed=seed, **settings)
    # One untrained network in 16 is right by chance, so lean this one to the second action. Rescaling doubles the gap.
    agent.model.head.bias.data[-1] = 0.02 if recurrent else 0.05
    before = weights(agent)
    train(agent, Corridor, 3000, outdir=tmp_path)
    assert torch.equal(weights(agent), before) and statistic(agent, "planning_changed_action") > 0.05
    assert bt.evaluate(agent, Corridor, 3).mean == bt.evaluate(bt.load(tmp_path), Corridor, 3).mean == 1
    assert bt.evaluate(bt.load(tmp_path, memory_weight=0), Corridor, 3).mean == 0


@pytest.mark.parametrize("recurrent", [False, True])
def test_with_no_memory_weight_eva_is_exactly_dqn(recurrent):
    kinds = [
        (bt.agents.DQN, {}),
        (bt.agents.EVA, {"memory_weight": 0}),
        (bt.agents.EVA, {**PUBLISHED, "memory_weight": 1}),
    ]
    agents = [
        cls(*bt.spaces_of("CartPole-v1"), recurrent=recurrent, explorer="ConstantEpsilonGreedy(0.3)", **more, **SMALL)
        for cls, more in kinds
    ]
    for agent in agents:
        train(agent, "CartPole-v1", 300, n_envs=2)
    assert torch.equal(weights(agents[0]), weights(agents[1])) and not torch.equal(
        weights(agents[0]), weights(agents[2])
    )


@pytest.mark.parametrize("rescaling", [False, True])
def test_one_remembered_step_is_enough_and_is_mixed_in_reward_units(rescaling):
    agent = bt.agents.EVA(*bt.spaces_of(Counter), memory_weight=0.25, **PUBLISHED, value_rescaling=rescaling)
    action = agent.act([0.0])
    agent.observe([1.0], 8.0, True, False)
    expected = agent.q_values([[0.0]])
    expected[0, action] = 0.75 * expected[0, action] + 0.25 * 8
    assert agent.q_values([[0.0]], planned=True) == pytest.approx(expected, abs=1e-4)
    agent.act([0.0])
    assert statistic(agent, "n_plans") == 1


@pytest.mark.parametrize("truncated", [False, True])
def test_a_trajectory_that_stops_without_terminating_ends_on_the_value_of_its_true_last_state(truncated):
    model = torch.nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[1.0], [2.0]])
    agent = bt.agents.EVA(*bt.spaces_of(Counter), model=model, memory_weight=1, gamma=0.5, **PUBLISHED)
    action = agent.act([1.0])
    agent.observe([10.0], 1.0, False, truncated)
    assert agent.q_values([[1.0]], planned=True)[0, action] == 1 + 0.5 * 20


@pytest.mark.parametrize("recurrent", [False, True])
def test_fresh_and_stored_values_agree_while_the_weights_stand_still(recurrent):
    values = []
    for source in ("stored", "fresh"):
        settings = dict(
            SMALL, replay_capacity=120, sequence_length=4, burn_in=2, **PUBLISHED, planning={"values": source}
        )
        agent = bt.agents.EVA(
            *bt.spaces_of("CartPole-v1"), lr=0, recurrent=recurrent, explorer="ConstantEpsilonGreedy(1)", **settings
        )
        train(agent, "CartPole-v1", 200, n_envs=2)
        values.append(agent.q_values(np.zeros((3, 4)), planned=True))
    assert values[0] == pytest.approx(values[1], abs=2e-3)


@pytest.mark.parametrize("capacity", [100, 2000])
def test_a_loaded_agent_plans_as_it_did_and_its_memory_can_be_trimmed(tmp_path, capacity):
    for rows in (None, 40):
        agent = bt.agents.EVA(
            *bt.spaces_of("CartPole-v1"),
            **dict(SMALL, replay_capacity=capacity),
            **PUBLISHED,
            planning={"saved_rows": rows},
        )
        train(agent, "CartPole-v1", 300, n_envs=2)
        agent.save(tmp_path / str(rows))
    obs = np.random.default_rng(0).normal(size=(5, 4)) * 0.05
    np.testing.assert_allclose(bt.load(tmp_path / "None").q_values(obs, True), agent.q_values(obs, True), atol=1e-6)
    trimmed = torch.load(tmp_path / "40" / "memory.pt", weights_only=True)
    assert len(trimmed["embedding"]) == 40
    assert not np.allclose(bt.load(tmp_path / "40").q_values(obs, True), agent.q_values(obs))


def test_an_explanation_shows_the_trajectory_that_was_planned_along():
    agent = bt.agents.EVA(
        *bt.spaces_of(Corridor), gamma=0.5, lr=0, **PUBLISHED, planning={"neighbours": 1, "trajectories": 1}
    )
    agent.model.head.bias.data[:] = -10
    ends = [False] * 3 + [True]
    steps = dict(actions=[1, 0, 1, 1], rewards=[0, 0, 0, 8], terminations=ends, truncations=[False] * 4)
    agent.replay.add_episodes([dict(steps, observations=np.arange(5))])
    with agent.eval_mode():
        agent.act(1)
    (trajectory,) = agent.explain(0).trajectories
    assert trajectory.observations.ravel().tolist() == [1, 2, 3] and trajectory.actions.tolist() == [0, 1, 1]
    assert trajectory.values.tolist() == [2, 4, 8] and agent.explain(0).planned_values[0] == 2
