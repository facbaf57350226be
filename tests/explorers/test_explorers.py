import numpy as np
import pytest

from backtrail import explorers
from backtrail import explorers as ex
from backtrail.base import text as as_text

DISCRETE = [
    ex.Greedy(),
    ex.ConstantEpsilonGreedy(1.0),
    ex.LinearDecayEpsilonGreedy(1.0, 0.1, 1000),
    ex.ExponentialDecayEpsilonGreedy(1.0, 0.1, 0.99),
    ex.PerEnvEpsilonGreedy(),
    ex.PerEnvEpsilonZGreedy(1.0, 0.1, 1000),
    ex.Boltzmann(100.0),
    ex.EpsilonZGreedy(1.0, 0.1, 1000),
]


def describe(explorer):
    return as_text.describe(explorer, explorers.BUILT_IN)


def parse(call):
    return as_text.parse(call, explorers.BUILT_IN, "explorer")


def shares(explorer, values, mask=None):
    values = np.tile(np.float32(values), (20_000, 1))
    mask = None if mask is None else np.tile(np.array(mask, bool), (20_000, 1))
    return np.bincount(explorer.select_actions(0, values, np.random.default_rng(0), mask), minlength=3) / 20_000


@pytest.mark.parametrize("explorer", DISCRETE, ids=describe)
def test_no_explorer_picks_an_illegal_action_and_none_legal_is_an_error(explorer):
    assert shares(explorer, [-np.inf, 100, 1], [1, 0, 1])[1] == 0
    with pytest.raises(ValueError, match="mask of environment 0 is all false"):
        shares(explorer, [0, 0, 0], [0, 0, 0])


def test_epsilon_is_spread_evenly_over_the_legal_actions():
    assert shares(ex.ConstantEpsilonGreedy(0.3), [0, 1, 0]) == pytest.approx([0.1, 0.8, 0.1], abs=0.01)
    assert shares(ex.ConstantEpsilonGreedy(0.3), [0, 1, 9], [1, 1, 0]) == pytest.approx([0.15, 0.85, 0], abs=0.01)


def test_epsilon_z_per_env_falls_sooner_in_later_environments_but_not_past_its_end():
    explorer = ex.PerEnvEpsilonZGreedy(0.9, 0.1, 100, longest=1, alpha=3)
    assert explorer.epsilons(50, 4) == pytest.approx([0.5, 0.25, 0.125, 0.1])
    values, rng = np.tile(np.float32([9, 0]), (4, 1)), np.random.default_rng(0)
    random = np.mean([explorer.select_actions(50, values, rng) for _ in range(4000)], 0)
    assert random == pytest.approx([0.25, 0.125, 0.0625, 0.05], abs=0.03)


def test_epsilon_z_holds_an_action_for_zeta_steps_but_not_past_an_episodes_end_or_a_mask():
    explorer, rng = ex.EpsilonZGreedy(1.0, 0.0, 1, longest=3), np.random.default_rng(0)
    values = np.tile(np.float32([9, 0]), (40_000, 1))
    first, *later = (explorer.select_actions(t, values, rng) == 1 for t in range(4))
    # Lengths of 1, 2 and 3 have odds of 36, 9 and 4.
    assert [held[first].mean() for held in later] == pytest.approx([13 / 49, 4 / 49, 0], abs=0.015)
    assert not np.any(later, 0)[~first].any()

    explorer.select_actions(0, values, rng)
    explorer.reset(np.arange(40_000) < 20_000)
    ended, going_on = np.split(explorer.select_actions(1, values, rng), 2)
    assert not ended.any() and going_on.any()
    assert not explorer.select_actions(2, values, rng, values > 0).any()
    assert not explorer.select_actions(3, values, rng).any()


def test_boltzmann_samples_the_softmax_even_of_large_values():
    assert shares(ex.Boltzmann(2.0), 1e4 + 2 * np.log([1, 2, 5])) == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)


def test_schedules():
    assert [DISCRETE[2].compute_epsilon(t) for t in (0, 500, 5000)] == pytest.approx([1, 0.55, 0.1])
    assert [DISCRETE[3].compute_epsilon(t) for t in (2, 5000)] == pytest.approx([0.9801, 0.1])
    assert DISCRETE[4].epsilons(0, 3) == pytest.approx([0.4, 0.4**4.5, 0.4**8])
    assert DISCRETE[4].epsilons(0, 1) == pytest.approx([0.4])


def test_gaussian_noise_has_its_scale_and_is_clipped():
    rng, zeros = np.random.default_rng(0), np.zeros((5000, 2), np.float32)
    assert ex.AdditiveGaussian(0.5).select_actions(0, zeros, rng).std() == pytest.approx(0.5, abs=0.02)
    assert np.abs(ex.AdditiveGaussian(5, -1, 1).select_actions(0, zeros, rng)).max() == 1


def test_ou_noise_is_stationary_and_correlated_within_an_episode_only():
    rng, zeros, noise = np.random.default_rng(0), np.zeros((20_000, 1)), ex.AdditiveOU(theta=0.2, sigma=0.3)
    first = noise.select_actions(0, zeros, rng)[:, 0]
    noise.reset(np.arange(20_000) < 10_000)
    second = noise.select_actions(0, zeros, rng)[:, 0]
    assert (first.std(), second.std()) == pytest.approx((0.5, 0.5), abs=0.01)
    assert [np.corrcoef(a, b)[0, 1] for a, b in zip(np.split(first, 2), np.split(second, 2))] == pytest.approx(
        [0, 0.8], abs=0.03
    )


@pytest.mark.parametrize("explorer", [*DISCRETE, ex.AdditiveOU(), ex.AdditiveGaussian(0.1, [-1], [1])], ids=describe)
def test_an_explorer_survives_being_written_as_text(explorer):
    assert parse(describe(explorer)) == explorer


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Boltzman(1)", "Did you mean Boltzmann"),
        ("Boltzmann(print(1))", "Cannot read"),
        ("ConstantEpsilonGreedy(2)", "at most 1"),
    ],
)
def test_bad_explorers_are_explained(text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)
