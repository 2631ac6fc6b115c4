"""The forward pass. Training, prefill and decode share `layer` and differ only in how they attend."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from mmpo_jax.kernels import forest_attention
from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.lora import all_adapters
from mmpo_jax.models.rope import Rotation, rotate
from mmpo_jax.models.sharding import AXES, BY_HEAD, BY_ROW, ROWS, constrain, like_weights, on_each_shard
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


def sharded_layer(
    architecture: Architecture,
    mesh: Mesh,
    weights: Tree,
    x: Annotated[Array, "N W"],
    rotation: Rotation,
    attend: Attend,
) -> tuple[Annotated[Array, "N W"], Any]:
    """Gathers the weights and pins the tokens to their shard. Left to choose, the compiler does the reverse."""
    if mesh.size == 1:
        return layer(architecture, weights, x, rotation, attend)

    def pinned(x: Array, matrix: Array) -> Array:
        by_row = P(ROWS, P.UNCONSTRAINED)
        return constrain(mesh, by_row, linear(constrain(mesh, by_row, x), matrix))

    narrow = {name: weight.astype(x.dtype) if weight.ndim == 2 else weight for name, weight in weights.items()}
    gathered = like_weights(architecture, mesh, like_weights(architecture, mesh, narrow), whole_over="fsdp")
    return layer(architecture, gathered, x, rotation, attend, pinned)


def layer_weights(variables: Tree) -> Tree:
    """The layers' stacked weights, with their adapters if there are any."""
    return {**variables["params"]["layers"], **all_adapters(variables)}


def unembedding(variables: Tree) -> Annotated[Array, "V W"]:
    return variables["params"].get("head", variables["params"]["embed"])


def embed(mesh: Mesh, table: Annotated[Array, "V W"], tokens: Annotated[Array, "B T"]) -> Annotated[Array, "B T W"]:
    def look_up(part: Array, tokens: Array) -> Array:
        own = tokens - jax.lax.axis_index("tensor") * len(part)
        return jax.lax.psum(jnp.where(((own >= 0) & (own < len(part)))[..., None], part[own], 0), "tensor")

    return (
        on_each_shard(mesh, look_up, (P("tensor"), BY_ROW), BY_ROW)(table, tokens) if mesh.size > 1 else table[tokens]
    )


class Decoder(nn.Module):
    """`apply(params, ids)` gives float32 logits. Weights of any precision are cast to `dtype` as they are used."""

    architecture: Architecture
    mesh: Mesh
    dtype: str = "float32"
    remat: bool = False  # recompute each layer in the backward pass instead of storing its products
    attention: str = "auto"  # or portable, or pallas
    compiled_for: str = ""  # a platform other than the mesh's own

    @property
    def platform(self) -> str:
        return self.compiled_for or self.mesh.devices.flat[0].platform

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
        # The GPU's kernel has never been compiled for a card, so it must be asked for.
        pallas = self.attention == "pallas" or (self.attention == "auto" and self.platform == "tpu")
        one_row = functools.partial(forest_attention, kernel=self.platform if pallas else "portable")
        attention = on_each_shard(mesh, jax.vmap(one_row), (BY_HEAD, BY_HEAD, BY_HEAD, BY_ROW), BY_HEAD)

        def attend(q: Array, k: Array, v: Array) -> tuple[Array, tuple[Array, Array]]:
            q, k, v = (array.reshape(*tokens.shape, *array.shape[1:]) for array in (q, k, v))
            return attention(q, k, v, subtree_end), (k, v)

        def step(x: Array, weights: Tree) -> tuple[Array, tuple[Array, Array]]:
            x, kept = sharded_layer(architecture, mesh, weights, x, rotation, attend)
            return constrain(mesh, P(AXES), x), kept  # what is stored for the backward pass is split every way

        x = constrain(
            mesh, P(AXES), embed(mesh, self.weights["embed"], tokens).reshape(tokens.size, -1).astype(self.dtype)
        )
        stacked = layer_weights({**self.variables, "params": self.weights})
        # Whatever is not a matrix product is cheaper to compute again than to store.
        stored = jax.checkpoint_policies.save_only_these_names(
            *([] if self.remat else ["projection", "forest_attention"])
        )
        x, keys_and_values = jax.lax.scan(jax.checkpoint(step, prevent_cse=False, policy=stored), x, stacked)
        hidden = rms_norm(x, self.weights["final_norm"], architecture.norm_epsilon)
        return hidden.reshape(*tokens.shape, -1), keys_and_values
