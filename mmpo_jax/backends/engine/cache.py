"""The KV cache of B blocks of R rows. A block's prefix is stored once; each row stores only what follows it."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from mmpo_jax.backends.engine.blocks import PoolShape
from mmpo_jax.kernels.arrays import Array
from mmpo_jax.kernels.cached import Partial, cached_attention, join
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import ROWS, on

CACHED = P(ROWS, "tensor")  # a block lies whole on one shard, split only by head
NOWHERE = -1  # in place of a run: nothing is written, and zeros are read


class LayerCache(NamedTuple):
    """Each array holds runs of slots: one for each block, or one for each row."""

    shared_keys: Annotated[Array, "B K P D"]
    shared_values: Annotated[Array, "B K P D"]
    own_keys: Annotated[Array, "BR K S D"]
    own_values: Annotated[Array, "BR K S D"]


def slot_bytes(model: Decoder) -> int:
    """What one cache slot takes on one device."""
    _, kv_heads, width, dtype = model.heads
    return 2 * model.architecture.layers * kv_heads * width * jnp.dtype(dtype).itemsize


@functools.partial(jax.jit, static_argnums=(0, 1))
def empty_cache(model: Decoder, shape: PoolShape) -> list[LayerCache]:
    a = model.architecture
    shared = shape.blocks, a.kv_heads, shape.shared, a.head_width
    own = shape.blocks * shape.rows, a.kv_heads, shape.own, a.head_width
    sizes = shared, shared, own, own
    caches = [LayerCache(*(jnp.zeros(size, model.dtype) for size in sizes)) for _ in range(a.layers)]
    return jax.lax.with_sharding_constraint(caches, on(model.mesh, *CACHED))


def write(
    runs: Annotated[Array, "N K S D"],
    run: Annotated[Array, "C"],
    slot: Annotated[Array, "C"],
    new: Annotated[Array, "C K D"],
) -> Annotated[Array, "N K S D"]:
    """Puts C keys or values in their slots."""
    flat = runs.reshape(-1, runs.shape[-1])
    return flat.at[_flat_index(runs, run, slot)].set(new, mode="drop").reshape(runs.shape)


def read(
    runs: Annotated[Array, "N K S D"], run: Annotated[Array, "C"], slot: Annotated[Array, "C"]
) -> Annotated[Array, "C K D"]:
    """The reverse of `write`."""
    return runs.reshape(-1, runs.shape[-1]).at[_flat_index(runs, run, slot)].get(mode="fill", fill_value=0)


def _flat_index(runs: Array, run: Array, slot: Array) -> Annotated[Array, "C K"]:
    """With an index on an inner axis, the compiler may transpose the whole cache."""
    count, kv_heads, slots, _ = runs.shape
    run = jnp.where(run == NOWHERE, count, run)
    return (run[:, None] * kv_heads + jnp.arange(kv_heads)) * slots + slot[:, None]


def attend(
    kernel: str,
    cache: LayerCache,
    shared_length: Annotated[Array, "B"],
    slot: Annotated[Array, "B R"],
    running: Annotated[Array, "B R"],
    q: Annotated[Array, "BR H D"],
    k: Annotated[Array, "BR K D"],
    v: Annotated[Array, "BR K D"],
) -> tuple[Annotated[Array, "BR H D"], LayerCache]:
    """Writes each row's new key and value at its `slot`, then attends over its block's prefix and its own slots.

    A row that has stopped reads nothing, nor does a block whose rows all have.
    """
    blocks, rows = slot.shape
    _, kv_heads, width = k.shape
    every_row = jnp.arange(blocks * rows)
    cache = cache._replace(
        own_keys=write(cache.own_keys, every_row, slot.ravel(), k),
        own_values=write(cache.own_values, every_row, slot.ravel(), v),
    )
    by_row = q.reshape(blocks * rows, kv_heads, -1, width)
    own = cached_attention(by_row, cache.own_keys, cache.own_values, jnp.where(running, slot + 1, 0).ravel(), kernel)

    # All rows of a block read its prefix together, so it is read once.
    by_block = q.reshape(blocks, rows, kv_heads, -1, width).swapaxes(1, 2).reshape(blocks, kv_heads, -1, width)
    in_use = jnp.where(running.any(-1), shared_length, 0)
    shared = cached_attention(by_block, cache.shared_keys, cache.shared_values, in_use, kernel)

    def to_rows(array: Annotated[Array, "B K RG X"]) -> Annotated[Array, "BR K G X"]:
        split = array.reshape(blocks, kv_heads, rows, -1, array.shape[-1])
        return jax.lax.collapse(split.swapaxes(1, 2), 0, 2)

    out, _ = join(own, Partial(*map(to_rows, shared)))
    return out.reshape(q.shape).astype(q.dtype), cache
