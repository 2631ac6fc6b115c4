"""Packs a forest into rows of a fixed length, each with its own list of loss entries."""

import collections
import itertools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.kernels.forest import Forest, Ids, depth_first, fold_visits


class Rows(NamedTuple):
    """What `pack` returns: R forests of T slots, each with up to E loss entries, one for each reply token.

    `tokens`, `positions` and `subtree_end` are as in `Forest`. In an entry, the hidden state at `slot` predicts the
    token `target`, which has that `advantage` and `old_logprob`.
    """

    tokens: Annotated[HostArray, "R T"]
    positions: Annotated[HostArray, "R T"]
    subtree_end: Annotated[HostArray, "R T"]
    slot: Annotated[HostArray, "R E"]
    target: Annotated[HostArray, "R E"]
    advantage: Annotated[HostArray, "R E"]
    old_logprob: Annotated[HostArray, "R E"]
    mask: Annotated[HostArray, "R E"]  # the entries in use, which come first
    sequence: Annotated[HostArray, "R E"]  # the index of the reply that an entry belongs to
    length: Annotated[HostArray, "R"]  # the slots in use

    def resized(self, rows: int, length: int, entries: int, chosen: Sequence[int] | None = None) -> "Rows":
        """A copy with more or less padding.

        Args:
            rows: the new R.
            length: the new T.
            entries: the new E.
            chosen: the indices of the rows to keep. By default all are kept.

        Raises:
            ValueError: if the content does not fit.
        """
        chosen = list(range(len(self.length)) if chosen is None else chosen)
        if rows < len(chosen) or length < self.length[chosen].max(initial=0) or self.mask[chosen, entries:].any():
            raise ValueError(f"{rows} rows of {length} slots and {entries} entries cannot hold these rows")
        resized = _blank(rows, length, entries)
        for new, old in zip(resized, self, strict=True):
            overlap: list[Any] = [slice(min(sizes)) for sizes in zip(new.shape[1:], old.shape[1:], strict=True)]
            for row, source in enumerate(chosen):  # one at a time, which needs no copy in between
                new[row, *overlap] = old[source, *overlap]
        return resized


