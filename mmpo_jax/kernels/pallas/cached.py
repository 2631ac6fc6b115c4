"""Decode's attention over P pieces of a cache, each with its own length. Successive pieces share their queries."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from mmpo_jax.kernels.arrays import Array
from mmpo_jax.kernels.cached import TILES, Partial, attend_once, join, nothing
from mmpo_jax.kernels.pallas import gpu

_GPU_QUERIES = 64  # the sums of more would not fit a program's registers


def on_gpu(
    q: Annotated[Array, "NK Q D"],
    keys: Annotated[Array, "P S D"],
    values: Annotated[Array, "P S D"],
    length: Annotated[Array, "P"],
    interpret: bool,
) -> Partial:
    """A program for each piece and each `_GPU_QUERIES` of its queries, which loads tiles as far as its length."""
    pieces, slots, width = keys.shape
    count = q.shape[1]
    together = min(max(16, pl.next_power_of_2(count)), _GPU_QUERIES)  # as Triton's products need
    padded = pl.cdiv(count, together) * together
    tile = min(slots, TILES["gpu"])
    each = pieces // len(q)

    def kernel(lengths: Any, queries: Any, keys: Any, values: Any, out: Any, log_total: Any) -> None:
        length = lengths[pl.program_id(0)]

        @pl.when(length > 0)
        def _() -> None:
            held = queries[...]

            def add_tile(index: Array, so_far: Partial) -> Partial:
                span = pl.ds(index * tile, tile)
                visible = index * tile + lax.broadcasted_iota(jnp.int32, (together, tile), 1) < length
                return join(so_far, attend_once(held, keys[span, :], values[span, :], visible))

            out[...], log_total[...] = lax.fori_loop(0, pl.cdiv(length, tile), add_tile, nothing(held))

    def results(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, together, columns), lambda piece, part: (piece, part, 0))

    cached = pl.BlockSpec((None, slots, width), lambda piece, part: (piece, 0, 0))
    queries = pl.BlockSpec((None, together, width), lambda piece, part: (lax.div(piece, each), part, 0))
    call = pl.pallas_call(
        kernel,
        _results(keys, padded),
        grid=(pieces, padded // together),
        in_specs=[pl.BlockSpec(), queries, cached, cached],
        out_specs=[results(width), results(1)],
        compiler_params=None if interpret else gpu.triton_params(),
        interpret=interpret,
        name="cached_attention",
    )
    out, log_total = call(length, jnp.pad(q, ((0, 0), (0, padded - count), (0, 0))), keys, values)
    return Partial(out[:, :count], log_total[:, :count])


def on_tpu(
    q: Annotated[Array, "NK Q D"],
    keys: Annotated[Array, "P S D"],
    values: Annotated[Array, "P S D"],
    length: Annotated[Array, "P"],
    interpret: bool,
) -> Partial:
    """The grid runs through a list of the pieces in use, so others are not even fetched."""
    pieces, slots, width = keys.shape
    count = q.shape[1]
    each = pieces // len(q)

    def kernel(in_use: Any, lengths: Any, queries: Any, keys: Any, values: Any, out: Any, log_total: Any) -> None:
        visible = lax.broadcasted_iota(jnp.int32, (count, slots), 1) < lengths[in_use[pl.program_id(0)]]
        out[...], log_total[...] = attend_once(queries[...], keys[...], values[...], visible)

    def own(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda step, in_use, _: (in_use[step], 0, 0))

    shared = pl.BlockSpec((None, count, width), lambda step, in_use, _: (lax.div(in_use[step], each), 0, 0))
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(jnp.maximum((length > 0).sum(), 1),),
        in_specs=[shared, own(slots, width), own(slots, width)],
        out_specs=[own(count, width), own(count, 1)],
    )
    call = pl.pallas_call(kernel, _results(keys, count), grid_spec=grid, interpret=interpret, name="cached_attention")
    (in_use,) = jnp.nonzero(length, size=pieces)
    return Partial(*call(in_use, length, q, keys, values))


def _results(keys: Annotated[Array, "P S D"], queries: int) -> list[jax.ShapeDtypeStruct]:
    varying = jax.typeof(keys).manual_axis_type
    return [
        jax.ShapeDtypeStruct((len(keys), queries, width), jnp.float32, manual_axis_type=varying)
        for width in (keys.shape[2], 1)
    ]
