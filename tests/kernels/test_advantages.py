import jax
import numpy as np
import pytest

from mmpo_jax import kernels
from tests.kernels import plain


def test_literal_values():
    np.testing.assert_allclose(kernels.group_advantages(np.array([0.0, 1.0, 2.0])), [-1, 0, 1], atol=1e-5)
    np.testing.assert_allclose(kernels.group_advantages(np.array([0.0, 0.0, 3.0]), scale=False), [-1, -1, 2])


@pytest.mark.parametrize("size", [3, 7, 16])
@pytest.mark.parametrize("value", [0.2, 0.1, 1e4 / 3])
def test_a_constant_group_gives_exactly_zero(size, value):
    rewards = np.full(size, value, np.float32)
    assert not kernels.group_advantages(rewards).any()
    assert not kernels.group_advantages(rewards, scale=False).any()
    mask = np.arange(3) <= np.arange(size)[:, None]
    assert not kernels.mmpo_advantages(np.full((size, 3), 0.3), rewards, mask).any()


def test_a_missing_reward_or_a_group_of_one_gives_zero():
    rewards = np.array([[1, np.nan, 0], [5, np.nan, np.nan], [np.nan] * 3], np.float32)
    expected = [[0.5**0.5, 0, -(0.5**0.5)], [0] * 3, [0] * 3]
    for mask in (None, np.isfinite(rewards)):
        np.testing.assert_allclose(kernels.group_advantages(rewards, mask), expected, atol=1e-5)
    assert kernels.group_advantages(np.array([3.0])).tolist() == [0]
    assert np.isfinite(jax.grad(lambda r: kernels.group_advantages(r)[:, 0].sum())(rewards)).all()


@pytest.mark.parametrize("seed", range(12))
def test_mmpo_equals_float64_for_unequal_lengths(seed):
    rng = np.random.default_rng(seed)
    turns, outcome = rng.integers(0, 5, size=6), rng.integers(1 + seed % 3, size=6) / 2
    mask = np.arange(4) < turns[:, None]
    entropy = np.where(mask, np.float32(rng.uniform(0, 4, mask.shape)), np.nan)
    for alpha, floor in [(1.0, 0.0), (0.3, 0.25)]:
        actual = kernels.mmpo_advantages(entropy, outcome, mask, alpha, tie_floor=floor)
        np.testing.assert_allclose(actual, plain.mmpo(entropy, outcome, turns, alpha, floor), atol=1e-4)
    grpo = mask * plain.standardise(outcome)[:, None]
    np.testing.assert_allclose(kernels.mmpo_advantages(entropy, outcome, mask, 0.0), grpo, atol=1e-5)
    assert np.isfinite(jax.grad(lambda h: kernels.mmpo_advantages(h, outcome, mask)[0].sum())(entropy)).all()


def test_a_rollout_with_no_outcome_changes_no_other():
    bonus, mask = np.random.default_rng(0).uniform(size=(4, 2)), np.ones((4, 2), bool)
    outcome = np.array([1, 0, 0.5, np.nan])
    actual = kernels.turn_advantages(bonus, outcome, mask)
    np.testing.assert_allclose(actual[:3], kernels.turn_advantages(bonus[:3], outcome[:3], mask[:3]), atol=1e-6)
    assert not actual[3].any()
