"""Attention over a prefix forest: the one entry point for training, prefill and extending a cache."""

from typing import Annotated

import chex
import jax.numpy as jnp

from mmpo_jax.kernels import blockwise, dense
from mmpo_jax.kernels.arrays import Array

KERNELS = ("portable", "dense", "cudnn", "gpu", "tpu")


def segment_mask(subtree_end: Annotated[Array, "T"]) -> Annotated[Array, "T T"]:
    """A forest's attention mask: `mask[i, j] = j <= i < subtree_end[j]` says whether slot `i` sees slot `j`.

    `subtree_end` comes from `fold` or `pack`. The mask is dense, so it is meant for reference code and pictures.

    >>> segment_mask(jnp.array([3, 2, 3])).astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [1, 0, 1]]
    """
    subtree_end = jnp.asarray(subtree_end)
    chex.assert_rank(subtree_end, 1)
    return dense.visible(jnp.arange(len(subtree_end)), subtree_end)


def forest_attention(
    q: Annotated[Array, "F H D"],
    k: Annotated[Array, "T K D"],
    v: Annotated[Array, "T K D"],
    subtree_end: Annotated[Array, "T"],
    *,
    query_slots: Annotated[Array, "F"] | None = None,
    block_size: int | None = None,
    kernel: str = "auto",
    interpret: bool = False,
) -> Annotated[Array, "F H D"]:
    """`softmax(q k / sqrt(D)) v` under `segment_mask(subtree_end)`. Head `h` reads key head `h // (H / K)`.

    `q`, `k` and `v` get gradients, in reverse mode only.

    Args:
        q: F queries of H heads. There is one for each slot, unless `query_slots` is given.
        k: the keys of the forest's T slots, with K heads.
        v: their values.
        subtree_end: from `fold` or `pack`.
        query_slots: each query's slot, if not every slot has one, as when extending a KV cache.
        block_size: the tokens in a block. By default the kernel chooses.
        kernel: `portable`, `dense`, `cudnn`, or one of the Pallas kernels `gpu` and `tpu`. `auto` takes the fastest
            that passes a check on this device.
        interpret: runs a Pallas kernel on any device.

    Returns:
        The attention output for each query, in the dtype of `q`.

    >>> v = jnp.array([0.0, 2.0, 4.0]).reshape(3, 1, 1)
    >>> forest_attention(0 * v, 0 * v, v, jnp.array([3, 2, 3])).ravel().tolist()
    [0.0, 1.0, 2.0]
    """
    chex.assert_rank([q, k, v, subtree_end], [3, 3, 3, 1])
    _, heads, width = q.shape
    length, kv_heads, _ = k.shape
    chex.assert_shape([k, v], (length, kv_heads, width))
    chex.assert_shape(subtree_end, (length,))
    chex.assert_shape(subtree_end if query_slots is None else query_slots, (len(q),))
    chex.assert_is_divisible(heads, kv_heads)
    if kernel == "auto":
        from mmpo_jax.kernels import choosing  # its check calls this function

        kernel = choosing.choose("forest", choosing.local_chip(), choosing.Heads(heads, kv_heads, width, q.dtype.name))
    if kernel not in KERNELS:
        raise ValueError(f"kernel is {kernel!r}, and not auto or one of {', '.join(KERNELS)}")

    ends = jnp.minimum(subtree_end, length).astype(jnp.int32)
    slots = jnp.arange(length) if query_slots is None else jnp.asarray(query_slots, jnp.int32)
    if kernel == "portable":
        return blockwise.attend(q, k, v, slots, ends, block_size)
    if kernel == "dense":
        return dense.attend(q, k, v, slots, ends, block_size, causal=query_slots is None)
    if kernel == "cudnn":
        return dense.attend_with_cudnn(q, k, v, slots, ends, causal=query_slots is None)
    from mmpo_jax.kernels.pallas.attention import attend

    return attend(q, k, v, slots, ends, kernel, block_size, interpret)
