"""The accelerators' kernels, interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmpo_jax import kernels
from mmpo_jax.kernels.pallas import gpu
from mmpo_jax.planning.hardware import CHIPS
from tests.kernels import plain

pytestmark = pytest.mark.parametrize(("kernel", "block"), [("tpu", 128), ("gpu", 16)])


def dense(q, k, v, ends):
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = jnp.where(kernels.segment_mask(ends), jnp.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5, -jnp.inf)
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v)


@pytest.mark.parametrize(
    ("seed", "heads", "kv_heads", "width", "dtype", "tolerance"),
    [(0, 4, 2, 16, "float32", 1e-5), (1, 3, 1, 24, "float32", 1e-5), (2, 2, 2, 16, "bfloat16", 1e-2)],
)
def test_output_and_gradients_equal_the_dense_reference(kernel, block, seed, heads, kv_heads, width, dtype, tolerance):
    rng = np.random.default_rng(seed)
    ends = kernels.fold(plain.random_sequences(rng, 14, longest_branch=block)).subtree_end
    assert len(ends) > 3 * block and len(ends) % block
    *point, d_out = (
        jnp.array(rng.normal(size=(len(ends), n, width)), dtype) for n in (heads, kv_heads, kv_heads, heads)
    )

    def ours(*x):
        return kernels.forest_attention(*x, ends, block_size=block, kernel=kernel, interpret=True)

    def results(function, dtype):
        out, pull_back = jax.vjp(function, *(x.astype(dtype) for x in point))
        return out, *pull_back(d_out.astype(dtype))

    both = jax.jit(lambda: (results(ours, dtype), results(lambda *x: dense(*x, ends), "float32")))()
    for actual, expected in zip(*both, strict=True):
        assert actual.dtype == dtype
        assert np.linalg.norm(np.float32(actual) - expected) < tolerance * np.linalg.norm(expected)


def test_empty_blocks_are_read_in_neither_pass(kernel, block):
    ends, x = np.repeat([block, 2 * block], block), jnp.ones((2 * block, 1, 16))

    def ours(x):
        return kernels.forest_attention(x, x, x, ends, block_size=block, kernel=kernel, interpret=True)

    for poisoned, clean in ((slice(block), slice(block, None)), (slice(block, None), slice(block))):
        out, pull_back = jax.vjp(ours, x.at[poisoned].set(jnp.nan))
        assert np.isfinite(out[clean]).all() and np.isfinite(pull_back(out)[0][clean]).all()


def test_it_lowers_for_its_platform_inside_shard_map(kernel, block):
    chip = jax.sharding.AbstractDevice(
        *{"tpu": ("TPU v5 lite", 1, "tpu"), "gpu": (CHIPS["h100"].card.name, 132, "gpu")}[kernel]
    )
    rows, mesh = jax.sharding.PartitionSpec("rows"), jax.sharding.AbstractMesh((8,), ("rows",), abstract_device=chip)
    attend = jax.vmap(lambda x, ends: kernels.forest_attention(x, x[:, :2], x[:, 2:], ends, kernel=kernel))
    sharded = jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows)
    shapes = [((8, 1280, 4, 128), "bfloat16"), ((8, 1280), "int32")]
    inputs = [jax.ShapeDtypeStruct(*shape, sharding=jax.NamedSharding(mesh, rows)) for shape in shapes]
    gradient = jax.jit(jax.grad(lambda x, ends: sharded(x, ends).sum()))
    if kernel == "gpu" and not gpu.COMPILES:
        with pytest.raises(ValueError, match="no Triton backend"):
            gradient.trace(*inputs)
        return
    with jax.sharding.use_abstract_mesh(mesh):
        text = gradient.trace(*inputs).lower(lowering_platforms=({"tpu": "tpu", "gpu": "cuda"}[kernel],)).as_text()
    assert text.count({"tpu": "@tpu_custom_call", "gpu": "xla.gpu.triton"}[kernel]) == 3
