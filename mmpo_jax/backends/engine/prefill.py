"""Fills the cache. Prompts run as a forest, so whatever they share, at any depth, is computed once.

The host launches one compiled layer after another, and stores each layer's keys and values as they come.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from mmpo_jax.backends.engine import reuse
from mmpo_jax.backends.engine.blocks import Block, PoolShape, bucket, row_rung, row_rungs
from mmpo_jax.backends.engine.cache import CACHED, NOWHERE, LayerCache, write
from mmpo_jax.kernels.arrays import AnyArray, Array, HostArray
from mmpo_jax.kernels.forest import Forest, fold, pad
from mmpo_jax.kernels.packing import Dealer
from mmpo_jax.models import Decoder
from mmpo_jax.models.decoder import KeysAndValues, at_model_precision, embed, forest_layer, rms_norm, run_layers
from mmpo_jax.models.sharding import AXES, BY_HEAD, BY_ROW, constrain, on, on_each_shard, row_shards, spread
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout.requests import Request

_FEWEST_FRESH = 64


class Batch(NamedTuple):
    """A forest of T slots on each of N shards, of which F are run."""

    tokens: Annotated[AnyArray, "N F"]
    positions: Annotated[AnyArray, "N F"]
    subtree_end: Annotated[AnyArray, "N T"]
    slots: Annotated[AnyArray, "N F"] | None = None  # those that are run, if not all are
    sources: Annotated[AnyArray, "N 3 T"] | None = None  # where the earlier pool holds the others


class Copies(NamedTuple):
    """Which prefilled slots go where, on each shard. Each is a source, a run of the cache, and a slot of that run."""

    shared: list[Annotated[AnyArray, "N 3 C"]]
    own: list[Annotated[AnyArray, "N 3 C"]]


class _Waiting(NamedTuple):
    place: int  # on its shard
    row: int
    shared: int
    request: Request


class _Share(NamedTuple):
    """The calls that one shard prefills at once."""

    calls: list[_Waiting]
    forest: Forest


def prefill(
    model: Decoder,
    weights: Tree,
    caches: list[LayerCache],
    shape: PoolShape,
    requests: Sequence[Request],
    admitted: Mapping[int, Block],
    row_tokens: int,
    earlier: reuse.Pool | None = None,
    longest_call: int = 0,
) -> list[LayerCache]:
    """Caches all but the last token of each prompt of the `admitted` blocks, each on the shard of its place."""
    shards = row_shards(model.mesh)
    calls: list[list[_Waiting]] = [[] for _ in range(shards)]
    for place, block in admitted.items():
        shard, own_place = divmod(place, shape.blocks // shards)
        for row, index in enumerate(block.members):
            calls[shard].append(_Waiting(own_place, row, block.shared, requests[index]))
    by_shard = [_shares(own, row_tokens) for own in calls]
    for shares in itertools.zip_longest(*by_shard, fillvalue=_Share([], fold([]))):
        forests = [share.forest for share in shares]
        length = row_rung(max(len(forest.tokens) for forest in forests), row_tokens)
        # Keys and values are padded to one length, so that storing them compiles once.
        padded = max(length, row_rungs(row_tokens, longest_call)[-1])
        if earlier:
            asked = [[call.request for call in share.calls] for share in shares]
            batch = _extending(forests, reuse.sources(earlier, forests, asked, padded))
        else:
            batch = _whole(forests, length)
        caches = fill(model, weights, caches, batch, _copies(shares, shape, padded), earlier)
    return caches


def fill(
    model: Decoder, weights: Tree, caches: list[LayerCache], batch: Batch, copies: Copies, earlier: reuse.Pool | None
) -> list[LayerCache]:
    """The device's part: runs a batch, and stores it in `caches`, which are consumed."""
    batch, copies = spread(model.mesh, (batch, copies))
    padded = copies.shared[0].shape[-1]

    def step(x: Array, own_weights: Tree, index: int) -> tuple[Array, LayerCache]:
        known = reuse.fetch(model, earlier.caches[index], batch.sources) if earlier else None
        x, prefilled = prefill_layer(model, own_weights, x, batch, known, padded)
        shared, own = caches[index][:2], caches[index][2:]
        for part in copies.shared:
            shared = store(model, shared, prefilled, part)
        for part in copies.own:
            own = store(model, own, prefilled, part)
        return x, LayerCache(*shared, *own)

    return run_layers(step, _embedded(model, weights["embed"], batch.tokens), weights["layers"], range(len(caches)))[1]


def hidden_states(model: Decoder, weights: Tree, batch: Batch) -> Annotated[Array, "N T W"]:
    """The final hidden states of whole forests, with no cache."""
    batch = spread(model.mesh, batch)

    def step(x: Array, own_weights: Tree, _: None) -> tuple[Array, None]:
        return prefill_layer(model, own_weights, x, batch, None, batch.tokens.shape[1])[0], None

    x, _ = run_layers(step, _embedded(model, weights["embed"], batch.tokens), weights["layers"])
    return _normed(model, x, weights["final_norm"])


def compile_ahead(
    model: Decoder, weights: Tree, pool: reuse.Pool, row_tokens: int, longest_call: int, *, extending: bool
) -> None:
    """Runs one layer on an empty batch of every shape. Nothing is stored."""
    rungs = row_rungs(row_tokens, longest_call)
    shards = row_shards(model.mesh)
    first_layer = weights | {"layers": weights["layers"][:1]}
    copies = _copies([_Share([], fold([]))] * shards, PoolShape(0, 0, 0, 0, 0), rungs[-1])

    def run(batch: Batch, earlier: reuse.Pool | None) -> None:
        pool.caches[:1] = jax.block_until_ready(fill(model, first_layer, pool.caches[:1], batch, copies, earlier))

    for length in rungs:
        run(_whole([fold([])] * shards, length), None)
    if extending:
        counts = {bucket(count, _FEWEST_FRESH, steps=2) for count in range(_FEWEST_FRESH, rungs[-1] + 1, _FEWEST_FRESH)}
        for count in sorted(counts):
            forests = [fold([np.zeros(min(count, rungs[-1]))])] * shards
            run(_extending(forests, reuse.sources(pool, forests, [[]] * shards, rungs[-1])), pool)


