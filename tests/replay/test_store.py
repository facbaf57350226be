"""The store, its windows and its samplers, against lists of plain steps."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backtrail.base.errors import NonFiniteError
from backtrail.replay.batch import Batch, Horizon
from backtrail.replay.samplers import PrioritizedSampler, UniformSampler
from backtrail.replay.store import Store
from backtrail.replay.sum_tree import SumTree
from backtrail.replay.windows import Windows

SHAPE = (3, 2, 2)


def targets_of(windows, starts, gamma):
    batch = Batch(windows, starts, None, Horizon(gamma, windows.reach), False, torch.device("cpu"), 0)
    returns, discount, index = batch.n_step_returns()
    found = dict(returns=returns.numpy(), discount=discount.numpy(), bootstrap_slots=batch.slots(index))
    return SimpleNamespace(slots=batch.steps.slots, action=batch.steps.action, **found)


def next_obs(rng, style, obs):
    """A stack that starts with zeros, repeats or noise; or no stack at all; or one only most of the time."""
    noise = rng.integers(1, 255, SHAPE, np.uint8)
    if style == "channels" or (style == "mostly" and rng.random() < 0.05):
        return noise
    if obs is not None:
        return np.concatenate([obs[1:], noise[:1]])
    older = {"zeros": 0 * noise[:2], "repeats": noise[[2, 2]]}.get(style, noise[:2])
    return np.concatenate([older, noise[2:]])


def play(store, rng, steps, style="zeros", p_end=0.15, after_act=lambda: None):
    """Fill the store, and return each lane's rows as [obs, action, reward, terminal, age]."""
    lanes, rows = store.lanes, [[] for _ in range(store.lanes)]
    obs = [None] * lanes
    for _ in range(steps):
        for lane in range(lanes):
            if obs[lane] is None:
                obs[lane] = next_obs(rng, style, None)
                rows[lane].append([obs[lane], None, None, None, 0])
        store.begin_step((np.stack(obs),))
        after_act()
        action, reward = rng.integers(5, size=lanes), rng.integers(9, size=lanes).astype(np.float32)
        ended = rng.random(lanes) < p_end
        terminal = ended & (rng.random(lanes) < 0.5)
        obs = [next_obs(rng, style, one) for one in obs]
        handed = np.stack(obs)
        store.add(action, reward, terminal, ended, (handed,))
        handed[:] = 0  # environments may reuse their buffers
        for lane in range(lanes):
            rows[lane][-1][1:4] = action[lane], reward[lane], terminal[lane]
            rows[lane].append([obs[lane], None, None, None, rows[lane][-1][4] + 1])
            obs[lane] = None if ended[lane] else obs[lane]
    return rows


@given(
    st.integers(0, 10**6),
    st.sampled_from(["zeros", "repeats", "noise", "channels", "mostly"]),
    st.integers(1, 3),
    st.integers(8, 30),
    st.integers(1, 4),
    st.sampled_from([None, torch.device("cpu")]),
)
def test_every_transition_is_what_a_list_would_give(seed, style, lanes, rows_each, n, device):
    store = Store(rows_each * lanes, lanes, [(SHAPE, np.uint8)], device=device)
    rows, windows = play(store, np.random.default_rng(seed), 45, style), Windows(store, n)
    starts = windows.between(windows.floor(), windows.frontier())
    starts = starts[windows.is_start(starts % store.size)]
    targets = targets_of(windows, starts, 0.5)
    first, last = (np.asarray(store.read(slots[0])[0]) for slots in (targets.slots, targets.bootstrap_slots))
    for i, start in enumerate(starts):
        ahead = rows[start % lanes][start // lanes :]
        k = next(k for k in range(n + 1) if k == n or ahead[k][1] is None)
        assert (first[i] == ahead[0][0]).all() and (last[i] == ahead[k][0]).all()
        assert targets.action[0, i] == ahead[0][1]
        assert targets.returns[0, i] == sum(0.5**j * ahead[j][2] for j in range(k))
        assert targets.discount[0, i] == (0 if ahead[k - 1][3] else 0.5**k)
        assert k == n or len(ahead) > k + 1 or not store.awaiting_action[start % lanes], (
            "cut short by the write position"
        )


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(0, 6), st.sampled_from([0, 0.1, 0.6]), st.booleans())
def test_recurrent_windows_cover_every_step_and_start_from_the_state_of_their_time(seed, period, burn, p_end, priority):
    rng, store = np.random.default_rng(seed), Store(60, 2, [(SHAPE, np.uint8)])
    windows = Windows(store, 2, length=5, period=period, burn_in=burn, state_size=1)
    sampler = PrioritizedSampler(windows, rng, 0.6, 1e-3) if priority else UniformSampler(windows, rng)

    def note():  # the "state" is the row's id, or 0 at an episode's start
        windows.record_state((store.newest * (store.age[store.newest_slots] > 0))[:, None])
        sampler.refresh()

    play(store, rng, 70, p_end=p_end, after_act=note)
    sampler.refresh()
    starts = np.unique(sampler.sample(3000).starts)
    lengths, states = windows.warm_up(starts)
    age = store.age[starts % store.size]
    assert (lengths == np.minimum(age, burn)).all()
    assert (states[:, 0] == np.where(age > burn, starts - 2 * burn, 0)).all()
    assert (starts - 2 * lengths >= store.oldest_id()[starts % 2]).all()
    steps = store.read_trajectory(starts, 5)
    settled = windows.between(windows.floor() + 2 * period, windows.frontier()) % store.size
    assert set(settled[store.has_action[settled]]) <= set(steps.slots[:-1][steps.valid])


