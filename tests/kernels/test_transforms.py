"""The kernels inside another project's parallel program."""

import doctest
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from mmpo_jax import kernels
from mmpo_jax.kernels.forest import pad
from tests.kernels import plain


def parallel(how, function, in_axes):
    if how != "shard_map":
        return getattr(jax, how)(function, in_axes=in_axes, axis_name="rows")

    def per_device(*args):
        out = function(*(x if axis is None else x[0] for x, axis in zip(args, in_axes, strict=True)))
        return jax.tree.map(lambda x: x[None], out)

    specs = tuple(P() if axis is None else P("rows") for axis in in_axes)
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("rows",))
    return jax.jit(jax.shard_map(per_device, mesh=mesh, in_specs=specs, out_specs=P("rows")))


@pytest.fixture(params=["vmap", "pmap", "shard_map"])
def how(request):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    return request.param


def test_statistics_equal_float64(how):
    rng = np.random.default_rng(0)
    logits, outcome, turns = rng.normal(size=(4, 5, 3, 7)), rng.random((4, 5)), rng.integers(1, 4, (4, 5))
    mask = np.arange(3) < turns[..., None]

    def ours(logits, outcome, mask):
        advantages = kernels.mmpo_advantages(kernels.token_entropy(logits), outcome, mask)
        return advantages, kernels.belief_entropy(logits, mask), kernels.group_advantages(outcome)

    actual = parallel(how, ours, (0, 0, 0))(logits, outcome, mask)
    entropy = plain.entropy(logits)
    np.testing.assert_allclose(actual[0], list(map(plain.mmpo, entropy, outcome, turns, [1] * 4)), atol=1e-4)
    np.testing.assert_allclose(actual[1], (entropy * mask).sum(-1) / turns, atol=1e-5)
    np.testing.assert_allclose(actual[2], list(map(plain.standardise, outcome)), atol=1e-5)


def test_a_loss_with_shared_weights_and_uneven_masks_equals_float64(how):
    rng = np.random.default_rng(1)
    forests = [kernels.fold(plain.random_sequences(rng, 4, longest_branch=6)) for _ in range(4)]
    ends = np.stack([pad(forest, 24).subtree_end for forest in forests])
    mask = np.arange(24) < np.array([len(forest.tokens) for forest in forests])[:, None]
    point = np.float32(rng.normal(size=(4, 24, 2, 4))), np.float32(rng.normal(size=(11, 8)))
    targets, advantage = rng.integers(11, size=(4, 24)), rng.normal(size=(4, 24))

    def row_loss(x, unembed, ends, targets, advantage, mask):
        hidden = kernels.forest_attention(x, x[:, :1], x[:, 1:], ends, block_size=8).reshape(24, 8)
        logprobs, _ = kernels.logprobs_and_entropy(hidden, unembed, targets, chunk_size=4)
        old = jnp.zeros(24) - 3
        policy = kernels.clipped_loss(logprobs, old, advantage, mask, axis_name="rows")
        return policy + kernels.kl(logprobs, old, mask, axis_name="rows")

    def expected(x, unembed):
        paths = [forest.slots for forest in forests]
        hidden = np.stack(list(map(plain.forest_attention, x, x[:, :, :1], x[:, :, 1:], paths))).reshape(-1, 8)
        gap = plain.logprobs_and_entropy(hidden, unembed, targets.ravel())[0].reshape(4, 24) + 3
        policy = -np.minimum(np.exp(gap) * advantage, np.clip(np.exp(gap), 0.8, 1.2) * advantage)
        return (policy + np.minimum(np.exp(-gap) + gap - 1, 10))[mask].mean()

    loss = parallel(how, row_loss, (0, None, 0, 0, 0, 0))
    value, gradients = jax.value_and_grad(lambda *x: loss(*x, ends, targets, advantage, mask).mean(), (0, 1))(*point)
    direction = [rng.normal(size=x.shape) for x in point]
    assert value == pytest.approx(expected(*point), rel=1e-5)
    assert sum(map(np.vdot, gradients, direction)) == pytest.approx(plain.slope(expected, point, direction), rel=1e-3)


def test_a_vocabulary_split_over_devices_equals_float64(how):
    rng = np.random.default_rng(2)
    point = np.float32(rng.normal(size=(6, 5))), np.float32(rng.normal(size=(4, 7, 5)))
    targets = np.array([0, 6, 7, 13, 20, 27])

    def total(hidden, part):
        logprobs, entropy = kernels.logprobs_and_entropy(hidden, part, targets, chunk_size=3, axis_name="rows")
        return (logprobs + 2 * entropy).sum()

    def expected(hidden, unembed):
        logprobs, entropy = plain.logprobs_and_entropy(hidden, unembed.reshape(-1, 5), targets)
        return (logprobs + 2 * entropy).sum()

    value, gradients = jax.value_and_grad(lambda *x: parallel(how, total, (None, 0))(*x).mean(), (0, 1))(*point)
    direction = [rng.normal(size=x.shape) for x in point]
    assert value == pytest.approx(expected(*point), rel=1e-5)
    assert sum(map(np.vdot, gradients, direction)) == pytest.approx(plain.slope(expected, point, direction), rel=1e-3)


@pytest.mark.parametrize("module", ["advantages", "attention", "entropy", "forest", "losses", "packing"])
def test_docstring_examples(module):
    result = doctest.testmod(importlib.import_module(f"mmpo_jax.kernels.{module}"))
    assert result.attempted and not result.failed