def _shares(calls: Sequence[_Waiting], row_tokens: int) -> Iterator[_Share]:
    """Longest first, so that the shards run forests of like lengths together.

    Each is folded only when it is asked for, by which time the device is busy with the one before.
    """
    prompts = [call.request.prompt[:-1] for call in calls]
    dealer = Dealer(prompts)
    dealt = dealer.deal(max([row_tokens, *map(len, prompts)]))
    for members in sorted(dealt, key=dealer.size, reverse=True):
        yield _Share([calls[index] for index in members], dealer.fold(members))


def _whole(forests: Sequence[Forest], length: int) -> Batch:
    tokens, positions, subtree_end, _ = zip(*(pad(forest, length) for forest in forests), strict=True)
    return Batch(np.stack(tokens), np.stack(positions), np.stack(subtree_end))


def _extending(forests: Sequence[Forest], sources: Annotated[HostArray, "N 3 T"]) -> Batch:
    """Runs only the slots that the earlier pool does not hold."""
    length = sources.shape[-1]
    fresh = [
        reuse.missing(own)[: len(forest.tokens)].nonzero()[0] for own, forest in zip(sources, forests, strict=True)
    ]
    count = bucket(max(map(len, fresh)), _FEWEST_FRESH, steps=2)
    slots = np.stack([np.pad(own, (0, count - len(own)), constant_values=length) for own in fresh]).astype(np.int32)
    whole = _whole(forests, length)
    inside = np.minimum(slots, length - 1)
    tokens = np.take_along_axis(whole.tokens, inside, axis=1)
    positions = np.take_along_axis(whole.positions, inside, axis=1)
    return Batch(tokens, positions, whole.subtree_end, slots, sources)


def _copies(shares: Sequence[_Share], shape: PoolShape, size: int) -> Copies:
    def prefixes(share: _Share) -> Iterator[tuple[int, HostArray]]:
        pairs = zip(share.calls, share.forest.slots, strict=True)
        yield from {call.place: slots[: call.shared] for call, slots in pairs}.items()

    def rests(share: _Share) -> Iterator[tuple[int, HostArray]]:
        for call, slots in zip(share.calls, share.forest.slots, strict=True):
            yield call.place * shape.rows + call.row, slots[call.shared :]

    def in_parts(by_shard: Sequence[Sequence[tuple[int, HostArray]]]) -> list[Annotated[HostArray, "N 3 C"]]:
        most = max(sum(len(slots) for _, slots in runs) for runs in by_shard)
        parts = max(1, -(-most // size))
        table = np.zeros((len(by_shard), 3, parts * size), np.int32)
        table[:, 1] = NOWHERE
        for own, runs in zip(table, by_shard, strict=True):
            first = 0
            for run, slots in runs:
                last = first + len(slots)
                own[0, first:last] = slots
                own[1, first:last] = run
                own[2, first:last] = np.arange(len(slots))
                first = last
        return np.split(table, parts, axis=-1)

    return Copies(
        shared=in_parts([list(prefixes(share)) for share in shares]),
        own=in_parts([list(rests(share)) for share in shares]),
    )


@functools.partial(jax.jit, static_argnums=0)
def _embedded(model: Decoder, table: Array, tokens: Annotated[Array, "N F"]) -> Annotated[Array, "NF W"]:
    return constrain(model.mesh, P(AXES), embed(model.mesh, table, tokens).reshape(tokens.size, -1))


@functools.partial(jax.jit, static_argnums=0)
def _normed(model: Decoder, x: Annotated[Array, "NT W"], scale: Array) -> Annotated[Array, "N T W"]:
    return rms_norm(x, scale, model.architecture.norm_epsilon).reshape(row_shards(model.mesh), -1, x.shape[-1])


@functools.partial(jax.jit, static_argnums=(0, 5))
@at_model_precision
def prefill_layer(
    model: Decoder, weights: Tree, x: Annotated[Array, "NF W"], batch: Batch, known: KeysAndValues | None, padded: int
) -> tuple[Annotated[Array, "NF W"], KeysAndValues]:
    """One layer, with the forests' keys and values at a length of `padded`."""
    a = model.architecture
    rotation = a.rope.rotation(batch.positions.ravel(), a.head_width)
    x, (keys, values) = forest_layer(model, weights, x, rotation, batch.subtree_end, batch.slots, known)
    padding = (0, 0), (0, padded - keys.shape[1]), (0, 0), (0, 0)
    return x, constrain(model.mesh, BY_HEAD, (jnp.pad(keys, padding), jnp.pad(values, padding)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def store(
    model: Decoder, runs: tuple[Array, ...], prefilled: KeysAndValues, copies: Annotated[Array, "N 3 C"]
) -> tuple[Array, ...]:
    def on_shard(runs: tuple[Array, ...], prefilled: KeysAndValues, copies: Array) -> tuple[Array, ...]:
        source, run, slot = copies[0]
        return tuple(write(old, run, slot, new[0, source]) for old, new in zip(runs, prefilled, strict=True))

    runs = on_each_shard(model.mesh, on_shard, (CACHED, BY_HEAD, BY_ROW), CACHED)(runs, prefilled, copies)
    return jax.lax.with_sharding_constraint(runs, on(model.mesh, *CACHED))
