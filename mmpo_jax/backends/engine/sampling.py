"""The rule that picks the next token."""

from typing import Annotated

import jax
import jax.numpy as jnp

from mmpo_jax.kernels.arrays import Array

_SPAN = 128
_BITS = 30


def sample(
    logits: Annotated[Array, "N V"],
    uniform: Annotated[Array, "N 2"],
    temperature: Annotated[Array, ""],
    top_p: float,
    top_k: int,
) -> tuple[Annotated[Array, "N"], Annotated[Array, "N"], Annotated[Array, "N"]]:
    """A token for each row, with its log-probability and the entropy, both tempered and before top-k and top-p."""
    centred = (logits - logits.max(-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)
    weights = jnp.exp(centred)
    mass = weights.sum(-1)
    token = jax.lax.cond(
        temperature > 0,
        lambda: _draw(_truncate(weights, top_p, top_k), uniform),
        lambda: centred.argmax(-1).astype(jnp.int32),
    )
    logprob = jnp.take_along_axis(centred, token[:, None], axis=1)[:, 0] - jnp.log(mass)
    return token, logprob, jnp.log(mass) - (weights * centred).sum(-1) / mass


def _truncate(weights: Annotated[Array, "N V"], top_p: float, top_k: int) -> Annotated[Array, "N V"]:
    if top_k:
        weights = _heaviest(weights, jnp.ones_like(weights), top_k)
    if top_p < 1:
        weights = _heaviest(weights, weights, top_p * weights.sum(-1, keepdims=True))
    return weights


def _heaviest(
    weights: Annotated[Array, "N V"], worth: Annotated[Array, "N V"], wanted: float | Annotated[Array, "N 1"]
) -> Annotated[Array, "N V"]:
    """Keeps the fewest largest weights whose `worth` adds up to `wanted`, with their ties, and zeroes the others.

    Floats from 0 to 1 are ordered as their 30 low bits are, so bisection finds the exact threshold with no sort.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def try_bit(number: Array, threshold: Annotated[Array, "N 1"]) -> Annotated[Array, "N 1"]:
        higher = threshold | (1 << (_BITS - 1 - number))
        enough = jnp.where(bits >= higher, worth, 0).sum(-1, keepdims=True) >= wanted
        return jnp.where(enough, higher, threshold)

    threshold = jax.lax.fori_loop(0, _BITS, try_bit, jnp.zeros_like(bits[:, :1]))
    return jnp.where(bits >= threshold, weights, 0)


def _draw(weights: Annotated[Array, "N V"], uniform: Annotated[Array, "N 2"]) -> Annotated[Array, "N"]:
    """Inverts the distribution function in two short steps: first a span of the vocabulary, then a token in it."""
    spans = jnp.pad(weights, ((0, 0), (0, -weights.shape[1] % _SPAN))).reshape(len(weights), -1, _SPAN)
    span = _invert(spans.sum(-1), uniform[:, 0])
    return span * _SPAN + _invert(jnp.take_along_axis(spans, span[:, None, None], axis=1)[:, 0], uniform[:, 1])


def _invert(weights: Annotated[Array, "N C"], uniform: Annotated[Array, "N"]) -> Annotated[Array, "N"]:
    running = weights.cumsum(-1)
    # The last possible entry whose interval starts at or below the draw: rounding can never pick a zero weight.
    reached = (weights > 0) & (running - weights <= uniform[:, None] * running[:, -1:])
    first_possible = (weights > 0).argmax(-1, keepdims=True)
    return jnp.where(reached, jnp.arange(weights.shape[1]), first_possible).max(-1).astype(jnp.int32)
