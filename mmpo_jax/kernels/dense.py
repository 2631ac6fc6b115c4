"""Forest attention with an explicit mask. It skips no empty block, so the device never waits for the host."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from mmpo_jax.kernels.arrays import MASKED, Array

_BLOCK = 256  # queries whose scores exist at once
_BANDS = 4


def visible(slots: Annotated[Array, "F"], ends: Annotated[Array, "T"]) -> Annotated[Array, "F T"]:
    return (jnp.arange(len(ends)) <= slots[:, None]) & (slots[:, None] < ends)


def attend(
    q: Annotated[Array, "F H D"],
    k: Annotated[Array, "T K D"],
    v: Annotated[Array, "T K D"],
    slots: Annotated[Array, "F"],
    ends: Annotated[Array, "T"],
    block_size: int | None,
    *,
    causal: bool,
) -> Annotated[Array, "F H D"]:
    """In plain XLA. With `causal`, query `i` stands at slot `i`, so each band of queries leaves out the later keys."""
    count, heads, width = q.shape
    size = min(block_size or _BLOCK, count)
    padding = -count % size
    queries = jnp.pad(q, ((0, padding), (0, 0), (0, 0))).reshape(-1, size, k.shape[1], heads // k.shape[1], width)
    slots = jnp.pad(slots, (0, padding), mode="edge").reshape(-1, size)

    def band(first: int, last: int) -> Annotated[Array, "M B K G D"]:
        keys = slice(last * size if causal else None)

        @jax.checkpoint  # or the backward pass would keep every block's scores
        def one_block(block: tuple[Array, Array]) -> Annotated[Array, "B K G D"]:
            scores = jnp.einsum("qkgd,skd->kgqs", block[0], k[keys], preferred_element_type=jnp.float32)
            weights = jax.nn.softmax(jnp.where(visible(block[1], ends[keys]), scores * width**-0.5, MASKED))
            return jnp.einsum("kgqs,skd->qkgd", weights.astype(v.dtype), v[keys])

        return jax.lax.map(one_block, (queries[first:last], slots[first:last]))

    step = -(-len(queries) // _BANDS) if causal else len(queries)
    out = jnp.concatenate([band(first, first + step) for first in range(0, len(queries), step)])
    return checkpoint_name(out.reshape(-1, heads, width)[:count].astype(q.dtype), "forest_attention")


def attend_with_cudnn(
    q: Annotated[Array, "F H D"],
    k: Annotated[Array, "T K D"],
    v: Annotated[Array, "T K D"],
    slots: Annotated[Array, "F"],
    ends: Annotated[Array, "T"],
    *,
    causal: bool,
) -> Annotated[Array, "F H D"]:
    """cuDNN's fused kernel, for 16-bit arrays on Ampere and later.

    The whole forest goes in one call: merging parts would need the log-sum-exp, to which JAX gives no gradient.
    """

    def aligned(array: Array) -> Array:
        """cuDNN refuses an odd length, and reads the mask in whole words."""
        return jnp.pad(array, [(0, -len(array) % 8)] + [(0, 0)] * (array.ndim - 1))

    return _cudnn(causal, *map(aligned, (q, k, v, slots, ends)))[: len(q)]


def _cudnn_row(causal: bool, q: Array, k: Array, v: Array, slots: Array, ends: Array) -> Array:
    mask = visible(slots, ends)[None, None]
    return jax.nn.dot_product_attention(q[None], k[None], v[None], mask=mask, is_causal=causal, implementation="cudnn")[
        0
    ]


# JAX's own rule for `vmap` fails on cuDNN's gradient under a mask, so both passes take one row after another.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cudnn(causal: bool, q: Array, k: Array, v: Array, slots: Array, ends: Array) -> Array:
    return sequential_vmap(functools.partial(_cudnn_row, causal))(q, k, v, slots, ends)


def _cudnn_forward(causal: bool, *inputs: Array) -> tuple[Array, Any]:
    structures = []  # only arrays can leave a `sequential_vmap`

    @sequential_vmap
    def forward(q: Array, k: Array, v: Array, slots: Array, ends: Array) -> tuple[Array, list[Array]]:
        out, pull_back = jax.vjp(functools.partial(_cudnn_row, causal, slots=slots, ends=ends), q, k, v)
        saved, structure = jax.tree.flatten(pull_back)
        structures.append(structure)
        return out, saved

    out, saved = forward(*inputs)
    return out, jax.tree.unflatten(structures[0], saved)


def _cudnn_backward(causal: bool, pull_back: Any, d_out: Array) -> tuple[Array | None, ...]:
    saved, structure = jax.tree.flatten(pull_back)
    backward = sequential_vmap(lambda saved, d_out: jax.tree.unflatten(structure, saved)(d_out))
    return *backward(saved, d_out), None, None


_cudnn.defvjp(_cudnn_forward, _cudnn_backward)
