"""Entropies and log-probabilities over a vocabulary."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Annotated, Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from mmpo_jax.kernels.arrays import MASKED, Array, vary_alike

_TILES = 8


def token_entropy(logits: Annotated[Array, "... V"]) -> Annotated[Array, "..."]:
    """The entropy `-sum(p log p)` of `p = softmax(logits)` over the last axis, in nats.

    Logits of `-inf` are allowed, and get no gradient.

    >>> round(float(token_entropy(jnp.array([0.0, 0.0, -jnp.inf]))), 4)
    0.6931
    """
    logits = jnp.asarray(logits, jnp.float32)
    logprobs = jax.nn.log_softmax(jnp.where(jnp.isneginf(logits), MASKED, logits))
    return -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)


def belief_entropy(logits: Annotated[Array, "... L V"], mask: Annotated[Array, "... L"]) -> Annotated[Array, "..."]:
    """MMPO's belief entropy (Liu et al., arXiv 2605.30159): the mean of `token_entropy` over a reply.

    Args:
        logits: at each of the reply's L positions.
        mask: the positions that count. The others get no gradient.

    Returns:
        The mean in nats, or 0 if no position counts.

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
    needed: Annotated[Array, "N"] | None = None,
    dtype: str = "float32",
) -> tuple[Annotated[Array, "N"], Annotated[Array, "N"]]:
    """Each target's log-probability, and the entropy, under `softmax(hidden @ unembed.T / temperature)`.

    No `[N, V]` array exists, forward or backward. Both results have gradients, in reverse mode only.

    Args:
        hidden: the final hidden states of N positions.
        unembed: the output embedding.
        targets: the token id to score at each position.
        temperature: divides the logits.
        chunk_size: how many vocabulary entries are processed at a time.
        axis_name: if given, `unembed` is this device's equal part of a vocabulary that is split over that axis.
        needed: if given, the positions are cut into up to eight tiles, and a tile with no needed position is skipped.
            Its results mean nothing, and it gets no gradient.
        dtype: of the matrix products' operands. The products accumulate in float32.

    Returns:
        The log-probabilities and the entropies, in nats.

    >>> logprob, entropy = logprobs_and_entropy(jnp.zeros((1, 3)), jnp.ones((4, 3)), jnp.array([2]))
    >>> round(float(logprob[0]), 4), round(float(entropy[0]), 4)
    (-1.3863, 1.3863)
    """
    hidden = jnp.asarray(hidden, jnp.float32)
    unembed = jnp.asarray(unembed)
    targets = jnp.asarray(targets, jnp.int32)
    chex.assert_rank([hidden, unembed, targets], [2, 2, 1])
    chex.assert_shape(hidden, (targets.shape[0], unembed.shape[1]))
    settings = _Settings(min(chunk_size, -(-unembed.shape[0] // 2)), dtype)
    tiles = jnp.ones(1, bool)  # whether each tile of positions is computed
    if needed is not None:
        tiles = jnp.reshape(needed, (math.gcd(len(needed), _TILES), -1)).any(-1)

    def chunked(targets: Array) -> tuple[Array, Array, Array]:
        return _chunked(settings, *vary_alike(hidden / temperature, unembed, targets, tiles))

    if axis_name is None:
        return chunked(targets)[:2]
    targets -= lax.axis_index(axis_name) * len(unembed)
    here = (targets >= 0) & (targets < len(unembed))
    logprob, entropy, log_total = chunked(here * targets)
    # The parts are joined outside the custom gradient, since pmap and shard_map transpose a sum differently.
    below = log_total - lax.pmax(lax.stop_gradient(log_total), axis_name)
    log_share = below - jnp.log(lax.psum(jnp.exp(below), axis_name))
    return lax.psum((here * (logprob + log_share), jnp.exp(log_share) * (entropy - log_share)), axis_name)


class _Settings(NamedTuple):
    size: int  # of a chunk
    dtype: str

    def product(self, subscripts: str, left: Array, right: Array) -> Array:
        """Takes subscripts, because on a CPU XLA turns a transposed bfloat16 operand into a float32 copy."""
        operands = left.astype(self.dtype), right.astype(self.dtype)
        return jnp.einsum(subscripts, *operands, preferred_element_type=jnp.float32)


def _chunk(
    index: Array, settings: _Settings, hidden: Annotated[Array, "N D"], unembed: Annotated[Array, "V D"]
) -> tuple[Annotated[Array, "C"], Annotated[Array, "C D"], Annotated[Array, "N C"]]:
    """One chunk's token ids, weights and logits. The last chunk overlaps the one before; the overlap is masked."""
    size = settings.size
    start = jnp.minimum(index * size, unembed.shape[0] - size)
    ids = start + jnp.arange(size)
    weights = lax.dynamic_slice_in_dim(unembed, start, size)
    logits = settings.product("nd,cd->nc", hidden, weights)
    return ids, weights, jnp.where(ids >= index * size, logits, MASKED)


def _forward(settings: _Settings, unembed: Array, hidden: Array, targets: Array) -> tuple[Array, Array, Array]:
    size = settings.size

    def add_chunk(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # An online softmax. Over the logits x so far, `peak` is max(x), `mass` is sum(exp(x - peak)), and `moment` is
        # sum(exp(x - peak) * (x - peak)), whose centring keeps small entropies accurate. `picked` is the target's x.
        peak, mass, moment, picked = carry
        ids, _, logits = _chunk(index, settings, hidden, unembed)
        new_peak = jnp.maximum(peak, logits.max(-1))
        decay = jnp.exp(peak - new_peak)
        centred = logits - new_peak[:, None]
        weight = jnp.exp(centred)
        moment = decay * (moment + mass * (peak - new_peak)) + (weight * centred).sum(-1)
        here = jnp.take_along_axis(logits, jnp.clip(targets - ids[0], 0, size - 1)[:, None], axis=1)[:, 0]
        return new_peak, decay * mass + weight.sum(-1), moment, jnp.where(targets // size == index, here, picked)

    zero = jnp.zeros_like(targets, jnp.float32)
    chunks = -(-unembed.shape[0] // size)
    peak, mass, moment, picked = lax.fori_loop(0, chunks, add_chunk, (zero + MASKED, zero, zero, zero))
    log_mass = jnp.log(mass)
    return picked - peak - log_mass, log_mass - moment / mass, peak + log_mass


def _backward(
    settings: _Settings, unembed: Array, d_unembed: Array | None, hidden: Array, targets: Array, *columns: Array
) -> tuple[Array | None, Array]:
    """Adds to `d_unembed`, unless that is None, and gives the gradient of `hidden`."""
    size = settings.size
    entropy, log_total, d_logprob, d_entropy, d_total = (column[:, None] for column in columns)

    def add_chunk(index: Array, carry: tuple[Array | None, Array]) -> tuple[Array | None, Array]:
        d_unembed, d_hidden = carry
        ids, weights, logits = _chunk(index, settings, hidden, unembed)
        logprobs = logits - log_total
        probs = jnp.exp(logprobs)
        is_target = (ids == targets[:, None]) & (ids >= index * size)
        d_logits = d_logprob * (is_target - probs) + probs * (d_total - d_entropy * (logprobs + entropy))
        if d_unembed is not None:
            d_weights = settings.product("nc,nd->cd", d_logits, hidden).astype(unembed.dtype)
            d_weights += lax.dynamic_slice_in_dim(d_unembed, ids[0], size)
            d_unembed = lax.dynamic_update_slice_in_dim(d_unembed, d_weights, ids[0], 0)
        return d_unembed, d_hidden + settings.product("nc,cd->nd", d_logits, weights)

    return lax.fori_loop(0, -(-unembed.shape[0] // size), add_chunk, (d_unembed, jnp.zeros_like(hidden)))


def _over_tiles(
    tiles: Annotated[Array, "M"], run: Callable[..., Any], skip: Callable[..., Any], carry: Any, *arrays: Array
) -> tuple[Any, Any]:
    """Scans over M equal parts of the arrays, with `run` where `tiles` is true and `skip` elsewhere."""
    if len(tiles) == 1:
        return run(carry, *arrays)
    parts = [array.reshape(len(tiles), -1, *array.shape[1:]) for array in arrays]
    carry, results = lax.scan(lambda carry, x: lax.cond(x[0], run, skip, carry, *x[1]), carry, (tiles, parts))
    return carry, jax.tree.map(lambda result: lax.collapse(result, 0, 2), results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(settings: _Settings, hidden: Array, unembed: Array, targets: Array, tiles: Array) -> Any:
    """The targets' log-probabilities, the entropies, and the logits' log-sum-exp."""

    def run(_: None, hidden: Array, targets: Array) -> tuple[None, tuple[Array, ...]]:
        return None, _forward(settings, unembed, hidden, targets)

    def skip(_: None, hidden: Array, targets: Array) -> tuple[None, tuple[Array, ...]]:
        return None, (jnp.zeros_like(targets, jnp.float32),) * 3

    return _over_tiles(tiles, run, skip, None, hidden, targets)[1]


def _chunked_and_save(settings: _Settings, *inputs: Any) -> tuple[Any, tuple[Any, ...]]:
    hidden, unembed, targets, tiles = (primal.value for primal in inputs)
    logprob, entropy, log_total = _chunked(settings, hidden, unembed, targets, tiles)
    trained = unembed if inputs[1].perturbed else None  # a frozen head's gradient would be a third of the work
    return (logprob, entropy, log_total), (unembed, trained, tiles, hidden, targets, entropy, log_total)


def _gradients(settings: _Settings, saved: tuple[Any, ...], cotangents: tuple[Any, ...]) -> tuple[Any, ...]:
    unembed, trained, tiles, *arrays = saved
    for cotangent in cotangents:
        arrays.append(jnp.zeros_like(arrays[-1]) if isinstance(cotangent, SymbolicZero) else cotangent)

    def skip(d_unembed: Array | None, hidden: Array, *_: Array) -> tuple[Array | None, Array]:
        return d_unembed, jnp.zeros_like(hidden)

    run = functools.partial(_backward, settings, unembed)
    d_unembed, d_hidden = _over_tiles(tiles, run, skip, jax.tree.map(jnp.zeros_like, trained), *arrays)
    return d_hidden, d_unembed, None, None


_chunked.defvjp(_chunked_and_save, _gradients, symbolic_zeros=True)
