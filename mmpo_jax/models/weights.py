"""One description of each weight: its shape, sharding, initial value and name in a Hub checkpoint."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models.architecture import Architecture

Tree = dict[str, Any]  # nested dicts of arrays

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")


@dataclasses.dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]  # the mesh axis that splits each dimension
    hub_name: str = ""  # with `{}` for the layer, if the first dimension stacks the layers
    mean: float = 0.0
    std: float = 0.0

    def initial(self, key: Array) -> Array:
        return self.mean + self.std * jax.random.normal(key, self.shape, jnp.float32)


def describe(architecture: Architecture) -> Tree:
    """The parameter tree, with a `Weight` for each array. Projections are `[layers, out, in]`."""
    a = architecture
    layers: Tree = {}

    def add_norm(name: str, hub_name: str, size: int) -> None:
        layers[name] = Weight((a.layers, size), (None, None), f"model.layers.{{}}.{hub_name}.weight", mean=1)

    def add_projection(name: str, module: str, shape: tuple[int, int], axes: tuple[str, str]) -> None:
        hub_name = f"model.layers.{{}}.{module}.{name}_proj"
        layers[name] = Weight((a.layers, *shape), (None, *axes), f"{hub_name}.weight", std=0.5 * shape[1] ** -0.5)
        if name in a.biased:
            layers[f"{name}_bias"] = Weight((a.layers, shape[0]), (None, None), f"{hub_name}.bias")

    widen = ("tensor", "fsdp")  # column-parallel: `tensor` splits the outputs
    narrow = ("fsdp", "tensor")  # row-parallel: it splits the inputs
    add_norm("attention_norm", "input_layernorm", a.width)
    add_projection("q", "self_attn", (a.heads * a.head_width, a.width), widen)
    add_projection("k", "self_attn", (a.kv_heads * a.head_width, a.width), widen)
    add_projection("v", "self_attn", (a.kv_heads * a.head_width, a.width), widen)
    add_projection("o", "self_attn", (a.width, a.heads * a.head_width), narrow)
    if a.qk_norm:
        add_norm("q_norm", "self_attn.q_norm", a.head_width)
        add_norm("k_norm", "self_attn.k_norm", a.head_width)
    add_norm("mlp_norm", "post_attention_layernorm", a.width)
    add_projection("gate", "mlp", (a.mlp_width, a.width), widen)
    add_projection("up", "mlp", (a.mlp_width, a.width), widen)
    add_projection("down", "mlp", (a.width, a.mlp_width), narrow)

    embed = Weight((a.vocabulary, a.width), widen, "model.embed_tokens.weight", std=a.width**-0.5)
    tree = {"embed": embed, "layers": layers, "final_norm": Weight((a.width,), (None,), "model.norm.weight", mean=1)}
    return tree if a.tied else {**tree, "head": dataclasses.replace(embed, hub_name="lm_head.weight")}


def describe_lora(architecture: Architecture, rank: int) -> Tree:
    """Adapters `b @ a` on every projection. `b` starts at zero, so the model starts unchanged."""
    layers = describe(architecture)["layers"]
    adapters = {}
    for name in PROJECTIONS:
        count, outputs, inputs = layers[name].shape
        _, output_axis, input_axis = layers[name].axes
        adapters[f"{name}_a"] = Weight((count, rank, inputs), (None, None, input_axis), std=inputs**-0.5)
        adapters[f"{name}_b"] = Weight((count, outputs, rank), (None, output_axis, None))
    return adapters


def initialise(key: Array, description: Any) -> Any:
    """A first value for each `Weight` in a tree."""
    weights, structure = jax.tree.flatten(description)
    return jax.tree.unflatten(structure, [w.initial(jax.random.fold_in(key, i)) for i, w in enumerate(weights)])


def cast(tree: Tree, dtype: str) -> Tree:
    return jax.tree.map(lambda array: array.astype(dtype), tree)
