import numpy as np
import pytest
import scipy.stats

from mmpo_jax.evaluation import statistics


def test_scores_of_zero_and_one_get_wilsons_interval():
    assert statistics.estimate([1] * 8 + [0] * 2) == pytest.approx((0.8, 0.4902, 0.9433, 10), abs=1e-4)
    assert statistics.estimate([0] * 10).high == pytest.approx(0.2775, abs=1e-4)


def test_graded_scores_get_an_interval_near_students():
    scores = np.random.default_rng(0).random(400)
    expected = scipy.stats.ttest_1samp(scores, 0).confidence_interval()
    assert statistics.estimate(scores)[1:3] == pytest.approx(expected, abs=0.002)
    assert statistics.estimate([0.5]).text() == "0.500"


def test_mcnemar_is_the_exact_binomial_tail():
    assert statistics.mcnemar(1, 9) == pytest.approx(2 * 11 / 1024)
    assert statistics.mcnemar(0, 0) == statistics.mcnemar(4, 4) == 1


def test_a_difference_that_varies_by_seed_is_not_made_certain_by_many_questions():
    difference = statistics.mean_difference(np.repeat([[0.3], [0.2], [-0.2]], 1000, axis=1))
    assert difference.low < 0 < difference.mean < difference.high


def test_the_correlation_within_questions_ignores_their_difficulty():
    rng = np.random.default_rng(0)
    difficulty, x = 5 * rng.normal(size=(50, 1)), rng.normal(size=(50, 4))
    x, y = x + difficulty, difficulty - x
    assert statistics.correlation(x, y).mean == pytest.approx(np.corrcoef(x.ravel(), y.ravel())[0, 1])
    y[0, 0] = np.nan
    assert statistics.correlation(x, y).low > 0.8 and statistics.correlation(x, y, within=True).high < -0.999
    y[3:] = 0
    assert statistics.correlation(x, y, within=True)[1:] == pytest.approx((np.nan, np.nan, 3), nan_ok=True)
    assert statistics.correlation(x, np.full_like(x, 0.1), within=True).text() == "undefined"
