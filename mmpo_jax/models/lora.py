"""Low-rank adapters. They live in the `lora` collection; without it, the same weights are the base model.

They stay apart from the weights because bfloat16 has 8 significant bits: added to a weight, an update of less than
1/512 of it is rounded away. When new adapters are trained on a model that has some, those go to `frozen_lora`.
"""

import jax.numpy as jnp
from jax.sharding import Mesh

from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.sharding import initialise_on
from mmpo_jax.models.weights import PROJECTIONS, Tree, cast, describe_lora


def init_lora(key: Array, architecture: Architecture, rank: int, mesh: Mesh) -> Tree:
    """New LoRA adapters for every projection. Each `b` is zero, so the model starts unchanged.

    Args:
        key: the random key for the `a` matrices.
        architecture: of the model to adapt.
        rank: of each adapter.
        mesh: the model's mesh, over which they are sharded.

    Returns:
        The float32 adapters, to be used as `{**variables, "lora": adapters}`.
    """
    return initialise_on(architecture, mesh, key, describe_lora(architecture, rank))


def freeze(variables: Tree, dtype: str) -> Tree:
    """The same model as a base for new adapters: its weights in `dtype`, and the `lora` collection left free."""
    frozen = {"params": cast(variables["params"], dtype)}
    if "lora" in variables:
        frozen["frozen_lora"] = all_adapters(variables)
    return frozen


def all_adapters(variables: Tree) -> Tree:
    """The frozen and the trained adapters as one set, whose rank is the sum of theirs. Empty if there are none."""
    frozen = variables.get("frozen_lora", {})
    trained = variables.get("lora", {})
    if not (frozen and trained):
        return frozen or trained
    # b1 @ a1 + b2 @ a2 = [b1 b2] @ [a1; a2]
    joined = {}
    for name in trained:
        rank_axis = -2 if name.endswith("_a") else -1
        joined[name] = jnp.concatenate([frozen[name], trained[name]], axis=rank_axis)
    return joined


def merge_lora(variables: Tree) -> Tree:
    """Adds each adapter's `b @ a` to its weight, and returns variables without adapters.

    The merged model is the same model only if the weights are float32: bfloat16 rounds small updates away.
    """
    lora = all_adapters(variables)
    if not lora:
        return variables
    layers = dict(variables["params"]["layers"])
    for name in PROJECTIONS:
        update = jnp.matmul(lora[f"{name}_b"], lora[f"{name}_a"], precision="highest")
        layers[name] = (layers[name] + update).astype(layers[name].dtype)
    return {"params": {**variables["params"], "layers": layers}}
