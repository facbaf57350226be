"""The sampler of results/sweeps."""

import importlib

import numpy as np

import backtrail as bt
from tests.toys import ROOT


def test_swept_targets_are_the_lambda_returns_of_each_piece_of_an_episode(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "results/sweeps")
    sweeps = importlib.import_module("sweeps")
    sampler = sweeps.Sweeps(lambda_=0.5, blocks=1, length=6)
    settings = dict(gamma=0.9, minibatch_size=1, replay_start_size=100, normalize_returns=False)
    agent = bt.agents.DQN(*bt.spaces_of("CartPole-v1"), sampler=sampler, target=sweeps.swept_target, **settings)
    bt.train(agent, "CartPole-v1", 200, n_envs=1, eval_interval=None, eval_episodes=1, progress=False)
    store, pieces = agent.replay.store, []
    read = store.read_trajectory
    monkeypatch.setattr(store, "read_trajectory", lambda *given: pieces.append(read(*given)) or pieces[-1])

    for _ in range(60):
        sampler.sweep(agent.replay)
        slots, count = pieces[-1].slots[:, 0], pieces[-1].valid.sum()
        value = sampler.q_at(store, slots).max(-1)
        expected = np.zeros(count + 1)
        expected[count] = value[count]
        for t in reversed(range(count)):
            expected[t] = 1 + 0.9 * (not store.terminal[slots[t]]) * (expected[t + 1] + value[t + 1]) / 2
        steps = [list(slots).index(one) for one in sampler.ids % store.size]
        np.testing.assert_allclose(store.columns["swept"][slots[steps]], expected[steps], rtol=1e-5)
    assert {piece.valid.all() for piece in pieces} == {True, False}
