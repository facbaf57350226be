"""The network learns to take the plan's actions."""

import numpy as np
import pytest
import torch

import backtrail as bt
from backtrail.ops import margin_loss
from backtrail.planning.trials import USUAL
from tests.planning.test_arbiter import Toll
from tests.planning.test_graph import ROOMS, episode, valuing_all_at
from tests.toys import SMALL, statistic, train


def test_the_margin_loss_lifts_the_best_wanted_action_above_the_best_legal_other():
    q = torch.tensor([[1.0, 3.0, 2.0]] * 6)
    wanted = torch.tensor([[1, 0, 0], [1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 1], [1, 0, 0]], dtype=torch.bool)
    legal = torch.tensor([[1, 1, 1]] * 5 + [[1, 0, 1]], dtype=torch.bool)
    assert margin_loss(q, wanted, 0.5, legal).tolist() == [2.5, 1.5, 0, 0, 0, 1.5]
    assert margin_loss(q, wanted, 1.5)[2] == 0.5


@pytest.mark.parametrize("more", [{}, {"recurrent": True}, {"head": "Quantile(8)"}])
def test_the_network_takes_the_plans_actions_before_any_value_has_reached_them(more, seed):
    """The target network is never copied, so the reward stays on the last step. By luck, 1 network in 64 is right."""
    code = np.random.default_rng(seed).integers(2, size=7)
    right = [episode(range(8), code, [0] * 6 + [1])]
    wrong = [episode([*range(room + 1), 7], [*code[:room], 1 - code[room]], [0] * (room + 1)) for room in range(7)]
    agent = bt.agents.EVA(*ROOMS, seed=seed, **SMALL | dict(lr=0.01, n_step=1, target_update_interval=10**6), **more)
    agent.replay.add_episodes(right + wrong)
    agent.learn(400)
    with agent.without_planning(), agent.eval_mode():
        for room, action in enumerate(code):
            assert agent.act(room) == action
            agent.observe(room + 1, 0, False, False)


def test_the_network_stops_imitating_a_plan_that_has_lost_the_lead(seed):
    settings = dict(hidden_size=16, minibatch_size=32, replay_start_size=100, update_interval=4, lr=0, dueling=False)
    agent = bt.agents.EVA(*bt.spaces_of(Toll), seed=seed, **settings)
    agent.model.head.weight.data[:], agent.model.head.bias.data[:] = 0, torch.tensor([0, 0.1])  # it pays the toll
    agent.replay.add_episodes([episode([0, 1, 2, 0], [a, 0, 0], [-0.2 * a, 0, a]) for a in (0, 1)])
    agent.learn(1)
    before = statistic(agent, "loss_planner")
    train(agent, Toll, 700, n_envs=2)
    assert before > 0 and statistic(agent, "planning_lead") < 0 and statistic(agent, "loss_planner") == 0


def test_an_episode_is_helped_out_of_its_loop_and_its_route_is_kept_without_the_loop():
    """The way is 0, 1, 2 and then the goal. Action 0 leads back from 1 to 0, and the network always prefers it."""
    agent = valuing_all_at(0, explorer="Greedy()", memory_weight=0.1, planning={"trials": 0, "min_repeats": 0})
    agent.model.head.bias.data[0] = 1
    agent.prepare(1)
    agent.loop.planner.record.way[:] = USUAL
    room, taken = 0, []
    while room < 3:
        taken.append(action := agent.act(room))
        room = {(0, 0): 1, (0, 1): 1, (1, 0): 0, (1, 1): 2, (2, 0): 3}[room, action]
        agent.observe(room, float(room == 3), room == 3, False)
    assert taken == [0, 0, 1, 1, 0]
    on_route = agent.loop.planner.graph_values.routes.actions(agent.replay.batch(np.arange(5)), 2)
    assert on_route[0].tolist() == [[0, 0], [0, 0], [0, 1], [0, 1], [1, 0]]