def pack(
    prompts: Sequence[Ids],
    replies: Sequence[Ids],
    row_length: int,
    *,
    advantages: Sequence[float | Annotated[HostArray, "L"]] | None = None,
    old_logprobs: Sequence[Annotated[HostArray, "L"]] | None = None,
) -> Rows:
    """Folds calls into rows of `row_length` slots, with one loss entry for each reply token. Runs on the host.

    Small trees share a row, and a big one is split by repeating its shared prefix. A reply's last token predicts
    nothing, so it takes no slot.

    Args:
        prompts: each call's prompt, of at least one token id.
        replies: each call's reply ids. A call with none is left out.
        row_length: the slots in a row. Every call must fit in one.
        advantages: for each reply, one value, or one for each of its tokens. By default 0.
        old_logprobs: for each reply, its tokens' log-probabilities when they were sampled. By default 0.

    Returns:
        As many `Rows` as the calls need, as NumPy arrays.

    >>> rows = pack([[7, 8], [7, 8]], [[1, 3], [2]], row_length=4, advantages=[1.0, -1.0])
    >>> rows.tokens.tolist(), rows.slot.tolist(), rows.target.tolist(), rows.advantage.tolist()
    ([[7, 8, 1, 0]], [[1, 1, 2]], [[2, 1, 3]], [[-1.0, 1.0, 1.0]])
    """
    if any(len(prompt) == 0 for prompt in prompts):
        raise ValueError("a prompt needs at least one token to predict the reply from")
    inputs = [
        np.concatenate([prompt, reply[:-1]]).astype(np.int32, copy=False) if len(reply) else np.empty(0, np.int32)
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    dealer = Dealer(inputs)
    dealt = dealer.deal(row_length)
    entries = max((sum(len(replies[index]) for index in members) for members in dealt), default=0)
    rows = _blank(len(dealt), row_length, entries)
    for row, members in enumerate(dealt):
        forest = dealer.fold(members)
        size = len(forest.tokens)
        rows.length[row] = size
        rows.tokens[row, :size] = forest.tokens
        rows.positions[row, :size] = forest.positions
        rows.subtree_end[row, :size] = forest.subtree_end
        used = 0
        for index, slots in zip(members, forest.slots, strict=True):
            span = row, slice(used, used + len(replies[index]))
            used += len(replies[index])
            rows.slot[span] = slots[len(prompts[index]) - 1 :]
            rows.target[span] = replies[index]
            rows.advantage[span] = 0 if advantages is None else advantages[index]
            rows.old_logprob[span] = 0 if old_logprobs is None else old_logprobs[index]
            rows.mask[span] = True
            rows.sequence[span] = index
    return rows


def deal(sequences: Sequence[Annotated[HostArray, "L"]], row_length: int) -> list[list[int]]:
    """Groups the indices of the non-empty sequences into rows, each of which folds into at most `row_length` slots."""
    return Dealer(sequences).deal(row_length)


class Dealer:
    """Sorts sequences once, so that `deal` can be tried at many row lengths."""

    def __init__(self, sequences: Sequence[Annotated[HostArray, "L"]]) -> None:
        self._sequences = sequences
        # By index, in depth-first order: the prefix length that each non-empty sequence shares with the one before.
        self.shared = {index: shared for index, shared in depth_first(sequences) if len(sequences[index])}
        self._longest = max(map(len, sequences), default=0)
        fresh = (len(sequences[index]) - shared for index, shared in self.shared.items())
        self._folded = [0, *itertools.accumulate(fresh)]  # [n]: the slots that the first n sequences fold into

    def deal(self, row_length: int) -> list[list[int]]:
        if self._longest > row_length:
            raise ValueError(f"a sequence of {self._longest} tokens does not fit in a row of {row_length}")
        order = list(self.shared)
        shared = list(self.shared.values())
        folded = self._folded

        # Dynamic programming over where to cut the depth-first order into rows. A row costs the shared prefix that its
        # first sequence must repeat, plus a fixed fee for padding. `cost` is the least cost of the first `end`
        # sequences, and starts[end] is where their last row then starts.
        fee = row_length // 4 + 1
        cost = 0
        starts = [0]
        # A sliding-window minimum over the last row's possible (cost, start), cheapest and earliest first.
        options: collections.deque[tuple[int, int]] = collections.deque()
        first = 0  # the earliest start from which the row still fits
        for end in range(1, len(order) + 1):
            newest = cost + shared[end - 1] + fee
            while options and options[-1][0] >= newest:
                options.pop()
            options.append((newest, end - 1))
            while shared[first] + folded[end] - folded[first] > row_length:
                first += 1
            while options[0][1] < first:
                options.popleft()
            cost, start = options[0]
            starts.append(start)

        dealt = []
        end = len(order)
        while end:
            dealt.append(order[starts[end] : end])
            end = starts[end]
        return dealt[::-1]

    def fold(self, members: Sequence[int]) -> Forest:
        """The forest of a row that `deal` gave. Its members are in depth-first order already."""
        return fold_visits([self._sequences[index] for index in members], list(enumerate(self._shared_in(members))))

    def size(self, members: Sequence[int]) -> int:
        """The number of slots that `fold(members)` would have."""
        return sum(len(self._sequences[index]) for index in members) - sum(self._shared_in(members))

    def _shared_in(self, members: Sequence[int]) -> list[int]:
        return [0, *(self.shared[index] for index in members[1:])]  # the first shares nothing with the row before


def _blank(rows: int, length: int, entries: int) -> Rows:
    return Rows(
        tokens=np.zeros((rows, length), np.int32),
        positions=np.zeros((rows, length), np.int32),
        subtree_end=np.tile(np.arange(1, length + 1, dtype=np.int32), (rows, 1)),
        slot=np.zeros((rows, entries), np.int32),
        target=np.zeros((rows, entries), np.int32),
        advantage=np.zeros((rows, entries), np.float32),
        old_logprob=np.zeros((rows, entries), np.float32),
        mask=np.zeros((rows, entries), bool),
        sequence=np.zeros((rows, entries), np.int32),
        length=np.zeros(rows, np.int32),
    )
