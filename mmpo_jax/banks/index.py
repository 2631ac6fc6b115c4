"""One user's vectors, held on the device for exact search."""

import functools
from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np

from mmpo_jax.kernels import nearest
from mmpo_jax.kernels.arrays import Array, HostArray

_SMALLEST = 1024  # the first capacity, in rows
_BLOCK = 64  # rows written at once
_GONE = -1  # the kind of a row that is unused or removed


class Index:
    """A growing table of vectors. Its capacity doubles and rows are written in place, so only a doubling compiles."""

    def __init__(self, width: int) -> None:
        self.last_id = 0
        self.last_removal = 0
        self._count = 0
        self._codes: dict[str, int] = {}  # a number for each kind
        self._ids = np.zeros(_SMALLEST, np.int64)
        self._kinds = np.full(_SMALLEST, _GONE, np.int32)
        self._vectors = jax.device_put(np.zeros((_SMALLEST, width), np.float32))

    def append(self, ids: Sequence[int], kinds: Sequence[str], vectors: Annotated[HostArray, "N D"]) -> None:
        """Adds rows. `ids` must be increasing, and above `last_id`."""
        start = self._count
        end = start + len(ids)
        capacity = 1 << (end + _BLOCK - 1).bit_length()  # a power of two, with room for the last block's padding
        more = capacity - len(self._ids)
        if more > 0:
            self._ids = np.pad(self._ids, (0, more))
            self._kinds = np.pad(self._kinds, (0, more), constant_values=_GONE)
            self._vectors = jax.device_put(np.pad(np.asarray(self._vectors), ((0, more), (0, 0))))
        for offset in range(0, len(ids), _BLOCK):
            block = vectors[offset : offset + _BLOCK]
            self._vectors = _write(self._vectors, np.pad(block, ((0, _BLOCK - len(block)), (0, 0))), start + offset)
        self._ids[start:end] = ids
        self._kinds[start:end] = [self._codes.setdefault(kind, len(self._codes)) for kind in kinds]
        self._count = end
        self.last_id = ids[-1]

    def remove(self, ids: Sequence[int]) -> None:
        self._kinds[np.isin(self._ids, ids)] = _GONE

    def search(self, query: Annotated[HostArray, "D"], k: int, kinds: Sequence[str]) -> list[tuple[int, float]]:
        """Ids with their similarities, among `kinds`, or among all if none is named."""
        mask = np.isin(self._kinds, [code for kind, code in self._codes.items() if not kinds or kind in kinds])
        scores, rows = jax.device_get(nearest(query, self._vectors, mask, min(k, len(mask))))
        return [(int(self._ids[row]), float(score)) for score, row in zip(scores, rows, strict=True) if mask[row]]


@functools.partial(jax.jit, donate_argnums=0)
def _write(vectors: Annotated[Array, "N D"], block: Annotated[Array, "B D"], start: int) -> Annotated[Array, "N D"]:
    return jax.lax.dynamic_update_slice_in_dim(vectors, jnp.asarray(block), start, axis=0)
