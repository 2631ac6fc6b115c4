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
from mmpo_jax.kernels.blockwise import mask_in_blocks, meeting_blocks
from mmpo_jax.kernels.pallas import gpu, tpu
from mmpo_jax.kernels.pallas.sweep import Sweep, Tiles


class _Settings(NamedTuple):
    run: Callable[[Sweep], Tiles]
    size: int
    scale: float


def attend(
    q: Annotated[Array, "F H D"],
    k: Annotated[Array, "T K D"],
    v: Annotated[Array, "T K D"],
    slots: Annotated[Array, "F"],
    ends: Annotated[Array, "T"],
    platform: str,
    block_size: int | None,
    interpret: bool,
) -> Annotated[Array, "F H D"]:
    loop = {"tpu": tpu, "gpu": gpu}[platform]
    count, _, width = q.shape
    size = max(loop.SMALLEST_BLOCK, _power_of_two(min(block_size or loop.BLOCK, len(k))))
    dtype = jnp.bfloat16 if q.dtype == jnp.bfloat16 else jnp.float32

    def by_head(array: Annotated[Array, "T H D"]) -> Annotated[Array, "H T D"]:
        padding = (0, -len(array) % size), (0, 0), (0, max(16, _power_of_two(width)) - width)
        return jnp.pad(jnp.asarray(array, dtype), padding).swapaxes(0, 1)

    settings = _Settings(functools.partial(loop.run, interpret=interpret), size, width**-0.5)
    out = _attend(settings, *vary_alike(by_head(q), by_head(k), by_head(v), *mask_in_blocks(slots, ends, size)))
    return out.swapaxes(0, 1)[:count, :, :width].astype(q.dtype)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _standing(numbers: Annotated[Array, "N B"]) -> Annotated[Array, "1 T 1"]:
    return numbers.reshape(1, -1, 1)


def _lying(numbers: Annotated[Array, "N B"]) -> Annotated[Array, "1 1 T"]:
    return numbers.reshape(1, 1, -1)


def _product(left: Array, right: Array, *, transposed: bool = False) -> Array:
    contracted = (1,), (int(transposed),)
    precision = lax.Precision.DEFAULT if right.dtype == jnp.bfloat16 else None
    return lax.dot_general(left.astype(right.dtype), right, (contracted, ((), ())), precision, jnp.float32)


def _scores(
    scale: float, column: Array, left: Array, right: Array, slots: Array, ends: Array, *, keys_first: bool = False
) -> Annotated[Array, "B B"]:
    size = len(left)
    key = column * size + lax.broadcasted_iota(jnp.int32, (size, size), 0 if keys_first else 1)
    return jnp.where((key <= slots) & (slots < ends), scale * _product(left, right, transposed=True), MASKED)


def _forward(settings: _Settings, q: Array, k: Array, v: Array, slots: Array, ends: Array) -> tuple[Array, Array]:
    def add(row: Array, column: Array, queries: Tiles, keys: Tiles, sums: Tiles) -> Tiles:
        (q, slots), (k, v, ends), (peak, mass, out) = queries, keys, sums
        scores = _scores(settings.scale, column, q, k, slots, ends)
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        decay, weights = jnp.exp(peak - higher), jnp.exp(scores - higher)
        return higher, decay * mass + weights.sum(-1, keepdims=True), decay * out + _product(weights, v)

    sums = [(1, MASKED), (1, 0.0), (q.shape[2], 0.0)]
    sweep = Sweep(len(q), meeting_blocks(slots, ends), [q, _standing(slots)], [k, v, _lying(ends)], sums, add)
    peak, mass, out = settings.run(sweep)
    return (out / mass).astype(q.dtype), (peak + jnp.log(mass))[..., 0]


def _backward(
    settings: _Settings,
    q: Array,
    k: Array,
    v: Array,
    slots: Array,
    ends: Array,
    out: Array,
    log_total: Array,
    d_out: Array,
) -> tuple[Array, Array, Array]:
    def add_to_queries(row: Array, column: Array, queries: Tiles, keys: Tiles, sums: Tiles) -> Tiles:
        (q, d_out, log_total, baseline, slots), (k, v, ends) = queries, keys
        weights = jnp.exp(_scores(settings.scale, column, q, k, slots, ends) - log_total)
        return [sums[0] + _product(weights * (_product(d_out, v, transposed=True) - baseline), k)]

    def add_to_keys(column: Array, row: Array, keys: Tiles, queries: Tiles, sums: Tiles) -> Tiles:
        (q, d_out, log_total, baseline, slots), (k, v, ends) = queries, keys
        weights = jnp.exp(_scores(settings.scale, column, k, q, slots, ends, keys_first=True) - log_total)
        d_scores = weights * (_product(v, d_out, transposed=True) - baseline)
        return sums[0] + _product(d_scores, q), sums[1] + _product(weights, d_out)

    meets = meeting_blocks(slots, ends)
    zero = q.shape[2], 0.0
    baseline = (out.astype(jnp.float32) * d_out).sum(-1)
    standing = [q, d_out, log_total[:, :, None], baseline[:, :, None], _standing(slots)]
    (d_q,) = settings.run(Sweep(len(q), meets, standing, [k, v, _lying(ends)], [zero], add_to_queries))

    # A block of keys that no query sees still needs one visit, to write its zeros.
    met = meets.T.at[:, 0].set(meets[0] | ~meets.any(0))
    lying = [q, d_out, log_total[:, None], baseline[:, None], _lying(slots)]
    by_query_head = settings.run(Sweep(len(q), met, [k, v, _standing(ends)], lying, [zero] * 2, add_to_keys))
    d_k, d_v = (x.reshape(len(k), -1, *k.shape[1:]).sum(1) for x in by_query_head)
    return (settings.scale * d_q).astype(q.dtype), (settings.scale * d_k).astype(q.dtype), d_v.astype(q.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, q: Array, k: Array, v: Array, slots: Array, ends: Array) -> Array:
    return _attend_and_save(settings, q, k, v, slots, ends)[0]


def _attend_and_save(settings: _Settings, *inputs: Array) -> tuple[Array, tuple[Array, ...]]:
    results = sequential_vmap(functools.partial(_forward, settings))(*inputs)
    out, log_total = (checkpoint_name(array, "forest_attention") for array in results)
    return out, (*inputs, out, log_total)


def _gradients(settings: _Settings, saved: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    return *sequential_vmap(functools.partial(_backward, settings))(*saved, d_out), None, None


_attend.defvjp(_attend_and_save, _gradients)