def feed(store, rewards, ended=()):
    """Each lane's observation is its step count. `rewards` is [steps][lanes]."""
    for t, reward in enumerate(rewards):
        obs, flags = np.full((store.lanes, 1), t, np.float32), np.zeros(store.lanes, bool)
        store.begin_step((obs,))
        store.add(np.zeros(store.lanes, int), np.float32(reward), flags, flags | (t in ended), (obs + 1,))


def sampled(store, n, gamma):
    sampler = UniformSampler(Windows(store, n), np.random.default_rng(0))
    sampler.refresh()
    return targets_of(sampler.windows, sampler.sample(300).starts, gamma)


def test_n_step_returns_never_mix_lanes():
    feed(store := Store(100, 2, [((1,), np.float32)]), [[1, 100]] * 20)
    assert set(sampled(store, 3, 1.0).returns.ravel()) == {3, 300}


def test_n_step_returns_stop_at_a_truncation_and_bootstrap_there():
    feed(store := Store(100, 1, [((1,), np.float32)]), [[1], [1], [100], [100]], ended=[1])
    targets = targets_of(Windows(store, 3), np.array([0]), 0.5)
    assert (targets.returns.item(), targets.discount.item()) == (1.5, 0.25)


def test_samples_are_consecutive_steps_after_the_ring_wraps():
    feed(store := Store(8, 1, [((1,), np.float32)]), [[t] for t in range(21)])
    targets = sampled(store, 3, 1.0)
    first, last = (store.read(slots[0])[0][:, 0] for slots in (targets.slots, targets.bootstrap_slots))
    assert (
        set(first) == {14, 15, 16, 17, 18} and (last == first + 3).all() and (targets.returns[0] == 3 * first + 3).all()
    )


def test_uniform_sampling_is_uniform_when_lanes_have_drifted_apart():
    store = Store(40, 2, [((1,), np.float32)])
    for _ in range(100):
        store.begin_step((np.zeros((2, 1), np.float32),))
        store.add(np.zeros(2, int), np.zeros(2), np.zeros(2, bool), np.array([True, False]), (np.zeros((2, 1)),))
    sampler = UniformSampler(Windows(store, 1), np.random.default_rng(0))
    sampler.refresh()
    counts = np.unique(sampler.sample(58_000).starts, return_counts=True)[1]
    assert len(counts) == len(store) == 29 and np.abs(counts - 2000).max() < 200


@given(st.integers(0, 10**6), st.sampled_from([1, 31, 33, 1500]))
def test_the_sum_tree_finds_what_a_cumulative_sum_does(seed, size):
    rng, tree, plain = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for _ in range(3):
        leaves = rng.integers(size, size=40)
        tree[leaves] = plain[leaves] = rng.integers(4, size=40) + (leaves == leaves[-1])
    prefix = rng.random(50) * plain.sum()
    assert tree.total == plain.sum()
    assert (tree.find(prefix) == np.searchsorted(plain.cumsum(), prefix, "right")).all()
    assert (plain[tree.find(np.array([0, tree.total]))] > 0).all()


def prioritized(alpha=1.0):
    feed(store := Store(8, 1, [((1,), np.float32)]), [[0]] * 4)
    sampler = PrioritizedSampler(Windows(store, 1), np.random.default_rng(0), alpha, 1e-6)
    sampler.refresh()
    return sampler


@pytest.mark.parametrize(
    ("alpha", "priorities", "shares"),
    [
        (1, [1, 2, 3, 4], [0.1, 0.2, 0.3, 0.4]),
        (0.5, [1, 1, 9, 25], [0.1, 0.1, 0.3, 0.5]),
        (0, [0, 2, 3, 4], [0.25] * 4),
        (1, [0] * 4, [0.25] * 4),
    ],
)
def test_sampling_is_proportional(alpha, priorities, shares):
    sampler = prioritized(alpha)
    sampler.update(np.arange(4), np.float32(priorities))
    starts, priority = sampler.sample(1000)
    assert np.bincount(starts) / 1000 == pytest.approx(shares, abs=0.01) and (priority > 0).all()


@pytest.mark.parametrize("bad", [np.nan, -1, np.inf])
def test_a_bad_priority_is_named_and_changes_nothing(bad):
    sampler = prioritized()
    with pytest.raises(NonFiniteError, match=f"priority.*{bad}"):
        sampler.update(np.arange(2), np.array([7, bad]))
    assert np.bincount(sampler.sample(8).starts).tolist() == [2, 2, 2, 2]


def test_a_late_priority_does_not_reach_the_row_that_took_its_slot():
    sampler = prioritized()
    feed(sampler.store, [[0]] * 6)
    sampler.refresh()
    before = sampler.tree.total
    sampler.update(np.array([0]), np.array([50.0]))
    assert sampler.tree.total == before
