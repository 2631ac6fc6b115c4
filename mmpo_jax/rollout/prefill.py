"""Fills the cache. Prompts run as a forest, so whatever they share, at any depth, is computed once."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax
import numpy as np

from mmpo_jax.kernels.arrays import Array, HostArray
from mmpo_jax.kernels.forest import fold, pad
from mmpo_jax.kernels.packing import deal
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import ROWS, on, row_shards
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout.blocks import Block, PoolShape, Request, bucket
from mmpo_jax.rollout.cache import LayerCache, store
from mmpo_jax.rollout.reuse import Pool, extend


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
    """Caches all but the last token of each prompt of the `admitted` blocks, which are keyed by their place."""
    seats = [(place, row, block) for place, block in admitted.items() for row in range(len(block.members))]
    asked = [requests[block.members[row]] for _, row, block in seats]
    prompts = [request.prompt[:-1] for request in asked]
    dealt, shards = deal(prompts, max(row_tokens, *map(len, prompts))), row_shards(model.mesh)
    for first in range(0, len(dealt), shards):
        shares = dealt[first : first + shards]
        shares += [[]] * (shards - len(shares))
        forests = [fold([prompts[index] for index in share]) for share in shares]
        if earlier:
            prefilled = extend(model, variables, earlier, forests, [[asked[i] for i in share] for share in shares])
        else:
            length = bucket(max(len(forest.tokens) for forest in forests), 128, steps=4)
            padded = zip(*(pad(forest, length)[:3] for forest in forests), strict=True)
            prefilled = _keys_and_values(model, variables, *map(np.stack, padded))
        length = prefilled[0].shape[2]
        shared_source = np.full((shape.blocks, shape.shared), -1, np.int32)
        own_source = np.full((shape.blocks, shape.rows, shape.own), -1, np.int32)
        for number, (share, forest) in enumerate(zip(shares, forests, strict=True)):
            for index, slots in zip(share, forest.slots, strict=True):
                place, row, block = seats[index]
                shared_source[place, : block.shared] = number * length + slots[: block.shared]
                own_source[place, row, : len(slots) - block.shared] = number * length + slots[block.shared :]
        caches = [
            _store(model, cache, prefilled, np.int32(layer), shared_source, own_source)
            for layer, cache in enumerate(caches)
        ]
    return caches


@functools.partial(jax.jit, static_argnums=0)
def _keys_and_values(model: Decoder, variables: Tree, *forests: Annotated[HostArray, "N T"]) -> Any:
    return model.apply(variables, *forests, method="forest")[1]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _store(model: Decoder, cache: LayerCache, prefilled: tuple[Array, Array], *places: Array) -> LayerCache:
    return jax.lax.with_sharding_constraint(store(cache, prefilled, *places), on(model.mesh, ROWS, "tensor"))
