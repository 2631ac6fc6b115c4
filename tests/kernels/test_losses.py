import jax
import numpy as np
import pytest

from mmpo_jax import kernels


@pytest.mark.parametrize("seed", range(3))
def test_losses_equal_float64(seed):
    rng = np.random.default_rng(seed)
    new, old, advantage = rng.normal(size=(3, 200))
    mask, ratio = rng.random(200) < 0.7, np.exp(new - old)
    ppo = -np.minimum(ratio * advantage, np.clip(ratio, 0.8, 1.3) * advantage)
    dual = np.where(advantage < 0, np.minimum(ppo, -3 * advantage), ppo)
    assert kernels.clipped_loss(new, old, advantage, mask, clip_high=0.3) == pytest.approx(ppo[mask].mean(), 1e-5)
    actual = kernels.clipped_loss(new, old, advantage, mask, clip_high=0.3, dual_clip=3, denominator=500)
    assert actual == pytest.approx(dual[mask].sum() / 500, 1e-5)
    assert kernels.kl(new, old, mask) == pytest.approx(np.minimum(1 / ratio + new - old - 1, 10)[mask].mean(), 1e-5)


def test_nan_at_a_masked_place_reaches_neither_loss_nor_gradient():
    values, mask = np.array([-1.0, np.nan]), np.array([True, False])

    def loss(logprobs):
        return kernels.clipped_loss(logprobs, values, values, mask) + kernels.kl(logprobs, values, mask)

    value, gradient = jax.value_and_grad(loss)(values)
    assert (value, gradient.tolist()) == (1, [1, 0])


def test_a_huge_gap_leaves_the_gradient_finite():
    def loss(logprobs):
        mask = np.ones(2, bool)
        return kernels.kl(logprobs, np.zeros(2), mask) + kernels.clipped_loss(logprobs, np.zeros(2), np.ones(2), mask)

    value, gradient = jax.value_and_grad(loss)(np.array([-200.0, 200.0]))
    assert np.isfinite(value) and np.isfinite(gradient).all()


@pytest.mark.parametrize("dual_clip", [None, 3.0])
def test_only_logprobs_get_a_gradient_from_the_clipped_loss(dual_clip):
    new, old, advantage = np.random.default_rng(0).normal(size=(3, 50))
    gradient = jax.grad(kernels.clipped_loss, argnums=(0, 1, 2))
    d_new, d_old, d_advantage = gradient(new, old, advantage, np.ones(50, bool), dual_clip=dual_clip)
    assert d_new.any()
    assert not d_old.any()
    assert not d_advantage.any()


def test_logprobs_as_their_own_old_logprobs_give_the_policy_gradient():
    advantage = np.array([2.0, -1.0, 5.0])
    mask = np.array([True, True, False])

    def loss(logprobs):
        return kernels.clipped_loss(logprobs, logprobs, advantage, mask)

    value, gradient = jax.value_and_grad(loss)(np.array([-0.5, -2.0, -1.0]))
    assert value == -0.5
    assert gradient.tolist() == [-1.0, 0.5, 0.0]
