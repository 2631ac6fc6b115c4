"""Plans a round on the host: which calls share a prefix, and the shape of the pool that decodes them."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Annotated, NamedTuple

from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.kernels.forest import shared_length
from mmpo_jax.rollout.prompts import Message


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """A call as a backend gets it."""

    prompt: Annotated[HostArray, "P"]
    max_tokens: int
    seed: tuple[int, ...] = ()  # decides the reply, whatever else is in the round
    group: Hashable = None  # requests of one group store their common prefix once; None shares nothing
    stop: Sequence[str] = ()
    choices: Sequence[str] = ()
    extends: tuple[int, ...] | None = None  # the seed of the call before, if this one only appends to its messages
    messages: Sequence[Message] = ()  # what `prompt` encodes, for a backend that takes text


class Block(NamedTuple):
    members: list[int]  # indices of requests
    shared: int  # the length of their common prefix, which leaves each prompt its last token


class PoolShape(NamedTuple):
    blocks: int
    rows: int  # in each block
    shared: int  # cache slots of a block's prefix
    own: int  # cache slots of a row: the rest of its prompt, and its reply
    reply: int  # the most tokens that a row samples


def bucket(size: int, smallest: int = 1, steps: int = 1) -> int:
    """Rounds up to a ladder with `steps` rungs for each doubling, which bounds the number of compiled shapes."""
    rung = max(smallest, (1 << max(size - 1, 0).bit_length()) // (2 * steps), 1)
    return max(1, -(-size // rung)) * rung


def row_rung(length: int) -> int:
    return bucket(length, 128, steps=4)


def plan(requests: Sequence[Request], max_rows: int, shards: int) -> tuple[list[Block], PoolShape]:
    """The blocks of a round, and a pool of at most `max_rows` rows on each of `shards` that any of them fits in."""
    groups: dict[Hashable, list[int]] = {}
    for index, request in enumerate(requests):
        groups.setdefault(index if request.group is None else (request.group,), []).append(index)
    largest = max(map(len, groups.values()))
    rows = min(bucket(largest, steps=2), max_rows)
    blocks = [
        _block(requests, members[start : start + rows])
        for members in groups.values()
        for start in range(0, len(members), rows)
    ]
    own = max(
        len(requests[i].prompt) - block.shared + requests[i].max_tokens - 1 for block in blocks for i in block.members
    )
    return blocks, PoolShape(
        blocks=shards * min(bucket(-(-len(blocks) // shards), steps=2), max_rows // rows),
        rows=rows,
        shared=bucket(max(block.shared for block in blocks), 32, steps=4),
        own=bucket(own, 32, steps=2),
        reply=bucket(max(request.max_tokens for request in requests), 32),
    )


def admit(blocks: Sequence[Block], homes: Sequence[int | None], free: Sequence[int], each: int) -> dict[int, Block]:
    """A free place for each block, of `each` on a shard: on its home shard if it can, or else on the emptiest."""
    by_shard = {shard: list(places) for shard, places in itertools.groupby(free, lambda place: place // each)}
    admitted = {}
    for block, home in sorted(zip(blocks, homes, strict=True), key=lambda pair: pair[1] is None):
        admitted[(by_shard.get(-1 if home is None else home) or max(by_shard.values(), key=len)).pop(0)] = block
    return admitted


def _block(requests: Sequence[Request], members: list[int]) -> Block:
    first = requests[members[0]].prompt
    return Block(members, min(shared_length(first[:-1], requests[index].prompt[:-1]) for index in members))
