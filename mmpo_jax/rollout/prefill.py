"""Fills the cache. Prompts run as a forest, so whatever they share, at any depth, is computed once."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import jax
import numpy as np

from mmpo_jax.kernels.arrays import Array, HostArray
from mmpo_jax.kernels.forest import fold, pad
from mmpo_jax.kernels.packing import deal
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import BY_ROW, ROWS, WHOLE, constrain, on, on_each_shard, row_shards
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout.blocks import Block, PoolShape, Request, row_rung
from mmpo_jax.rollout.cache import CACHED, PREFILLED, LayerCache, store
from mmpo_jax.rollout.reuse import KeysAndValues, Pool, extend


class _Waiting(NamedTuple):
    place: int
    row: int
    shared: int
    request: Request


def prefill(
    model: Decoder,
    variables: Tree,
    caches: list[LayerCache],
    shape: PoolShape,
    requests: Sequence[Request],
    admitted: Mapping[int, Block],
    row_tokens: int,
    earlier: Pool | None = None,
) -> list[LayerCache]:
    """Caches all but the last token of each prompt of the `admitted` blocks, each on the shard of its place."""
    shards = row_shards(model.mesh)
    seats: list[list[_Waiting]] = [[] for _ in range(shards)]
    for place, block in admitted.items():
        own = (_Waiting(place, row, block.shared, requests[index]) for row, index in enumerate(block.members))
        seats[place * shards // shape.blocks] += own
    for shares in itertools.zip_longest(*(_deal(own, row_tokens) for own in seats), fillvalue=list[_Waiting]()):
        forests = [fold([seat.request.prompt[:-1] for seat in share]) for share in shares]
        if earlier:
            prefilled = extend(model, variables, earlier, forests, [[s.request for s in share] for share in shares])
        else:
            length = row_rung(max(len(forest.tokens) for forest in forests))
            padded = zip(*(pad(forest, length)[:3] for forest in forests), strict=True)
            prefilled = keys_and_values(model, variables, *map(np.stack, padded))
        shared_source = np.full((shape.blocks, shape.shared), -1, np.int32)
        own_source = np.full((shape.blocks, shape.rows, shape.own), -1, np.int32)
        for share, forest in zip(shares, forests, strict=True):
            for (place, row, shared, _), slots in zip(share, forest.slots, strict=True):
                shared_source[place, :shared] = slots[:shared]
                own_source[place, row, : len(slots) - shared] = slots[shared:]
        sources = _spread(model, shared_source, own_source)
        caches = [_store(model, cache, prefilled, np.int32(layer), *sources) for layer, cache in enumerate(caches)]
    return caches


def _deal(seats: Sequence[_Waiting], row_tokens: int) -> list[list[_Waiting]]:
    prompts = [seat.request.prompt[:-1] for seat in seats]
    return [[seats[index] for index in share] for share in deal(prompts, max([row_tokens, *map(len, prompts)]))]


def _spread(model: Decoder, *arrays: HostArray) -> list[Array]:
    """Sends each shard its own rows, once for all layers."""
    return [jax.make_array_from_callback(array.shape, on(model.mesh, ROWS), array.__getitem__) for array in arrays]


@functools.partial(jax.jit, static_argnums=0)
def keys_and_values(model: Decoder, variables: Tree, *forests: Annotated[HostArray, "N T"]) -> KeysAndValues:
    return constrain(model.mesh, PREFILLED, model.apply(variables, *forests, method="forest")[1])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _store(model: Decoder, cache: LayerCache, prefilled: KeysAndValues, *places: Array) -> LayerCache:
    cache = on_each_shard(model.mesh, store, (CACHED, PREFILLED, WHOLE, BY_ROW, BY_ROW), CACHED)(
        cache, prefilled, *places
    )
    return jax.lax.with_sharding_constraint(cache, on(model.mesh, *CACHED))
