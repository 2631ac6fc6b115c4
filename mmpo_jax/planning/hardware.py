"""Accelerators by their makers' figures, and the TPU compiler's devices where there is no TPU."""

import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.topologies import get_topology_desc

from mmpo_jax.errors import UserError, suggest

GIB = 1 << 30


class Chip(NamedTuple):
    platform: str
    memory: float  # bytes that a program may use
    flops: float  # a second, in bfloat16
    bandwidth: float  # bytes a second


_GPU_SHARE = 0.75  # of its memory, which JAX takes unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise
CHIPS = {
    "v4": Chip("tpu", 30.75 * GIB, 275e12, 1200e9),
    "v5e": Chip("tpu", 15.75 * GIB, 197e12, 819e9),
    "v5p": Chip("tpu", 95 * GIB, 459e12, 2765e9),
    "v6e": Chip("tpu", 31.25 * GIB, 918e12, 1640e9),
    "a100": Chip("gpu", _GPU_SHARE * 80 * GIB, 312e12, 2039e9),
    "h100": Chip("gpu", _GPU_SHARE * 80 * GIB, 989e12, 3350e9),
    "h200": Chip("gpu", _GPU_SHARE * 140 * GIB, 989e12, 4800e9),
}


def read_topology(topology: str) -> tuple[Chip, int]:
    """The chip and the number of them."""
    if not (found := re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*)*)", topology)):
        raise UserError(f"--topology cannot be {topology!r}. Give a chip and a size, such as v5e:8x8 or h100:16.")
    if found[1] not in CHIPS:
        raise UserError(f"--topology names the unknown chip {found[1]!r}. {suggest(found[1], CHIPS)}")
    return CHIPS[found[1]], math.prod(map(int, found[2].split("x")))


def tpu_devices(topology: str) -> Sequence[Any]:
    if not importlib.util.find_spec("libtpu"):
        raise UserError('Planning for a TPU needs its compiler, which runs on Linux. Run: pip install ".[tpu]"')
    # Without these, the library asks the cloud's metadata server what machine this is.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-16")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    try:
        return get_topology_desc(platform="tpu", topology_name=topology).devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(
            f"The TPU compiler does not know {topology!r}: {error!s:.200} Try v5e:8x8, v6e:8x8, v4:4x4x4 or v5p:2x4x4."
        ) from error
