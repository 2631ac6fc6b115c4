"""The (data, fsdp, tensor) mesh, and how arrays lie on it."""

import math
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from mmpo_jax.errors import UserError
from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.weights import Tree, describe, describe_lora, initialise

ROWS = ("data", "fsdp")  # the axes that split a batch


def make_mesh(data: int = 1, fsdp: int = 1, tensor: int = 1) -> Mesh:
    """A mesh over the first `data * fsdp * tensor` devices. One size may be -1, to take all that are left."""
    sizes, available = [data, fsdp, tensor], jax.device_count()
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = max(1, available // -math.prod(sizes))
    if min(sizes) < 1 or math.prod(sizes) > available:
        raise UserError(
            f"mesh.data={data}, mesh.fsdp={fsdp} and mesh.tensor={tensor} do not fit the {available} device(s) here. "
            "Give positive sizes whose product is at most that; one of them may be -1."
        )
    devices = jax.devices()[: math.prod(sizes)]
    return jax.make_mesh(tuple(sizes), (*ROWS, "tensor"), (AxisType.Auto,) * 3, devices=devices)


def row_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in ROWS)


def on(mesh: Mesh, *axes: str | tuple[str, ...] | None) -> NamedSharding:
    return NamedSharding(mesh, P(*axes))


def like_weights(architecture: Architecture, mesh: Mesh, tree: Any) -> Any:
    """Shards each array as the weight whose name it has: weights, gradients, moments. Others are replicated."""
    weights = describe(architecture)
    by_name = {**weights, **weights["layers"], **describe_lora(architecture, rank=1)}

    def place(path: tuple[Any, ...], array: Array) -> Array:
        weight = by_name.get(getattr(path[-1], "key", ""))
        return jax.lax.with_sharding_constraint(array, on(mesh, *(weight.axes if weight else ())))

    return jax.tree.map_with_path(place, tree)


def initialise_on(architecture: Architecture, mesh: Mesh, key: Array, description: Tree) -> Tree:
    """Draws initial values straight into their shards. They are the same on every mesh."""
    return jax.jit(lambda key: like_weights(architecture, mesh, initialise(key, description)))(key)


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
                f"mesh.{axis}={mesh.shape[axis]} does not divide the model's {what} ({size}). Use a divisor."
            )
