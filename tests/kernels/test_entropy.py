import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmpo_jax import kernels
from tests.kernels import plain


@pytest.mark.parametrize("scale", [0.1, 3, 50])
def test_token_entropy_equals_float64(scale):
    logits = np.float32(np.random.default_rng(0).normal(size=(3, 5, 101)) * scale)
    logits[0, :, 10:] = -np.inf
    np.testing.assert_allclose(kernels.token_entropy(logits), plain.entropy(logits), atol=1e-5)
    assert np.isfinite(jax.grad(lambda x: kernels.token_entropy(x).sum())(logits)).all()


def test_bfloat16_logits_are_computed_in_float32():
    logits = jnp.asarray(np.random.default_rng(0).normal(size=(4, 500)), jnp.bfloat16)
    np.testing.assert_allclose(kernels.token_entropy(logits), plain.entropy(logits), atol=1e-5)


def test_belief_entropy_ignores_nan_at_masked_places():
    logits = np.float32(np.random.default_rng(0).normal(size=(2, 4, 9)))
    mask = np.array([[1, 1, 0, 0], [0, 0, 0, 0]], bool)
    logits[~mask] = np.nan
    np.testing.assert_allclose(kernels.belief_entropy(logits, mask), [plain.entropy(logits[0, :2]).mean(), 0], 1e-5)
    assert np.isfinite(jax.grad(lambda x: kernels.belief_entropy(x, mask).sum())(logits)).all()


@pytest.mark.parametrize(("vocabulary", "chunk"), [(1, 8), (37, 8), (64, 16), (101, 2048)])
def test_logprobs_entropy_and_gradients_equal_float64(vocabulary, chunk):
    rng = np.random.default_rng(vocabulary)
    point = np.float32(rng.normal(size=(vocabulary, 6))), np.float32(rng.normal(size=(vocabulary, 6)))
    targets, weights = rng.permutation(vocabulary), rng.normal(size=(2, vocabulary))

    def ours(hidden, unembed):
        return jnp.stack(kernels.logprobs_and_entropy(hidden, unembed, targets, 0.7, chunk_size=chunk))

    def theirs(hidden, unembed):
        return np.stack(plain.logprobs_and_entropy(hidden, unembed, targets, 0.7))

    np.testing.assert_allclose(ours(*point), theirs(*point), atol=1e-5)
    gradients = jax.grad(lambda *x: (ours(*x) * weights).sum(), (0, 1))(*point)
    direction = [rng.normal(size=x.shape) for x in point]
    expected = plain.slope(lambda *x: (theirs(*x) * weights).sum(), point, direction)
    assert sum(map(np.vdot, gradients, direction)) == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_no_array_of_tokens_by_vocabulary_exists():
    def loss(hidden, unembed):
        return sum(kernels.logprobs_and_entropy(hidden, unembed, jnp.zeros(512, int))).sum()

    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(jnp.zeros((512, 8)), jnp.zeros((50_000, 8))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 50_000 * 4 / 4
