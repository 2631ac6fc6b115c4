"""Prefill for turns that only append: what the last round's pool holds is read from it, and only the rest is run."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmpo_jax.kernels.arrays import Array, HostArray
from mmpo_jax.kernels.forest import Forest, pad, shared_length
from mmpo_jax.models import Decoder
from mmpo_jax.models.decoder import layer, layer_weights
from mmpo_jax.models.sharding import ROWS, on
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout.blocks import Request, bucket
from mmpo_jax.rollout.cache import MASKED, LayerCache, fetch
from mmpo_jax.rollout.episodes import CallRecord

KeysAndValues = tuple[Annotated[Array, "L N T K D"], Annotated[Array, "L N T K D"]]

_BLOCK = 64


class Seat(NamedTuple):
    place: int
    row: int
    shared: int  # how many of its tokens lie in the block's prefix
    tokens: Annotated[HostArray, "C"]  # those whose keys and values are cached


class Pool(NamedTuple):
    """The cache as a round left it, and the calls that no later block put out of their place."""

    caches: list[LayerCache]
    seats: Mapping[CallRecord | None, Seat]


def extend(
    model: Decoder, variables: Tree, pool: Pool, forests: Sequence[Forest], requests: Sequence[Sequence[Request]]
) -> KeysAndValues:
    """The keys and values of N forests, which hold the prompts of `requests`. Padding is skipped, so rungs are few."""
    length = bucket(max(len(forest.tokens) for forest in forests), 4 * _BLOCK)
    source = np.stack([_sources(pool, *both, length) for both in zip(forests, requests, strict=True)], axis=1)
    fresh = [np.flatnonzero(source[0, n, : len(forest.tokens)] < 0) for n, forest in enumerate(forests)]
    count = bucket(max(map(len, fresh)), _BLOCK, steps=2)
    slots = np.stack([np.pad(some, (0, count - len(some)), constant_values=length) for some in fresh]).astype(np.int32)
    columns = [np.stack(column) for column in zip(*(pad(forest, length)[:3] for forest in forests), strict=True)]
    keys, values = zip(*(_fetch(cache, *source) for cache in pool.caches), strict=True)
    return _extend(model, variables, (jnp.stack(keys), jnp.stack(values)), slots, *columns)


def _sources(pool: Pool, forest: Forest, requests: Sequence[Request], length: int) -> Annotated[HostArray, "3 T"]:
    """Each slot's place, row and slot in the pool. The place is -1 if it is not there, and the row -1 in a prefix."""
    source = np.full((3, length), -1, np.int32)
    for request, slots in zip(requests, forest.slots, strict=True):
        if seat := pool.seats.get(request.extends):
            depth = np.arange(shared_length(seat.tokens, request.prompt[:-1]))
            own = depth >= seat.shared
            source[:, slots[depth]] = (
                np.full(len(depth), seat.place),
                np.where(own, seat.row, -1),
                depth - own * seat.shared,
            )
    return source


_fetch = jax.jit(fetch)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _extend(
    model: Decoder,
    variables: Tree,
    known: KeysAndValues,
    slots: Annotated[Array, "N F"],
    tokens: Annotated[Array, "N T"],
    positions: Annotated[Array, "N T"],
    subtree_end: Annotated[Array, "N T"],
) -> KeysAndValues:
    """Runs the F fresh `slots` of each forest. A slot past its end is padding."""
    architecture, mesh, forests = model.architecture, model.mesh, jnp.arange(len(slots))[:, None]
    rotation = architecture.rope.rotation(positions[forests, slots].ravel(), architecture.head_width)

    def attention(*arrays: Array) -> Array:
        return jax.lax.map(lambda forest: _attention(*forest), arrays)

    if mesh.size > 1:
        heads, rows = on(mesh, ROWS, None, "tensor").spec, on(mesh, ROWS).spec
        attention = jax.shard_map(attention, mesh=mesh, in_specs=(heads, heads, heads, rows, rows), out_specs=heads)

    def attend(old: Sequence[Array], *new: Array) -> tuple[Array, tuple[Array, Array]]:
        q, k, v = (array.reshape(*slots.shape, *array.shape[1:]) for array in new)
        k, v = old[0].at[forests, slots].set(k, mode="drop"), old[1].at[forests, slots].set(v, mode="drop")
        return attention(q, k, v, slots, subtree_end), (k, v)

    def step(x: Array, each: tuple[Tree, Sequence[Array]]) -> tuple[Array, tuple[Array, Array]]:
        return layer(architecture, each[0], x, rotation, functools.partial(attend, each[1]))

    x = variables["params"]["embed"][tokens[forests, slots].ravel()].astype(model.dtype)
    return jax.lax.scan(step, x, (layer_weights(variables), known))[1]


def _attention(
    q: Annotated[Array, "F H D"],
    k: Annotated[Array, "T K D"],
    v: Annotated[Array, "T K D"],
    slots: Annotated[Array, "F"],
    subtree_end: Annotated[Array, "T"],
) -> Annotated[Array, "F H D"]:
    """Forest attention for the queries at `slots` alone, over the blocks of keys that they see."""
    _, kv_heads, width = k.shape
    keys, values = (array.astype(jnp.float32).reshape(-1, _BLOCK, kv_heads, width).swapaxes(1, 2) for array in (k, v))
    starts, ends = jnp.arange(len(subtree_end)).reshape(-1, _BLOCK), subtree_end.reshape(-1, _BLOCK)

    def of_block(block: tuple[Annotated[Array, "K GB D"], Annotated[Array, "B"]]) -> Annotated[Array, "K GB D"]:
        queries, at = block[0], jnp.tile(block[1], q.shape[1] // kv_heads)[:, None]
        needed = (starts[:, 0] <= at.max()) & (at.min() < ends.max(-1))
        columns = jnp.argsort(~needed)

        def visit(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            (out, total, peak), column = carry, columns[number]
            visible = (starts[column] <= at) & (at < ends[column])
            scores = jnp.where(visible, jnp.einsum("kqd,ksd->kqs", queries, keys[column]), MASKED)
            higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - higher), jnp.exp(peak - higher)
            return out * decay + weights @ values[column], total * decay + weights.sum(-1, keepdims=True), higher

        zero = jnp.zeros_like(queries[..., :1])
        out, total, _ = jax.lax.fori_loop(0, needed.sum(), visit, (jnp.zeros_like(queries), zero, zero + MASKED))
        return out / jnp.maximum(total, 1)  # at least 1, but for a block of padding

    blocks = len(slots) // _BLOCK
    queries = (q.astype(jnp.float32) * width**-0.5).reshape(blocks, _BLOCK, -1, width).swapaxes(1, 2)
    out = jax.lax.map(of_block, (queries.reshape(blocks, kv_heads, -1, width), slots.reshape(blocks, _BLOCK)))
    return out.reshape(blocks, -1, _BLOCK, width).swapaxes(1, 2).reshape(q.shape).astype(q.dtype)
