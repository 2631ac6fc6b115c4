"""Entropies and log-probabilities over a vocabulary."""

import functools
from collections.abc import Hashable
from typing import Annotated, Any

import chex
import jax
import jax.numpy as jnp
from jax import lax

from mmpo_jax.kernels.arrays import MASKED, Array, vary_alike


def token_entropy(logits: Annotated[Array, "... V"]) -> Annotated[Array, "..."]:
    """`-sum(p log p)` of `softmax(logits)`, in nats. Logits of `-inf` are allowed.

    >>> round(float(token_entropy(jnp.array([0.0, 0.0, -jnp.inf]))), 4)
    0.6931
    """
    logits = jnp.asarray(logits, jnp.float32)
    logprobs = jax.nn.log_softmax(jnp.where(jnp.isneginf(logits), MASKED, logits))
    return -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)


def belief_entropy(logits: Annotated[Array, "... L V"], mask: Annotated[Array, "... L"]) -> Annotated[Array, "..."]:
    """The mean token entropy over the positions of a reply that `mask` marks. An empty mask gives 0.

    >>> round(float(belief_entropy(jnp.zeros((2, 4)), jnp.array([True, False]))), 4)
    1.3863
    """
    mask = jnp.asarray(mask, bool)
    chex.assert_shape(mask, jnp.shape(logits)[:-1])
    entropy = token_entropy(jnp.where(mask[..., None], logits, 0))
    return jnp.where(mask, entropy, 0).sum(-1) / jnp.maximum(mask.sum(-1), 1)


def logprobs_and_entropy(
    hidden: Annotated[Array, "N D"],
    unembed: Annotated[Array, "V D"],
    targets: Annotated[Array, "N"],
    temperature: float | Array = 1.0,
    *,
    chunk_size: int = 2048,
    axis_name: Hashable | None = None,
) -> tuple[Annotated[Array, "N"], Annotated[Array, "N"]]:
    """Each target's log-probability, and the entropy, under `softmax(hidden @ unembed.T / temperature)`.

    The vocabulary is visited `chunk_size` entries at a time, forward and backward, so no `[N, V]` array exists.
    With `axis_name`, `unembed` is this device's equal part of a vocabulary that is split over that axis, in order.

    >>> logprob, entropy = logprobs_and_entropy(jnp.zeros((1, 3)), jnp.ones((4, 3)), jnp.array([2]))
    >>> round(float(logprob[0]), 4), round(float(entropy[0]), 4)
    (-1.3863, 1.3863)
    """
    hidden, unembed, targets = jnp.asarray(hidden, jnp.float32), jnp.asarray(unembed), jnp.asarray(targets, jnp.int32)
    chex.assert_rank([hidden, unembed, targets], [2, 2, 1])
    chex.assert_shape(hidden, (targets.shape[0], unembed.shape[1]))
    chunk_size = min(chunk_size, -(-unembed.shape[0] // 2))
    if axis_name is None:
        return _chunked(chunk_size, *vary_alike(hidden / temperature, unembed, targets))[:2]
    targets -= lax.axis_index(axis_name) * len(unembed)
    here = (targets >= 0) & (targets < len(unembed))
    logprob, entropy, log_total = _chunked(chunk_size, *vary_alike(hidden / temperature, unembed, here * targets))
    # The parts are joined outside the custom gradient, since pmap and shard_map transpose a sum differently.
    below = log_total - lax.pmax(lax.stop_gradient(log_total), axis_name)
    log_share = below - jnp.log(lax.psum(jnp.exp(below), axis_name))
    return lax.psum((here * (logprob + log_share), jnp.exp(log_share) * (entropy - log_share)), axis_name)


def _chunk(
    index: Array, size: int, hidden: Annotated[Array, "N D"], unembed: Annotated[Array, "V D"]
) -> tuple[Annotated[Array, "C"], Annotated[Array, "C D"], Annotated[Array, "N C"]]:
    """One chunk's token ids, weights and logits. The last chunk overlaps the one before; the overlap is masked."""
    start = jnp.minimum(index * size, unembed.shape[0] - size)
    ids = start + jnp.arange(size)
    weights = lax.dynamic_slice_in_dim(unembed, start, size).astype(jnp.float32)
    return ids, weights, jnp.where(ids >= index * size, hidden @ weights.T, MASKED)


def _forward(size: int, hidden: Array, unembed: Array, targets: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    def add_chunk(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # `moment` is sum(exp(x - peak) * (x - peak)): centring on the peak keeps small entropies accurate.
        peak, mass, moment, picked = carry
        ids, _, logits = _chunk(index, size, hidden, unembed)
        new_peak = jnp.maximum(peak, logits.max(-1))
        decay, centred = jnp.exp(peak - new_peak), logits - new_peak[:, None]
        weight = jnp.exp(centred)
        moment = decay * (moment + mass * (peak - new_peak)) + (weight * centred).sum(-1)
        here = jnp.take_along_axis(logits, jnp.clip(targets - ids[0], 0, size - 1)[:, None], axis=1)[:, 0]
        return new_peak, decay * mass + weight.sum(-1), moment, jnp.where(targets // size == index, here, picked)

    zero = jnp.zeros_like(targets, jnp.float32)
    chunks = -(-unembed.shape[0] // size)
    peak, mass, moment, picked = lax.fori_loop(0, chunks, add_chunk, (zero + MASKED, zero, zero, zero))
    log_mass = jnp.log(mass)
    entropy = log_mass - moment / mass
    log_total = peak + log_mass
    return (picked - peak - log_mass, entropy, log_total), (hidden, unembed, targets, log_total, entropy)


def _backward(size: int, saved: tuple[Array, ...], cotangents: tuple[Array, ...]) -> tuple[Array, Array, None]:
    hidden, unembed, targets, log_total, entropy = saved
    d_logprob, d_entropy, d_total = (cotangent[:, None] for cotangent in cotangents)

    def add_chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        d_hidden, d_unembed = carry
        ids, weights, logits = _chunk(index, size, hidden, unembed)
        logprobs = logits - log_total[:, None]
        probs = jnp.exp(logprobs)
        is_target = (ids == targets[:, None]) & (ids >= index * size)
        d_logits = d_logprob * (is_target - probs) + probs * (d_total - d_entropy * (logprobs + entropy[:, None]))
        d_weights = lax.dynamic_slice_in_dim(d_unembed, ids[0], size) + (d_logits.T @ hidden).astype(unembed.dtype)
        return d_hidden + d_logits @ weights, lax.dynamic_update_slice_in_dim(d_unembed, d_weights, ids[0], 0)

    chunks = -(-unembed.shape[0] // size)
    d_hidden, d_unembed = lax.fori_loop(0, chunks, add_chunk, (jnp.zeros_like(hidden), jnp.zeros_like(unembed)))
    return d_hidden, d_unembed, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(size: int, hidden: Array, unembed: Array, targets: Array) -> Any:
    """The targets' log-probabilities, the entropies, and the logits' log-sum-exp."""
    return _forward(size, hidden, unembed, targets)[0]


_chunked.defvjp(_forward, _backward)
