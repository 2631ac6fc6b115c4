"""Accelerators' published specifications, and stand-in devices for compiling without the hardware."""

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


class Card(NamedTuple):
    """What XLA's compiler needs to know of a GPU, beside its memory and bandwidth."""

    name: str
    capability: float
    cores: int
    threads: int  # at once, on a core
    shared_kib: int  # of shared memory on a core
    cache_mib: int
    gigahertz: float


class Chip(NamedTuple):
    platform: str
    memory: float  # bytes that a program may use
    flops: float  # peak FLOP/s in bfloat16. A T4 has no bfloat16, so its figure is for float32
    bandwidth: float  # bytes a second
    card: Card | None = None


def _gpu(gib: float, flops: float, bandwidth: float, card: Card) -> Chip:
    return Chip("gpu", _GPU_SHARE * gib * GIB, flops, bandwidth, card)


_GPU_SHARE = 0.75  # the share of a GPU's memory that JAX takes, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise
CHIPS = {
    "v4": Chip("tpu", 30.75 * GIB, 275e12, 1200e9),
    "v5e": Chip("tpu", 15.75 * GIB, 197e12, 819e9),
    "v5p": Chip("tpu", 95 * GIB, 459e12, 2765e9),
    "v6e": Chip("tpu", 31.25 * GIB, 918e12, 1640e9),
    "t4": _gpu(14.5, 8.1e12, 320e9, Card("Tesla T4", 7.5, 40, 1024, 64, 4, 1.59)),
    "l4": _gpu(22, 121e12, 300e9, Card("NVIDIA L4", 8.9, 58, 1536, 100, 48, 2.04)),
    "a100_40": _gpu(39.5, 312e12, 1555e9, Card("NVIDIA A100-SXM4-40GB", 8.0, 108, 2048, 164, 40, 1.41)),
    "a100": _gpu(79, 312e12, 2039e9, Card("NVIDIA A100-SXM4-80GB", 8.0, 108, 2048, 164, 40, 1.41)),
    "h100": _gpu(79, 989e12, 3350e9, Card("NVIDIA H100 80GB HBM3", 9.0, 132, 2048, 228, 50, 1.98)),
    "h200": _gpu(139.5, 989e12, 4800e9, Card("NVIDIA H200", 9.0, 132, 2048, 228, 50, 1.98)),
}
_TPU_KINDS = {"TPU v4": "v4", "TPU v5 lite": "v5e", "TPU v5": "v5p", "TPU v6 lite": "v6e"}

# A GpuTargetConfigProto in text form.
_TARGET = """
platform_name: "CUDA"
device_description_str: "{card.name}"
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  core_count: {card.cores}
  fpus_per_core: {lanes}
  clock_rate_ghz: {card.gigahertz}
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: {card.threads}
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: {shared_for_a_block}
  shared_memory_per_core: {shared}
  l2_cache_size: {cache}
  device_memory_size: {memory}
  memory_bandwidth: {bandwidth}
  driver_version: "{cuda}.0.0"
  runtime_version: "{cuda}.0.0"
  compile_time_toolkit_version: "{cuda}.0.0"
}}
"""


def known_chip(device_kind: str) -> Chip | None:
    """The specifications of the chip with this JAX `device_kind`, or None if it is not listed."""
    by_kind = {chip.card.name: name for name, chip in CHIPS.items() if chip.card} | _TPU_KINDS
    return CHIPS.get(by_kind.get(device_kind, ""))


def read_topology(topology: str) -> tuple[Chip, int]:
    """The chip and the device count of a topology such as `v5e:8x8` or `h100:16`."""
    found = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*)*)", topology)
    if not found:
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


def gpu_devices(chip: Chip, count: int) -> Sequence[Any]:
    """Devices that XLA's GPU compiler compiles for, with no card. There are none without JAX's CUDA plugin."""
    installed = [cuda for cuda in (13, 12) if importlib.util.find_spec(f"jax_cuda{cuda}_plugin")]
    card = chip.card
    if not installed or card is None:
        return []
    major, minor = str(card.capability).split(".")
    shared = card.shared_kib << 10
    target = _TARGET.format(
        card=card,
        major=major,
        minor=minor,
        lanes=64 if card.capability <= 8.0 else 128,
        shared=shared,
        shared_for_a_block=shared - 1024 if card.capability >= 8.0 else shared,
        cache=card.cache_mib << 20,
        memory=int(chip.memory / _GPU_SHARE),
        bandwidth=int(chip.bandwidth),
        cuda=installed[0],
    )
    on_a_host = math.gcd(count, 8)
    topology = f"1x{count // on_a_host}x{on_a_host}"
    return get_topology_desc(platform="cuda", target_config=target, topology=topology).devices
