"""Array annotations with named dimensions, and what lets a custom gradient run under `shard_map`."""

from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# `Annotated[Array, "N D"]` names the dimensions for the reader, and type checkers still see an array.
Array = jax.Array
HostArray = np.ndarray
AnyArray: TypeAlias = Any  # made on the host, and passed to a compiled function
Scalar = Annotated[Array, ""]

MASKED = -1e30  # finite, so that a masked logit times its zero probability is zero


def vary_alike(*arrays: Array) -> tuple[Array, ...]:
    """The same values, each marked as varying over every `shard_map` axis that any of them varies over.

    Loop carries and custom gradients must keep their inputs' axes. Adding a zero derived from all inputs
    equalises them, and its transpose sums a replicated input's gradient across devices. XLA drops the addition.
    """
    zero = sum(jnp.zeros_like(array, jnp.int32, shape=()) for array in arrays)
    return tuple(array + jnp.asarray(zero).astype(array.dtype) for array in arrays)
