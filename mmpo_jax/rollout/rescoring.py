"""Scores given replies as branches of a forest: the forward pass of the update step and of closed choices."""

import functools
from collections.abc import Iterator
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np

from mmpo_jax.kernels import Rows, logprobs_and_entropy
from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models import Decoder
from mmpo_jax.models.decoder import unembedding
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout.blocks import bucket


@functools.partial(jax.jit, static_argnums=(0, 3))
def score_rows(
    model: Decoder, variables: Tree, rows: Rows, temperature: float
) -> tuple[Annotated[Array, "R E"], Annotated[Array, "R E"]]:
    """The log-probability and entropy at each loss entry. Only those positions reach the vocabulary."""
    hidden, _ = model.apply(variables, rows.tokens, rows.positions, rows.subtree_end, method="forest")
    predicting = jnp.take_along_axis(hidden, rows.slot[..., None], axis=1).reshape(rows.slot.size, -1)
    logprobs, entropy = logprobs_and_entropy(predicting, unembedding(variables), jnp.ravel(rows.target), temperature)
    return logprobs.reshape(rows.slot.shape), entropy.reshape(rows.slot.shape)


def micro_batches(rows: Rows, count: int) -> Iterator[Rows]:
    """`count` rows at a time, longest first, each batch cut to the shortest rung that holds it."""
    order = np.argsort(-rows.length, kind="stable")
    for first in range(0, len(order), count):
        batch = Rows(*(column[order[first : first + count]] for column in rows))
        length = bucket(int(batch.length.max()), 128, steps=4)
        yield batch.resized(count, length, bucket(int(batch.mask.sum(1).max()), bucket(length) // 4))
