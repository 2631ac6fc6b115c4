"""Prefill for turns that only append: what the last round's pool holds is read from it, and only the rest is run."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmpo_jax.kernels.arrays import MASKED, Array, HostArray
from mmpo_jax.kernels.forest import Forest, pad, shared_length
from mmpo_jax.models import Decoder
from mmpo_jax.models.decoder import embed, layer_weights, sharded_layer
from mmpo_jax.models.sharding import BY_HEAD, BY_ROW, constrain, on_each_shard
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout.blocks import Request, bucket
from mmpo_jax.rollout.cache import CACHED, PREFILLED, LayerCache, fetch

KeysAndValues = tuple[Annotated[Array, "L N T K D"], Annotated[Array, "L N T K D"]]

_BLOCK = 64


class Seat(NamedTuple):
    shard: int
    place: int  # on that shard
    row: int
    shared: int  # how many of its tokens lie in the block's prefix
    tokens: Annotated[HostArray, "C"]  # those whose keys and values are cached


class Pool(NamedTuple):
    """The cache as a round left it, and the calls that no later block put out of their place."""

    caches: list[LayerCache]
    seats: Mapping[tuple[int, ...] | None, Seat]  # by the seed of the call

    def home(self, requests: Iterable[Request]) -> int | None:
        """The shard that holds what these requests go on from."""
        return next((seat.shard for request in requests if (seat := self.seats.get(request.extends))), None)


def extend(
    model: Decoder, variables: Tree, pool: Pool, forests: Sequence[Forest], requests: Sequence[Sequence[Request]]
) -> KeysAndValues:
    """The keys and values of N forests, which hold the prompts of `requests`. Padding is skipped, so rungs are few."""
    length = bucket(max(len(forest.tokens) for forest in forests), 4 * _BLOCK)
    source = np.stack([_sources(pool, n, forest, requests[n], length) for n, forest in enumerate(forests)], axis=1)
    fresh = [np.flatnonzero(source[0, n, : len(forest.tokens)] < 0) for n, forest in enumerate(forests)]
    count = bucket(max(map(len, fresh)), _BLOCK, steps=2)
    slots = np.stack([np.pad(some, (0, count - len(some)), constant_values=length) for some in fresh]).astype(np.int32)
    columns = [np.stack(column) for column in zip(*(pad(forest, length)[:3] for forest in forests), strict=True)]
    keys, values = zip(*(_fetch(model, cache, *source) for cache in pool.caches), strict=True)
    return _extend(model, variables, (jnp.stack(keys), jnp.stack(values)), slots, *columns)


def _sources(
    pool: Pool, shard: int, forest: Forest, requests: Sequence[Request], length: int
) -> Annotated[HostArray, "3 T"]:
    """Each slot's place, row and slot on the shard. The place is -1 if it is not there, and the row -1 in a prefix."""
    source = np.full((3, length), -1, np.int32)
    for request, slots in zip(requests, forest.slots, strict=True):
        if (seat := pool.seats.get(request.extends)) and seat.shard == shard:
            depth = np.arange(shared_length(seat.tokens, request.prompt[:-1]))
            own = depth >= seat.shared
            source[:, slots[depth]] = (
                np.full(len(depth), seat.place),
                np.where(own, seat.row, -1),
                depth - own * seat.shared,
            )
    return source


@functools.partial(jax.jit, static_argnums=0)
def _fetch(model: Decoder, cache: LayerCache, *source: Annotated[Array, "N T"]) -> tuple[Array, Array]:
    return on_each_shard(model.mesh, fetch, (CACHED, BY_ROW, BY_ROW, BY_ROW), BY_HEAD)(cache, *source)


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

    def attention(q: Array, new: Sequence[Array], old: Sequence[Array], slots: Array, ends: Array) -> tuple[Array, ...]:
        rows = jnp.arange(len(slots))[:, None]
        k, v = (known.at[rows, slots].set(fresh, mode="drop") for known, fresh in zip(old, new, strict=True))
        return jax.lax.map(lambda forest: _attention(*forest), (q, k, v, slots, ends)), k, v

    sharded = on_each_shard(mesh, attention, (BY_HEAD, BY_HEAD, BY_HEAD, BY_ROW, BY_ROW), BY_HEAD)

    def attend(old: Sequence[Array], *new: Array) -> tuple[Array, tuple[Array, Array]]:
        q, k, v = (array.reshape(*slots.shape, *array.shape[1:]) for array in new)
        out, k, v = sharded(q, (k, v), old, slots, subtree_end)
        return out, (k, v)

    def step(x: Array, each: tuple[Tree, Sequence[Array]]) -> tuple[Array, tuple[Array, Array]]:
        return sharded_layer(architecture, mesh, each[0], x, rotation, functools.partial(attend, each[1]))

    x = embed(mesh, variables["params"]["embed"], tokens[forests, slots]).reshape(slots.size, -1).astype(model.dtype)
    return constrain(mesh, PREFILLED, jax.lax.scan(step, x, (layer_weights(variables), known))[1])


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
