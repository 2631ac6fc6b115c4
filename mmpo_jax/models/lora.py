"""Low-rank adapters. They live in the `lora` collection; without it, the same weights are the base model."""

import jax
from jax.sharding import Mesh

from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.sharding import initialise_on
from mmpo_jax.models.weights import PROJECTIONS, Tree, describe_lora


def init_lora(key: Array, architecture: Architecture, rank: int, mesh: Mesh) -> Tree:
    """The `lora` collection of a model that starts unchanged."""
    return initialise_on(architecture, mesh, key, describe_lora(architecture, rank))


def merge_lora(variables: Tree) -> Tree:
    """The variables of an equal model that has no adapters."""
    if "lora" not in variables:
        return variables
    lora, layers = variables["lora"], dict(variables["params"]["layers"])
    for name in PROJECTIONS:
        update = jax.numpy.matmul(lora[f"{name}_b"], lora[f"{name}_a"], precision="highest")
        layers[name] = (layers[name] + update).astype(layers[name].dtype)
    return {"params": {**variables["params"], "layers": layers}}
