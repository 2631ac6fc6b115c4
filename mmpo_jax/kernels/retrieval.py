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
    """Exact top-k search by `keys @ query`.

    Args:
        query: the vector to search for.
        keys: the N vectors to search among.
        mask: the rows that may be found. The others score -inf, and get no gradient.
        k: how many to return, at most N.

    Returns:
        The k largest scores, best first, and their row indices. In a tie the earlier row comes first.
    """
    chex.assert_shape(keys, (len(mask), len(query)))
    scores = jnp.matmul(keys.astype(jnp.float32), query.astype(jnp.float32), precision=_EXACT)
    best, rows = jax.lax.top_k(jnp.where(mask, scores, -jnp.inf), k)
    return best, rows


def rerank_scores(
    weights: Annotated[Array, "2 D D"], query: Annotated[Array, "... D"], memories: Annotated[Array, "... K D"]
) -> Annotated[Array, "... K"]:
    """The scores of RMM's reranker (Tan et al., arXiv 2503.08026): `(q + W_q q) . (m + W_m m)`.

    Args:
        weights: `W_q` and `W_m`, stacked. Zeros give the retriever's own scores.
        query: the query's embedding `q`.
        memories: the embeddings `m` of K retrieved memories.

    Returns:
        A score for each memory.
    """
    chex.assert_shape(weights, (2, query.shape[-1], memories.shape[-1]))
    weights, query, memories = (array.astype(jnp.float32) for array in (weights, query, memories))
    query = query + jnp.matmul(query, weights[0].T, precision=_EXACT)
    # q . (m + W_m m) = (q + W_m^T q) . m, which multiplies one vector by W_m instead of K.
    query = query + jnp.matmul(query, weights[1], precision=_EXACT)
    return jnp.einsum("...kd,...d->...k", memories, query, precision=_EXACT)


def rerank_loss(
    noisy_scores: Annotated[Array, "... K"],
    advantages: Annotated[Array, "... K"],
    mask: Annotated[Array, "... K"],
    temperature: float = 0.5,
) -> Annotated[Array, "..."]:
    """RMM's REINFORCE loss (Tan et al., arXiv 2503.08026): `-sum(A * log softmax((s + g) / temperature))`.

    Args:
        noisy_scores: `s + g`, the scores of K memories plus the Gumbel noise that chose which to show.
        advantages: `A`, which is 0 for a memory that was not shown. Its gradient is not stopped.
        mask: False for padding, which gets no gradient.
        temperature: of the softmax.

    Returns:
        A loss for each query.
    """
    chex.assert_equal_shape([noisy_scores, advantages, mask])
    logprobs = jax.nn.log_softmax(jnp.where(mask, noisy_scores.astype(jnp.float32) / temperature, MASKED))
    return -(jnp.where(mask, advantages, 0) * jnp.where(mask, logprobs, 0)).sum(-1)
