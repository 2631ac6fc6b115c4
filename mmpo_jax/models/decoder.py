"""The forward pass. Training, prefill and decode share `layer` and differ only in how they attend."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from mmpo_jax.kernels import forest_attention
from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.rope import Rotation, rotate
from mmpo_jax.models.sharding import ROWS, on
from mmpo_jax.models.weights import Tree, describe, initialise

# (queries [..., H, D], keys [..., K, D], values [..., K, D]) -> (output [..., H, D], whatever the caller keeps)
Attend = Callable[[Array, Array, Array], tuple[Array, Any]]


def rms_norm(x: Annotated[Array, "... D"], scale: Annotated[Array, "D"], epsilon: float) -> Annotated[Array, "... D"]:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon) * scale).astype(x.dtype)


def linear(x: Annotated[Array, "N I"], matrix: Annotated[Array, "O I"]) -> Annotated[Array, "N O"]:
    return jnp.einsum("ni,oi->no", x, matrix.astype(x.dtype))


def layer(
    architecture: Architecture,
    weights: Tree,
    x: Annotated[Array, "N W"],
    rotation: Rotation,
    attend: Attend,
    linear: Callable[[Array, Array], Array] = linear,
) -> tuple[Annotated[Array, "N W"], Any]:
    """One transformer layer over N tokens."""

    def project(name: str, x: Annotated[Array, "N I"]) -> Annotated[Array, "N O"]:
        y = linear(x, weights[name])
        if f"{name}_a" in weights:
            y += linear(linear(x, weights[f"{name}_a"]), weights[f"{name}_b"])
        if f"{name}_bias" in weights:
            y += weights[f"{name}_bias"].astype(x.dtype)
        return checkpoint_name(y, "projection")

    epsilon = architecture.norm_epsilon
    normed = rms_norm(x, weights["attention_norm"], epsilon)
    q, k, v = (project(name, normed).reshape(len(x), -1, architecture.head_width) for name in "qkv")
    if architecture.qk_norm:
        q, k = rms_norm(q, weights["q_norm"], epsilon), rms_norm(k, weights["k_norm"], epsilon)
    attended, kept = attend(rotate(q, rotation), rotate(k, rotation), v)
    x += project("o", attended.reshape(len(x), -1))

    normed = rms_norm(x, weights["mlp_norm"], epsilon)
    x += project("down", jax.nn.silu(project("gate", normed)) * project("up", normed))
    return x, kept


def layer_weights(variables: Tree) -> Tree:
    """The layers' stacked weights, with their adapters if there are any."""
    return {**variables["params"]["layers"], **variables.get("lora", {})}


def unembedding(variables: Tree) -> Annotated[Array, "V W"]:
    return variables["params"].get("head", variables["params"]["embed"])


class Decoder(nn.Module):
    """`apply(params, ids)` gives float32 logits. Weights of any precision are cast to `dtype` as they are used."""

    architecture: Architecture
    mesh: Mesh
    dtype: str = "float32"
    remat: bool = False  # recompute each layer in the backward pass instead of storing its products

    def setup(self) -> None:
        self.weights = {
            name: self.param(name, functools.partial(initialise, description=description))
            for name, description in describe(self.architecture).items()
        }

    def __call__(self, ids: Annotated[Array, "B T"]) -> Annotated[Array, "B T V"]:
        ids = jnp.asarray(ids)
        positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        hidden, _ = self.forest(ids, positions, jnp.full(ids.shape, ids.shape[1]))
        unembed = unembedding({"params": self.weights}).astype(hidden.dtype)
        return jnp.matmul(hidden, unembed.T, preferred_element_type=jnp.float32)

    def forest(
        self,
        tokens: Annotated[Array, "B T"],
        positions: Annotated[Array, "B T"],
        subtree_end: Annotated[Array, "B T"],
    ) -> tuple[Annotated[Array, "B T W"], tuple[Annotated[Array, "L B T K D"], Annotated[Array, "L B T K D"]]]:
        """The final hidden states of B forests, and every layer's keys and values."""
        architecture, mesh = self.architecture, self.mesh
        rotation = architecture.rope.rotation(positions.ravel(), architecture.head_width)
        # Narrow heads have little product to gain from large blocks, and much masking to lose.
        attention = jax.vmap(functools.partial(forest_attention, block_size=min(256, 4 * architecture.head_width)))
        if mesh.size > 1:
            heads, rows = on(mesh, ROWS, None, "tensor").spec, on(mesh, ROWS).spec
            attention = jax.shard_map(attention, mesh=mesh, in_specs=(heads, heads, heads, rows), out_specs=heads)

        def attend(q: Array, k: Array, v: Array) -> tuple[Array, tuple[Array, Array]]:
            q, k, v = (array.reshape(*tokens.shape, *array.shape[1:]) for array in (q, k, v))
            return attention(q, k, v, subtree_end), (k, v)

        def step(x: Array, weights: Tree) -> tuple[Array, tuple[Array, Array]]:
            if mesh.size > 1:
                x = jax.lax.with_sharding_constraint(x, on(mesh, ROWS))
            return layer(architecture, weights, x, rotation, attend)

        x = self.weights["embed"][tokens.ravel()].astype(self.dtype)
        stacked = layer_weights({**self.variables, "params": self.weights})
        # Whatever is not a matrix product is cheaper to compute again than to store.
        stored = jax.checkpoint_policies.save_only_these_names(
            *([] if self.remat else ["projection", "forest_attention"])
        )
        x, keys_and_values = jax.lax.scan(jax.checkpoint(step, prevent_cse=False, policy=stored), x, stacked)
        hidden = rms_norm(x, self.weights["final_norm"], architecture.norm_epsilon)
        return hidden.reshape(*tokens.shape, -1), keys_and_values
