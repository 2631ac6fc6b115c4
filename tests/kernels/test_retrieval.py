import jax
import numpy as np
import scipy.special

from mmpo_jax import kernels


def test_nearest_is_exact_and_skips_masked_rows():
    rng = np.random.default_rng(0)
    query, keys, mask = rng.normal(size=8), rng.normal(size=(200, 8)), rng.random(200) < 0.5
    scores, rows = kernels.nearest(query, keys, mask, 7)
    assert rows.tolist() == [row for row in np.argsort(-keys @ query) if mask[row]][:7]
    np.testing.assert_allclose(scores, keys[rows] @ query, atol=1e-5)


def test_the_rerankers_scores_and_gradient_equal_the_papers_formula():
    rng = np.random.default_rng(1)
    weights, query, memories = 0.2 * rng.normal(size=(2, 3, 3)), rng.normal(size=3), rng.normal(size=(5, 3))
    advantages, mask = np.array([0.5, -1.5, 0, 0, 9]), np.arange(5) < 4

    def plain(w):
        scores = np.array([(query + w[0] @ query) @ (m + w[1] @ m) for m in memories[:4]])
        return -advantages[:4] @ scipy.special.log_softmax(scores / 0.5)

    loss, gradient = jax.value_and_grad(
        lambda w: kernels.rerank_loss(kernels.rerank_scores(w, query, memories), advantages, mask)
    )(weights)
    steps = 1e-6 * np.eye(18).reshape(18, 2, 3, 3)
    np.testing.assert_allclose(loss, plain(weights), rtol=1e-5)
    np.testing.assert_allclose(
        gradient.ravel(), [(plain(weights + s) - plain(weights - s)) / 2e-6 for s in steps], atol=1e-4
    )
