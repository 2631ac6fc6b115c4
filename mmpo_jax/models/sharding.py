"""The (data, fsdp, tensor) mesh, and how arrays are sharded over it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from mmpo_jax import hosts
from mmpo_jax.errors import UserError
from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.weights import Tree, cast, describe, describe_lora, initialise

ROWS = ("data", "fsdp")  # the axes that split a batch
AXES = (*ROWS, "tensor")

WHOLE = P()
BY_ROW = P(ROWS)
BY_HEAD = P(ROWS, None, "tensor")  # [B, T, H, D]


def make_mesh(data: int = 1, fsdp: int = 1, tensor: int = 1, *, devices: Sequence[Any] = ()) -> Mesh:
    """A mesh over the first `data * fsdp * tensor` devices. One size may be -1, to take all that are left.

    Args:
        data: the size of the axis that splits the batch and replicates the weights.
        fsdp: the size of the axis that splits both the batch and the weights.
        tensor: the size of the axis that splits the heads, the MLP and the vocabulary.
        devices: those to choose from. By default, all.

    Returns:
        A mesh with the axes `data`, `fsdp` and `tensor`.
    """
    devices = devices or jax.devices()
    sizes = mesh_sizes(len(devices), data, fsdp, tensor)
    if jax.process_count() != hosts.count():
        raise UserError("This TPU slice has several hosts. Start them with launch/tpu.sh, or set MMPO_COORDINATOR=tpu.")
    if hosts.count() > 1 and math.prod(sizes) < len(devices):
        raise UserError(
            f"The mesh has {math.prod(sizes)} of the {len(devices)} devices, and with several processes it needs all. "
            "Set mesh.data or mesh.fsdp to -1."
        )
    used = np.array(devices[: math.prod(sizes)])
    if len(used) == len(devices):  # only a whole slice can be laid out to match the interconnect
        used = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return Mesh(used.reshape(sizes), AXES, (AxisType.Auto,) * 3)


def mesh_sizes(available: int, data: int, fsdp: int, tensor: int) -> list[int]:
    sizes = [data, fsdp, tensor]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = max(1, available // -math.prod(sizes))
    if min(sizes) < 1 or math.prod(sizes) > available:
        raise UserError(
            f"mesh.data={data}, mesh.fsdp={fsdp} and mesh.tensor={tensor} do not fit the {available} device(s) here. "
            "Give positive sizes whose product is at most that; one of them may be -1."
        )
    return sizes


def row_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in ROWS)


def on(mesh: Mesh, *axes: str | tuple[str, ...] | None) -> NamedSharding:
    return NamedSharding(mesh, P(*axes))


def constrain(mesh: Mesh, spec: P, tree: Any) -> Any:
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, spec)) if mesh.size > 1 else tree


def spread(mesh: Mesh, tree: Any) -> Any:
    """Sends each shard its own rows of host arrays that every host has."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, on(mesh, ROWS), x.__getitem__), tree)


def on_each_shard(
    mesh: Mesh, function: Callable[..., Any], inputs: tuple[P, ...], outputs: Any, *, check: bool = True
) -> Callable[..., Any]:
    """Runs `function` on each device's own part, where the compiler would gather the whole."""
    if mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=check)


def resplit(mesh: Mesh, tensor: int) -> Mesh:
    """The same devices in the same order, with `tensor` of them on that axis and the others moved to `fsdp`."""
    devices = mesh.shape["fsdp"] * mesh.shape["tensor"]
    if devices % tensor:
        raise UserError(
            f"learner.tensor={tensor} does not divide mesh.fsdp times mesh.tensor ({devices}). Use a divisor."
        )
    sizes = mesh.shape["data"], devices // tensor, tensor
    if isinstance(mesh, AbstractMesh):
        return mesh.update(axis_sizes=sizes)
    return Mesh(mesh.devices.reshape(sizes), AXES, mesh.axis_types)


def weight_shardings(architecture: Architecture, mesh: Mesh, tree: Any, *, whole_over: str = "") -> Any:
    """A sharding for each array of `tree`, such as weights, gradients or optimiser moments.

    An array is sharded like the weight of the same name, or like one layer of it. Other arrays are replicated, and
    all are replicated over the axis `whole_over`.
    """
    weights = describe(architecture)
    by_name = {"head": weights["embed"], **weights, **weights["layers"], **describe_lora(architecture, rank=1)}

    def sharding(path: tuple[Any, ...], array: Array) -> NamedSharding:
        weight = by_name.get(getattr(path[-1], "key", ""))
        if not weight:
            return on(mesh)
        axes = weight.axes[-array.ndim :]
        return on(mesh, *(None if axis == whole_over else axis for axis in axes))

    return jax.tree.map_with_path(sharding, tree)


def like_weights(architecture: Architecture, mesh: Mesh, tree: Any, *, whole_over: str = "") -> Any:
    return jax.lax.with_sharding_constraint(tree, weight_shardings(architecture, mesh, tree, whole_over=whole_over))


def initialise_on(
    architecture: Architecture, mesh: Mesh, key: Array, description: Tree, dtype: str = "float32"
) -> Tree:
    """Draws initial values straight into their shards. They are the same on every mesh."""
    return jax.jit(lambda key: like_weights(architecture, mesh, cast(initialise(key, description), dtype)))(key)


def check_divisible(architecture: Architecture, mesh: Mesh) -> None:
    a = architecture
    for axis, what, size in [
        ("tensor", "key/value heads", a.kv_heads),
        ("tensor", "MLP width", a.mlp_width),
        ("tensor", "vocabulary", a.vocabulary),
        ("fsdp", "width", a.width),
    ]:
        if size % mesh.shape[axis]:
            raise UserError(
                f"mesh.{axis}={mesh.shape[axis]} does not divide the model's {what} ({size}). Use a divisor, "
                "and give the other devices to mesh.data."
            )
