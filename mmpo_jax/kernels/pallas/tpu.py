"""The TPU's loop. The grid runs through a list of the pairs of blocks that meet, so others are not even fetched."""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from mmpo_jax.kernels.pallas.sweep import Sweep, Tiles

BLOCK, SMALLEST_BLOCK = 512, 128


def run(sweep: Sweep, interpret: bool) -> Tiles:
    outers, inputs = len(sweep.outer), len(sweep.outer) + len(sweep.inner)

    def kernel(outer: Any, inner: Any, *refs: Any) -> None:
        pair, sums = pl.program_id(1), refs[inputs:]

        def write(values: Tiles) -> None:
            for ref, value in zip(sums, values, strict=True):
                ref[...] = value

        # A result stays in fast memory for as long as its outer block does.
        pl.when((pair == 0) | (outer[pair] != outer[jnp.maximum(pair - 1, 0)]))(lambda: write(sweep.first_sums()))
        tiles = [ref[...] for ref in refs]
        write(sweep.add(outer[pair], inner[pair], tiles[:outers], tiles[outers:inputs], tiles[inputs:]))

    def tiles(arrays: Any, side: int) -> list[pl.BlockSpec]:
        return [sweep.tile(array, lambda pair, *lists: lists[side][pair]) for array in arrays]

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(sweep.heads, sweep.meets.sum()),
        in_specs=[*tiles(sweep.outer, 0), *tiles(sweep.inner, 1)],
        out_specs=tiles(sweep.results(), 0),
    )
    options = pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary"))
    call = pl.pallas_call(
        kernel, sweep.results(), grid_spec=grid, compiler_params=options, interpret=interpret, name="forest_attention"
    )
    return call(*jnp.nonzero(sweep.meets, size=sweep.meets.size), *sweep.outer, *sweep.inner)
