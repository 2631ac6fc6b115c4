"""Exact nearest neighbours, and RMM's reranker."""

import functools
from typing import Annotated

import chex
import jax
import jax.numpy as jnp

from mmpo_jax.kernels.arrays import MASKED, Array

_EXACT = jax.lax.Precision.HIGHEST


@functools.partial(jax.jit, static_argnames="k")
def nearest(
    query: Annotated[Array, "D"], keys: Annotated[Array, "N D"], mask: Annotated[Array, "N"], k: int
) -> tuple[Annotated[Array, "k"], Annotated[Array, "k"]]:
    """The k largest dot products and their rows, the first row first in a tie. A masked row scores -inf."""
    chex.assert_shape(keys, (len(mask), len(query)))
    scores = jnp.matmul(keys.astype(jnp.float32), query.astype(jnp.float32), precision=_EXACT)
    best, rows = jax.lax.top_k(jnp.where(mask, scores, -jnp.inf), k)
    return best, rows


def rerank_scores(
    weights: Annotated[Array, "2 D D"], query: Annotated[Array, "... D"], memories: Annotated[Array, "... K D"]
) -> Annotated[Array, "... K"]:
    """`(q + W_q q) . (m + W_m m)` for each memory. Zero weights give the retriever's own scores."""
    chex.assert_shape(weights, (2, query.shape[-1], memories.shape[-1]))
    weights, query, memories = (array.astype(jnp.float32) for array in (weights, query, memories))
    query = query + jnp.matmul(query, weights[0].T, precision=_EXACT)
    query = query + jnp.matmul(query, weights[1], precision=_EXACT)  # so that W_m meets one vector, and not K
    return jnp.einsum("...kd,...d->...k", memories, query, precision=_EXACT)


def rerank_loss(
    noisy_scores: Annotated[Array, "... K"],
    advantages: Annotated[Array, "... K"],
    mask: Annotated[Array, "... K"],
    temperature: float = 0.5,
) -> Annotated[Array, "..."]:
    """REINFORCE: `-sum(A * log softmax((s + g) / temperature))`. A memory that was not shown has advantage 0."""
    chex.assert_equal_shape([noisy_scores, advantages, mask])
    logprobs = jax.nn.log_softmax(jnp.where(mask, noisy_scores.astype(jnp.float32) / temperature, MASKED))
    return -(jnp.where(mask, advantages, 0) * jnp.where(mask, logprobs, 0)).sum(-1)
