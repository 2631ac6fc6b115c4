"""Forest attention as three sweeps: the output, the queries' gradient, and the keys' and values' gradient.

Products take their operands in the queries' precision, and add up in float32.
"""

import functools
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from mmpo_jax.kernels.arrays import MASKED, Array, vary_alike
from mmpo_jax.kernels.pallas import gpu, tpu
from mmpo_jax.kernels.pallas.sweep import Sweep, Tiles


class _Settings(NamedTuple):
    run: Callable[[Sweep], Tiles]
    size: int
    scale: float


def attend(
    q: Annotated[Array, "T H D"],
    k: Annotated[Array, "T K D"],
    v: Annotated[Array, "T K D"],
    subtree_end: Annotated[Array, "T"],
    platform: str,
    block_size: int | None,
    interpret: bool,
) -> Annotated[Array, "T H D"]:
    loop, (length, _, width) = {"tpu": tpu, "gpu": gpu}[platform], q.shape
    size = max(loop.SMALLEST_BLOCK, _power_of_two(min(block_size or loop.BLOCK, length)))
    padding = -length % size

    def by_head(array: Annotated[Array, "T H D"]) -> Annotated[Array, "H T D"]:
        widened = (0, padding), (0, 0), (0, max(16, _power_of_two(width)) - width)
        return jnp.pad(jnp.asarray(array, jnp.bfloat16 if q.dtype == jnp.bfloat16 else jnp.float32), widened).swapaxes(
            0, 1
        )

    ends = jnp.concatenate([jnp.minimum(subtree_end, length), length + 1 + jnp.arange(padding)]).astype(jnp.int32)
    settings = _Settings(functools.partial(loop.run, interpret=interpret), size, width**-0.5)
    out = _attend(settings, *vary_alike(by_head(q), by_head(k), by_head(v), ends))
    return out.swapaxes(0, 1)[:length, :, :width].astype(q.dtype)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _meets(ends: Annotated[Array, "T"], size: int) -> Annotated[Array, "N N"]:
    """Whether any query of a row's block sees any key of a column's."""
    starts = jnp.arange(0, len(ends), size)
    return (starts <= starts[:, None]) & (starts[:, None] < ends.reshape(-1, size).max(-1))


def _product(left: Array, right: Array, *, transposed: bool = False) -> Array:
    contracted = (1,), (int(transposed),)
    precision = lax.Precision.DEFAULT if right.dtype == jnp.bfloat16 else None
    return lax.dot_general(left.astype(right.dtype), right, (contracted, ((), ())), precision, jnp.float32)


def _scores(
    scale: float, outer: Array, inner: Array, left: Array, right: Array, ends: Array, *, keys_first: bool = False
) -> Annotated[Array, "B B"]:
    size = len(left)
    slots = [block * size + lax.broadcasted_iota(jnp.int32, (size, size), i) for i, block in enumerate((outer, inner))]
    query, key = reversed(slots) if keys_first else slots
    return jnp.where((key <= query) & (query < ends), scale * _product(left, right, transposed=True), MASKED)


def _forward(settings: _Settings, q: Array, k: Array, v: Array, ends: Array) -> tuple[Array, Array]:
    def add(row: Array, column: Array, queries: Tiles, keys: Tiles, sums: Tiles) -> Tiles:
        (q,), (k, v, ends), (peak, mass, out) = queries, keys, sums
        scores = _scores(settings.scale, row, column, q, k, ends)
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        decay, weights = jnp.exp(peak - higher), jnp.exp(scores - higher)
        return higher, decay * mass + weights.sum(-1, keepdims=True), decay * out + _product(weights, v)

    sums = [(1, MASKED), (1, 0.0), (q.shape[2], 0.0)]
    peak, mass, out = settings.run(Sweep(len(q), _meets(ends, settings.size), [q], [k, v, ends[None, None]], sums, add))
    return (out / mass).astype(q.dtype), (peak + jnp.log(mass))[..., 0]


def _backward(
    settings: _Settings, q: Array, k: Array, v: Array, ends: Array, out: Array, log_total: Array, d_out: Array
) -> tuple[Array, Array, Array]:
    def add_to_queries(row: Array, column: Array, queries: Tiles, keys: Tiles, sums: Tiles) -> Tiles:
        (q, d_out, log_total, baseline), (k, v, ends) = queries, keys
        weights = jnp.exp(_scores(settings.scale, row, column, q, k, ends) - log_total)
        return [sums[0] + _product(weights * (_product(d_out, v, transposed=True) - baseline), k)]

    def add_to_keys(column: Array, row: Array, keys: Tiles, queries: Tiles, sums: Tiles) -> Tiles:
        (q, d_out, log_total, baseline), (k, v, ends) = queries, keys
        weights = jnp.exp(_scores(settings.scale, column, row, k, q, ends, keys_first=True) - log_total)
        d_scores = weights * (_product(v, d_out, transposed=True) - baseline)
        return sums[0] + _product(d_scores, q), sums[1] + _product(weights, d_out)

    meets, zero = _meets(ends, settings.size), (q.shape[2], 0.0)
    baseline = (out.astype(jnp.float32) * d_out).sum(-1)
    standing, lying = ([q, d_out, *(jnp.expand_dims(x, axis) for x in (log_total, baseline))] for axis in (2, 1))
    (d_q,) = settings.run(Sweep(len(q), meets, standing, [k, v, ends[None, None]], [zero], add_to_queries))
    by_query_head = settings.run(Sweep(len(q), meets.T, [k, v, ends[None, :, None]], lying, [zero] * 2, add_to_keys))
    d_k, d_v = (x.reshape(len(k), -1, *k.shape[1:]).sum(1) for x in by_query_head)
    return (settings.scale * d_q).astype(q.dtype), (settings.scale * d_k).astype(q.dtype), d_v.astype(q.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, q: Array, k: Array, v: Array, ends: Array) -> Array:
    return _attend_and_save(settings, q, k, v, ends)[0]


def _attend_and_save(settings: _Settings, *inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    results = sequential_vmap(functools.partial(_forward, settings))(*inputs)
    out, log_total = (checkpoint_name(array, "forest_attention") for array in results)
    return out, (*inputs, out, log_total)


def _gradients(settings: _Settings, saved: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    return *sequential_vmap(functools.partial(_backward, settings))(*saved, d_out), None


_attend.defvjp(_attend_and_save, _gradients)
