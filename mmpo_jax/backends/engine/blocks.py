"""Plans a round on the host: which calls share a prefix, and the shape of the pool that decodes them."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from mmpo_jax.kernels.cached import PIECE
from mmpo_jax.kernels.forest import shared_length
from mmpo_jax.rollout.requests import Request

TASK_TOKENS = 256  # assumed for the chat template, the instructions and the question


class Block(NamedTuple):
    members: list[int]  # indices of requests
    shared: int  # the length of their common prefix, which leaves each prompt its last token


class PoolShape(NamedTuple):
    blocks: int
    rows: int  # in each block
    shared: int  # cache slots of a block's prefix
    own: int  # cache slots of a row: the rest of its prompt, and its reply
    reply: int  # the most tokens that a row samples

    @property
    def block_slots(self) -> int:
        return self.shared + self.rows * self.own


@dataclasses.dataclass(frozen=True)
class Workload:
    """The largest round that is expected. An engine that knows it decodes every round in a pool of one shape."""

    groups: int  # the problems of a step
    group_size: int  # the rollouts of each
    turns: int  # the calls of an episode
    shared: int  # the tokens of a prompt that its whole group has in common
    own: int  # the rest of it
    reply: int  # the most tokens that a call samples
    appends: bool = False  # a call goes on from the last, so two pools are alive and a token is run only once

    def pool(self, max_rows: int, shards: int, max_slots: int = 0) -> PoolShape:
        """As the engine would plan this round."""
        return _pool(self, max_rows, shards, max_slots)

    def slots(self, max_rows: int, shards: int, max_slots: int = 0) -> int:
        """The cache slots of that pool."""
        pool = self.pool(max_rows, shards, max_slots)
        return pool.blocks * pool.block_slots

    @property
    def call_tokens(self) -> int:
        return self.shared + self.own + self.reply

    @property
    def folded_tokens(self) -> int:
        """A step's tokens, with what a group shares counted once."""
        turns = 1 if self.appends else self.turns
        return self.groups * turns * (self.shared + self.group_size * (self.own + self.reply))


def bucket(size: int, smallest: int = 1, steps: int = 1) -> int:
    """Rounds up to one of `steps` sizes for each doubling, which bounds the number of compiled shapes."""
    rung = max(smallest, (1 << max(size - 1, 0).bit_length()) // (2 * steps), 1)
    return max(1, -(-size // rung)) * rung


def row_rung(length: int, row_tokens: int = 0) -> int:
    """The shape bucket of a forest. There are at most eight up to `row_tokens`, and four for each doubling beyond."""
    eighth = 128 * max(1, -(-row_tokens // (8 * 128)))
    if length <= 8 * eighth:
        return max(1, -(-length // eighth)) * eighth
    return bucket(length, 128, steps=4)


def row_rungs(row_tokens: int, longest_call: int = 0) -> list[int]:
    """Every shape bucket that calls of up to `longest_call` tokens can be packed into."""
    lengths = [*range(128, max(row_tokens, longest_call), 128), max(row_tokens, longest_call)]
    return sorted({row_rung(length, row_tokens) for length in lengths})


def plan(
    requests: Sequence[Request], max_rows: int, shards: int, max_slots: int = 0, expected: Workload | None = None
) -> tuple[list[Block], PoolShape]:
    """The blocks of a round, and a pool that any of them fits in.

    On each of `shards` it has at most `max_rows` rows, and `max_slots` cache slots unless that is 0 or one row
    needs more. It is the `expected` workload's pool, unless a call is too long for that.
    """
    groups: dict[Hashable, list[int]] = {}
    for index, request in enumerate(requests):
        groups.setdefault(index if request.group is None else (request.group,), []).append(index)
    if expected:
        least = expected.pool(max_rows, shards, max_slots)
    else:
        least = PoolShape(0, min(bucket(max(map(len, groups.values())), steps=2), max_rows), 0, 0, 0)
    blocks, shape = _blocks_of(requests, groups.values(), least)
    while max_slots and shape.block_slots > max_slots and shape.rows > 1:
        blocks, shape = _blocks_of(requests, groups.values(), least._replace(rows=shape.rows // 2))
    wanted = least.blocks // shards or bucket(-(-len(blocks) // shards), steps=2)
    return blocks, shape._replace(blocks=shards * _blocks_on_a_shard(shape, wanted, max_rows, max_slots))


def _blocks_of(
    requests: Sequence[Request], groups: Iterable[list[int]], least: PoolShape
) -> tuple[list[Block], PoolShape]:
    """Cuts the groups into blocks of `least.rows`, and lengthens that shape until each fits."""
    blocks = [
        _block(requests, members[start : start + least.rows])
        for members in groups
        for start in range(0, len(members), least.rows)
    ]
    shared = max(block.shared for block in blocks)
    own = max(
        len(requests[i].prompt) - block.shared + requests[i].max_tokens - 1 for block in blocks for i in block.members
    )
    reply = max(request.max_tokens for request in requests)
    return blocks, least._replace(
        shared=least.shared if least.shared >= max(shared, 1) else _capacity(shared, steps=2),
        own=least.own if least.own >= own else _capacity(own, steps=2),
        reply=least.reply if least.reply >= reply else bucket(reply, 32),
    )


def _pool(work: Workload, max_rows: int, shards: int, max_slots: int) -> PoolShape:
    def with_rows(rows: int) -> PoolShape:
        if not work.call_tokens:
            return PoolShape(0, rows, 0, 0, 0)
        # Equal prompts lie whole in the prefix. Unequal ones also repeat the instructions after their difference.
        own = work.reply if rows == 1 else work.own + TASK_TOKENS + work.reply
        return PoolShape(0, rows, _capacity(work.shared + work.own, 8), _capacity(own, 8), bucket(work.reply, 32))

    shape = with_rows(min(work.group_size, max_rows))
    while max_slots and shape.block_slots > max_slots and shape.rows > 1:
        shape = with_rows(shape.rows // 2)
    blocks = work.groups * -(-work.group_size // shape.rows)
    return shape._replace(blocks=shards * _blocks_on_a_shard(shape, -(-blocks // shards), max_rows, max_slots))


def _blocks_on_a_shard(shape: PoolShape, wanted: int, max_rows: int, max_slots: int) -> int:
    fitting = max(1, max_slots // max(shape.block_slots, 1)) if max_slots else wanted
    return min(wanted, max_rows // shape.rows, fitting)


def _capacity(slots: int, steps: int) -> int:
    """Room for `slots`, in whole tiles of the attention kernels."""
    if slots <= 128:
        return bucket(slots, 32)
    return bucket(slots, 128 if slots <= 1024 else PIECE, steps)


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
