"""Block-sparse attention over a prefix forest.

Inside, arrays are cut into N blocks of B tokens, and the G query heads of each of the K key heads lie
side by side, so that one pair of blocks is one batched matrix product.
"""

from typing import Annotated

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from mmpo_jax.kernels.arrays import MASKED, Array, vary_alike


def segment_mask(subtree_end: Annotated[Array, "T"]) -> Annotated[Array, "T T"]:
    """`mask[i, j]` says whether slot `i` sees slot `j`. Dense, so meant for references and pictures.

    >>> segment_mask(jnp.array([3, 2, 3])).astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
    """
    subtree_end = jnp.asarray(subtree_end)
    chex.assert_rank(subtree_end, 1)
    slots = jnp.arange(subtree_end.shape[0])
    return (slots <= slots[:, None]) & (slots[:, None] < subtree_end)


def forest_attention(
    q: Annotated[Array, "T H D"],
    k: Annotated[Array, "T K D"],
    v: Annotated[Array, "T K D"],
    subtree_end: Annotated[Array, "T"],
    *,
    block_size: int | None = None,
    kernel: str = "auto",
    interpret: bool = False,
) -> Annotated[Array, "T H D"]:
    """`softmax(q k / sqrt(D)) v` under `segment_mask(subtree_end)`. Head `h` reads key head `h // (H / K)`.

    Time follows the number of non-empty blocks and memory the number of tokens, forward and backward.
    `kernel` is `portable`, `tpu` or `gpu`; `auto` is `tpu` on a TPU, and else `portable`. The two Pallas kernels run
    anywhere with `interpret`, and keep bfloat16 operands as they are.

    >>> v = jnp.array([0.0, 2.0, 4.0]).reshape(3, 1, 1)
    >>> forest_attention(0 * v, 0 * v, v, jnp.array([3, 2, 3])).ravel().tolist()
    [0.0, 1.0, 2.0]
    """
    chex.assert_rank([q, k, v, subtree_end], [3, 3, 3, 1])
    (length, heads, width), kv_heads = q.shape, k.shape[1]
    chex.assert_shape([k, v], (length, kv_heads, width))
    chex.assert_shape(subtree_end, (length,))
    chex.assert_is_divisible(heads, kv_heads)
    if kernel not in ("auto", "portable", "tpu", "gpu"):
        raise ValueError(f"kernel is {kernel!r}, and not auto, portable, tpu or gpu")
    if kernel == "auto":
        kernel = "tpu" if jax.default_backend() == "tpu" else "portable"
    if kernel != "portable":
        from mmpo_jax.kernels.pallas.attention import attend

        return attend(q, k, v, subtree_end, kernel, block_size, interpret)
    # Narrow heads have little product to gain from large blocks, and much masking to lose.
    size = max(1, min(block_size or min(256, 4 * width), length))
    blocks = -(-length // size)

    def to_blocks(array: Annotated[Array, "T KG D"]) -> Annotated[Array, "N K GB D"]:
        padded = jnp.pad(jnp.asarray(array, jnp.float32), ((0, blocks * size - length), (0, 0), (0, 0)))
        return padded.reshape(blocks, size, -1, width).swapaxes(1, 2).reshape(blocks, kv_heads, -1, width)

    padding = jnp.arange(length, blocks * size) + 1
    ends = jnp.concatenate([jnp.minimum(subtree_end, length), padding]).astype(jnp.int32).reshape(blocks, size)
    out = _attend(*vary_alike(to_blocks(q) * width**-0.5, to_blocks(k), to_blocks(v), ends))
    return out.reshape(blocks, heads, size, width).swapaxes(1, 2).reshape(-1, heads, width)[:length].astype(q.dtype)


def _scores(
    q: Annotated[Array, "K GB D"], k: Annotated[Array, "K B D"], ends: Annotated[Array, "B"], row: Array, column: Array
) -> Annotated[Array, "K GB B"]:
    size = ends.shape[0]
    queries = (row * size + jnp.arange(q.shape[1]) % size)[:, None]
    visible = (column * size + jnp.arange(size) <= queries) & (queries < ends)
    return jnp.where(visible, jnp.einsum("kqd,ksd->kqs", q, k), MASKED)


def _stops(ends: Annotated[Array, "N B"]) -> Annotated[Array, "N"]:
    """Key block `c` is seen by the query blocks from `c` up to `stops[c]`, and by no others."""
    return (ends.max(-1) - 1) // ends.shape[1] + 1


# Plain vmap would run every row for as many blocks as the densest one.
@sequential_vmap
def _forward(q: Array, k: Array, v: Array, ends: Array) -> tuple[Array, Array]:
    blocks, stops = jnp.arange(q.shape[0]), _stops(ends)

    def query_block(row: Array) -> tuple[Array, Array]:
        seen = (blocks <= row) & (row < stops)
        (columns,) = jnp.nonzero(seen, size=len(blocks))
        queries = q[row]

        def add_keys(visit: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, mass, out = carry
            column = columns[visit]
            scores = _scores(queries, k[column], ends[column], row, column)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
            return new_peak, decay * mass + weights.sum(-1, keepdims=True), decay * out + weights @ v[column]

        zero = jnp.zeros_like(queries[..., :1])
        peak, mass, out = lax.fori_loop(0, seen.sum(), add_keys, (zero + MASKED, zero, jnp.zeros_like(queries)))
        return out / mass, peak + jnp.log(mass)

    return lax.map(query_block, blocks)


@sequential_vmap
def _backward(
    q: Array, k: Array, v: Array, ends: Array, out: Array, log_total: Array, d_out: Array
) -> tuple[Array, Array, Array]:
    baseline, stops = (out * d_out).sum(-1, keepdims=True), _stops(ends)

    def key_block(d_q: Array, column: Array) -> tuple[Array, tuple[Array, Array]]:
        keys, values = k[column], v[column]

        def add_queries(row: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            d_q, d_keys, d_values = carry
            weights = jnp.exp(_scores(q[row], keys, ends[column], row, column) - log_total[row])
            d_scores = weights * (jnp.einsum("kqd,ksd->kqs", d_out[row], values) - baseline[row])
            return (
                lax.dynamic_update_index_in_dim(d_q, d_q[row] + d_scores @ keys, row, 0),
                d_keys + jnp.einsum("kqs,kqd->ksd", d_scores, q[row]),
                d_values + jnp.einsum("kqs,kqd->ksd", weights, d_out[row]),
            )

        start = d_q, jnp.zeros_like(keys), jnp.zeros_like(values)
        d_q, d_keys, d_values = lax.fori_loop(column, stops[column], add_queries, start)
        return d_q, (d_keys, d_values)

    d_q, d_keys_and_values = lax.scan(key_block, jnp.zeros_like(q), jnp.arange(q.shape[0]))
    return d_q, *d_keys_and_values


@jax.custom_vjp
def _attend(q: Array, k: Array, v: Array, ends: Array) -> Array:
    return _forward(q, k, v, ends)[0]


def _attend_and_save(q: Array, k: Array, v: Array, ends: Array) -> tuple[Array, tuple[Array, ...]]:
    # Named, so that a `jax.checkpoint` policy can keep them and not run the forward pass again.
    out, log_total = (checkpoint_name(array, "forest_attention") for array in _forward(q, k, v, ends))
    return out, (q, k, v, ends, out, log_total)


_attend.defvjp(_attend_and_save, lambda saved, d_out: (*_backward(*saved, d_out), None))
