"""The KV cache of B blocks of R rows. A block's prefix is stored once; each row stores only what follows it."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from mmpo_jax.kernels.arrays import MASKED, Array
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import ROWS, on
from mmpo_jax.rollout.blocks import PoolShape

CACHED = P(ROWS, "tensor")  # a block lies whole on one shard, split only by head
PREFILLED = P(None, ROWS, None, "tensor")


class LayerCache(NamedTuple):
    """Keys lie transposed, as the product with the queries reads them."""

    shared_keys: Annotated[Array, "B K D P"]
    shared_values: Annotated[Array, "B K P D"]
    own_keys: Annotated[Array, "B K R D S"]
    own_values: Annotated[Array, "B K R S D"]


@functools.partial(jax.jit, static_argnums=(0, 1))
def empty_cache(model: Decoder, shape: PoolShape) -> list[LayerCache]:
    a = model.architecture
    shared = shape.blocks, a.kv_heads, shape.shared, a.head_width
    own = shape.blocks, a.kv_heads, shape.rows, shape.own, a.head_width
    sizes = (*shared[:-2], a.head_width, shape.shared), shared, (*own[:-2], a.head_width, shape.own), own
    caches = [LayerCache(*(jnp.zeros(size, model.dtype) for size in sizes)) for _ in range(a.layers)]
    return jax.lax.with_sharding_constraint(caches, on(model.mesh, *CACHED))


def store(
    cache: LayerCache,
    keys_and_values: tuple[Annotated[Array, "L 1 T K D"], Annotated[Array, "L 1 T K D"]],
    layer: Annotated[Array, ""],
    shared_source: Annotated[Array, "B P"],
    own_source: Annotated[Array, "B R S"],
) -> LayerCache:
    """Copies one layer's prefilled slots, on one shard, to their places. -1 changes nothing."""

    def copy(old: Array, prefilled: Array, source: Array) -> Array:
        slots = prefilled[layer, 0]
        return jnp.where(source[:, None, ..., None] >= 0, jnp.moveaxis(slots[source], -2, 1), old)

    keys, values = keys_and_values
    return LayerCache(
        copy(cache.shared_keys.mT, keys, shared_source).mT,
        copy(cache.shared_values, values, shared_source),
        copy(cache.own_keys.mT, keys, own_source).mT,
        copy(cache.own_values, values, own_source),
    )


def fetch(
    cache: LayerCache, place: Annotated[Array, "N T"], row: Annotated[Array, "N T"], slot: Annotated[Array, "N T"]
) -> tuple[Annotated[Array, "N T K D"], Annotated[Array, "N T K D"]]:
    """The reverse of `store`. Row -1 is the block's prefix."""
    own = (row >= 0)[..., None, None]
    return (
        jnp.where(own, cache.own_keys[place, :, row, :, slot], cache.shared_keys[place, :, :, slot]),
        jnp.where(own, cache.own_values[place, :, row, slot], cache.shared_values[place, :, slot]),
    )


def attend(
    cache: LayerCache,
    shared_length: Annotated[Array, "B"],
    slot: Annotated[Array, "B R"],
    q: Annotated[Array, "BR H D"],
    k: Annotated[Array, "BR K D"],
    v: Annotated[Array, "BR K D"],
) -> tuple[Annotated[Array, "BR H D"], LayerCache]:
    """Writes each row's new key and value at its `slot`, then attends over its block's prefix and its own slots."""
    blocks, kv_heads, rows, own, width = cache.own_values.shape
    shared = cache.shared_values.shape[2]
    row = jnp.arange(blocks)[:, None], slice(None), jnp.arange(rows)
    k, v = (new.reshape(blocks, rows, kv_heads, width) for new in (k, v))
    cache = cache._replace(
        own_keys=cache.own_keys.at[*row, :, slot].set(k, mode="promise_in_bounds"),
        own_values=cache.own_values.at[*row, slot].set(v, mode="promise_in_bounds"),
    )

    def product(spec: str, left: Array, right: Array) -> Array:
        return jnp.einsum(spec, left.astype(right.dtype), right, preferred_element_type=jnp.float32)

    queries = q.reshape(blocks, rows, kv_heads, -1, width).swapaxes(1, 2)
    shared_scores = product("bkrgd,bkdp->bkrgp", queries, cache.shared_keys)
    own_scores = product("bkrgd,bkrds->bkrgs", queries, cache.own_keys)
    shared_scores = jnp.where(jnp.arange(shared) < shared_length[:, None, None, None, None], shared_scores, MASKED)
    own_scores = jnp.where(jnp.arange(own) <= slot[:, None, :, None, None], own_scores, MASKED)
    peak = jnp.maximum(shared_scores.max(-1, keepdims=True), own_scores.max(-1, keepdims=True))
    shared_weights, own_weights = (jnp.exp((scores - peak) * width**-0.5) for scores in (shared_scores, own_scores))
    out = product("bkrgp,bkpd->bkrgd", shared_weights, cache.shared_values)
    out += product("bkrgs,bkrsd->bkrgd", own_weights, cache.own_values)
    out /= shared_weights.sum(-1, keepdims=True) + own_weights.sum(-1, keepdims=True)
    return out.swapaxes(1, 2).reshape(q.shape).astype(q.dtype), cache
