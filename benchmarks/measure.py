"""Clocks and counters that our measurements share."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def median_seconds(function: Callable[..., Any], *inputs: Any, repeats: int = 3) -> float:
    """The median of `repeats` calls, after one that compiles."""
    seconds = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        jax.block_until_ready(function(*inputs))
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def matrix_ceiling() -> float:
    """FLOPs a second of a large float32 matrix product: the best of three sizes."""
    product = jax.jit(jnp.matmul)

    def rate(size: int) -> float:
        matrix = jnp.ones((size, size))
        return 2 * size**3 / median_seconds(product, matrix, matrix, repeats=5)

    return max(map(rate, (1024, 2048, 4096)))


def peak_bytes() -> int:
    """The accelerator's peak, or on a CPU the whole process's."""
    on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return on_device or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
