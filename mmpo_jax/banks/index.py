"""One user's vectors, held on the device for exact search."""

import functools
from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np

from mmpo_jax.kernels import nearest
from mmpo_jax.kernels.arrays import Array, HostArray

_SMALLEST, _BLOCK = 1024, 64
_GONE = -1


class Index:
    """Its capacity doubles and rows are written in place, so that only a doubling compiles."""

    def __init__(self, width: int) -> None:
        self.last_id = self.last_removal = 0
        self._count, self._codes = 0, dict[str, int]()
        self._ids, self._kinds = np.zeros(_SMALLEST, np.int64), np.full(_SMALLEST, _GONE, np.int32)
        self._vectors = jax.device_put(np.zeros((_SMALLEST, width), np.float32))

    def append(self, ids: Sequence[int], kinds: Sequence[str], vectors: Annotated[HostArray, "N D"]) -> None:
        """`ids` rise, from above `last_id`."""
        start, end = self._count, self._count + len(ids)
        if (more := (1 << (end + _BLOCK - 1).bit_length()) - len(self._ids)) > 0:
            self._ids = np.pad(self._ids, (0, more))
            self._kinds = np.pad(self._kinds, (0, more), constant_values=_GONE)
            self._vectors = jax.device_put(np.pad(np.asarray(self._vectors), ((0, more), (0, 0))))
        for offset in range(0, len(ids), _BLOCK):
            block = vectors[offset : offset + _BLOCK]
            self._vectors = _write(self._vectors, np.pad(block, ((0, _BLOCK - len(block)), (0, 0))), start + offset)
        self._ids[start:end] = ids
        self._kinds[start:end] = [self._codes.setdefault(kind, len(self._codes)) for kind in kinds]
        self._count, self.last_id = end, ids[-1]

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
