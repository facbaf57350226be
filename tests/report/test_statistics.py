import numpy as np
import pytest
from scipy import stats

from backtrail.report.statistics import (
    bootstrap_interval,
    interquartile_mean,
    mean_interval,
    probability_of_improvement,
)


@pytest.mark.parametrize("count", [2, 3, 10, 500])
def test_the_interval_is_scipys(count):
    values = np.random.default_rng(0).normal(size=count)
    assert mean_interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), rel=1e-4)


def test_interquartile_mean_and_probability_of_improvement_are_scipys():
    rng = np.random.default_rng(0)
    for count in (1, 3, 5, 12):
        ours, theirs = rng.integers(6, size=count), rng.integers(6, size=7)  # with ties
        assert interquartile_mean(ours) == pytest.approx(stats.trim_mean(ours, 0.25))
        assert probability_of_improvement(ours, theirs) == pytest.approx(
            stats.mannwhitneyu(ours, theirs).statistic / count / 7
        )


def test_the_stratified_bootstrap_is_scipys():
    games = list(np.random.default_rng(0).exponential(size=(3, 10)) + np.arange(3)[:, None])

    def theirs(*games, axis):
        return stats.trim_mean(np.concatenate(games, axis), 0.25, axis)

    expected = stats.bootstrap(games, theirs, method="percentile", n_resamples=20_000, rng=0).confidence_interval
    found = bootstrap_interval(lambda *games: interquartile_mean(np.concatenate(games, -1)), games, 20_000)
    assert found == pytest.approx(expected, abs=0.015)
