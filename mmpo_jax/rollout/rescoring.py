"""Scores given replies as branches of a forest: the forward pass of the update step and of closed choices."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from mmpo_jax.kernels import Rows, logprobs_and_entropy, pack
from mmpo_jax.kernels.arrays import Array, HostArray
from mmpo_jax.kernels.packing import Dealer
from mmpo_jax.models import Decoder
from mmpo_jax.models.decoder import unembedding
from mmpo_jax.models.sharding import BY_ROW, WHOLE, constrain, on_each_shard
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout.blocks import bucket, row_rung


@functools.partial(jax.jit, static_argnums=(0, 3))
def score_rows(
    model: Decoder, variables: Tree, rows: Rows, temperature: float
) -> tuple[Annotated[Array, "R E"], Annotated[Array, "R E"]]:
    """The log-probability and entropy at each loss entry. Only those positions reach the vocabulary."""
    mesh, axis_name = model.mesh, "tensor" if model.mesh.size > 1 else None

    def score(hidden: Array, unembed: Array, slot: Array, target: Array) -> tuple[Array, Array]:
        predicting = jnp.take_along_axis(hidden, slot[..., None], axis=1).reshape(slot.size, -1)
        logprobs, entropy = logprobs_and_entropy(predicting, unembed, target.ravel(), temperature, axis_name=axis_name)
        return logprobs.reshape(slot.shape), entropy.reshape(slot.shape)

    hidden, _ = model.apply(variables, rows.tokens, rows.positions, rows.subtree_end, method="forest")
    sharded = on_each_shard(mesh, score, (BY_ROW, P("tensor"), BY_ROW, BY_ROW), BY_ROW)
    return constrain(mesh, WHOLE, sharded(hidden, unembedding(variables), rows.slot, rows.target))


def pack_evenly(
    prompts: Sequence[HostArray], replies: Sequence[HostArray], row_tokens: int, shards: int, **entries: Any
) -> Rows:
    """`pack`, with rows as short as they can be without another micro-batch, so that no shard is left idle."""
    calls = [np.concatenate([prompt, reply[:-1]]) for prompt, reply in zip(prompts, replies, strict=True)]
    shortest = max(map(len, calls), default=0) + 1
    length = max(row_tokens, shortest)
    if shards > 1:
        dealer = Dealer(calls)
        most = -(-len(dealer.deal(length)) // shards) * shards
        shorter = range(shortest, length, max(1, length // 32))
        first_to_fit = bisect.bisect(shorter, False, key=lambda tried: len(dealer.deal(tried)) <= most)
        length = [*shorter, length][first_to_fit]
    return pack(prompts, replies, length, **entries)


def micro_batches(rows: Rows, count: int) -> Iterator[Rows]:
    """`count` rows at a time, longest first, each batch cut to the shortest rung that holds it."""
    order = np.argsort(-rows.length, kind="stable")
    for first in range(0, len(order), count):
        batch = Rows(*(column[order[first : first + count]] for column in rows))
        length = row_rung(int(batch.length.max()))
        yield batch.resized(count, length, bucket(int(batch.mask.sum(1).max()), bucket(length) // 4))
