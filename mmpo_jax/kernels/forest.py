"""Folds token sequences into their prefix tree, laid out depth first."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from mmpo_jax.kernels.arrays import HostArray

Ids = Sequence[int] | Annotated[HostArray, "L"]


class Forest(NamedTuple):
    """Token sequences with each shared prefix stored once, in T slots laid out depth first.

    Attributes:
        tokens: each slot's token id.
        positions: each slot's index in its sequences, for position embeddings.
        subtree_end: one past each slot's last descendant. Slot `i` sees slot `j` when `j <= i < subtree_end[j]`.
        slots: `slots[s][i]` is the slot that holds token `i` of sequence `s`.
    """

    tokens: Annotated[HostArray, "T"]
    positions: Annotated[HostArray, "T"]
    subtree_end: Annotated[HostArray, "T"]
    slots: list[Annotated[HostArray, "L"]]


def shared_length(first: Annotated[HostArray, "L"], second: Annotated[HostArray, "M"]) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def depth_first(sequences: Sequence[Annotated[HostArray, "L"]]) -> list[tuple[int, int]]:
    """Each sequence's index in depth-first order, with the prefix length it shares with the one before."""
    # Big-endian bytes sort as the token ids do.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes())
    return [
        (index, shared_length(sequences[order[rank - 1]], sequences[index]) if rank else 0)
        for rank, index in enumerate(order)
    ]


def fold(sequences: Sequence[Ids]) -> Forest:
    """Turns sequences of token ids into a `Forest`, which stores every distinct prefix once. Runs on the host.

    >>> forest = fold([[7, 8, 1], [7, 8, 2]])
    >>> forest.tokens.tolist(), forest.positions.tolist(), forest.subtree_end.tolist()
    ([7, 8, 1, 2], [0, 1, 2, 2], [4, 4, 3, 4])
    """
    arrays = [np.asarray(sequence, np.int32) for sequence in sequences]
    if any(array.ndim != 1 for array in arrays):
        raise ValueError("fold takes a sequence of one-dimensional token sequences")
    return fold_visits(arrays, depth_first(arrays))


def fold_visits(sequences: Sequence[Annotated[HostArray, "L"]], visits: Sequence[tuple[int, int]]) -> Forest:
    """`fold`, for sequences whose `depth_first` order is known."""
    size = sum(len(sequences[index]) - shared for index, shared in visits)
    tokens, positions, subtree_end = (np.empty(size, np.int32) for _ in range(3))
    counting = np.arange(size, dtype=np.int32)
    path = np.empty(0, np.int32)  # the slots of the previous sequence
    slots = [path] * len(sequences)
    used = 0
    for index, shared in visits:
        subtree_end[path[shared:]] = used
        length = len(sequences[index])
        fresh = slice(used, used + length - shared)
        tokens[fresh] = sequences[index][shared:]
        positions[fresh] = counting[shared:length]
        path = np.concatenate([path[:shared], counting[fresh]])
        slots[index] = path
        used = fresh.stop
    subtree_end[path] = used
    return Forest(tokens, positions, subtree_end, slots)


def pad(forest: Forest, length: int) -> Forest:
    """Fills a forest up to `length` with slots that see only themselves."""
    size = len(forest.tokens)
    return Forest(
        np.pad(forest.tokens, (0, length - size)),
        np.pad(forest.positions, (0, length - size)),
        np.concatenate([forest.subtree_end, np.arange(size + 1, length + 1, dtype=np.int32)]),
        forest.slots,
    )
