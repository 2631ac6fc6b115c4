"""The forward pass. Training, prefill and decode share the layer stack, and differ only in how they attend."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from mmpo_jax.kernels import blockwise, choosing, forest_attention
from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.lora import all_adapters
from mmpo_jax.models.products import Linear, adapted, linear, linear_for
from mmpo_jax.models.rope import Rotation, rotate
from mmpo_jax.models.sharding import AXES, BY_HEAD, BY_ROW, ROWS, constrain, like_weights, on_each_shard
from mmpo_jax.models.weights import Tree, describe, initialise

# (queries [..., H, D], keys [..., K, D], values [..., K, D]) -> (output [..., H, D], whatever the caller keeps)
Attend = Callable[[Array, Array, Array], tuple[Array, Any]]
KeysAndValues = tuple[Annotated[Array, "... T K D"], Annotated[Array, "... T K D"]]
_Program = TypeVar("_Program", bound=Callable[..., Any])


def rms_norm(x: Annotated[Array, "... D"], scale: Annotated[Array, "D"], epsilon: float) -> Annotated[Array, "... D"]:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon) * scale).astype(x.dtype)


def layer(
    architecture: Architecture,
    weights: Tree,
    x: Annotated[Array, "N W"],
    rotation: Rotation,
    attend: Attend,
    linear: Linear = linear,
) -> tuple[Annotated[Array, "N W"], Any]:
    """One transformer layer over N tokens."""

    def project(name: str, x: Annotated[Array, "N I"]) -> Annotated[Array, "N O"]:
        if f"{name}_a" in weights:
            y = adapted(linear, x, weights[name], weights[f"{name}_a"], weights[f"{name}_b"])
        else:
            y = linear(x, weights[name])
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


def run_layers(
    step: Callable[[Array, Tree, Any], tuple[Array, Any]], x: Array, layers: Tree | list[Tree], states: Any = None
) -> tuple[Array, Any]:
    """The layer stack. `step(x, weights, state)` gives the next `x` and the layer's new state, such as its cache.

    Stacked weights are scanned, which compiles one layer but copies each one's weights. A list is run in turn.
    """
    if not isinstance(layers, list):
        return jax.lax.scan(lambda x, each: step(x, *each), x, (layers, states))
    new_states = []
    for weights, state in zip(layers, states or [None] * len(layers), strict=True):
        x, state = step(x, weights, state)
        new_states.append(state)
    return x, new_states


def forest_layer(
    model: "Decoder",
    weights: Tree,
    x: Annotated[Array, "BF W"],
    rotation: Rotation,
    subtree_end: Annotated[Array, "B T"],
    slots: Annotated[Array, "B F"] | None = None,
    known: KeysAndValues | None = None,
    block_size: int | None = None,
) -> tuple[Annotated[Array, "BF W"], KeysAndValues]:
    """One layer over B forests, and their keys and values.

    To extend a cache, `x` holds only the tokens at `slots`, and the others' keys and values are `known`.
    A slot past the end is padding.
    """
    mesh = model.mesh
    kernel = model.kernel("forest")
    attention = functools.partial(forest_attention, kernel=kernel, block_size=block_size)

    def attend_row(q: Array, new: KeysAndValues, ends: Array, slots: Array | None, known: Any) -> tuple[Array, Any]:
        if slots is None:
            return attention(q, *new, ends), new
        k, v = (old.at[slots].set(fresh, mode="drop") for old, fresh in zip(known, new, strict=True))
        return attention(q, k, v, ends, query_slots=jnp.minimum(slots, len(ends) - 1)), (k, v)

    inputs = BY_HEAD, BY_HEAD, BY_ROW, BY_ROW, BY_HEAD
    # cuDNN does not say over which devices its results vary.
    attend_rows = on_each_shard(mesh, jax.vmap(attend_row), inputs, BY_HEAD, check=kernel != "cudnn")

    def attend(q: Array, k: Array, v: Array) -> tuple[Array, KeysAndValues]:
        q, k, v = (array.reshape(len(subtree_end), -1, *array.shape[1:]) for array in (q, k, v))
        return attend_rows(q, (k, v), subtree_end, slots, known)

    def pinned(x: Array, matrix: Array, *, wide: bool = False) -> Array:
        """Keeps activations on their shard. Otherwise the compiler moves them instead of gathering the weights."""
        by_row = P(ROWS, P.UNCONSTRAINED)
        product = linear_for(model.platform)
        return constrain(mesh, by_row, product(constrain(mesh, by_row, x), matrix, wide=wide))

    x, keys_and_values = layer(model.architecture, weights, x, rotation, attend, pinned)
    return constrain(mesh, P(AXES), x), keys_and_values  # shards the stored activations over every mesh axis


def at_model_precision(program: _Program) -> _Program:
    """Traces a function of a model, its backward pass too, with that model's precision of float32 products."""

    @functools.wraps(program)
    def wrapped(model: "Decoder", *args: Any, **kwargs: Any) -> Any:
        default = model.precision == "default"
        with contextlib.nullcontext() if default else jax.default_matmul_precision(model.precision):
            return program(model, *args, **kwargs)

    return cast(_Program, wrapped)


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
    """A Llama, Qwen2 or Qwen3 decoder as a Flax module. `apply(params, ids)` gives float32 logits.

    Attributes:
        architecture: its sizes and options.
        mesh: the devices that it runs on, from `make_mesh`.
        dtype: of the activations. Weights of any precision are cast to it as they are used.
    """

    architecture: Architecture
    mesh: Mesh
    dtype: str = "float32"
    remat: bool = False  # recompute each layer in the backward pass instead of storing its products
    attention: str = "auto"  # or portable, dense, cudnn or pallas
    compiled_for: str = ""  # a platform other than the mesh's own
    capability: float = dataclasses.field(default=9.0, kw_only=True)  # of the GPU that it is compiled for
    precision: str = dataclasses.field(default="default", kw_only=True)  # or highest, for true float32 products

    @property
    def platform(self) -> str:
        """The platform that it is compiled for: `cpu`, `gpu` or `tpu`."""
        return self.compiled_for or self.mesh.devices.flat[0].platform

    @property
    def chip(self) -> choosing.Chip:
        """The platform and compute capability that decide which attention kernels it can use."""
        if self.compiled_for:
            return choosing.Chip(self.compiled_for, self.capability, present=False)
        return choosing.chip_of(self.mesh.devices.flat[0])

    @property
    def heads(self) -> choosing.Heads:
        """The attention heads on one device, after tensor parallelism has split them."""
        a, ways = self.architecture, self.mesh.shape["tensor"]
        return choosing.Heads(a.heads // ways, a.kv_heads // ways, a.head_width, self.dtype)

    @nn.nowrap
    def kernel(self, use: str) -> str:
        """The name of the attention kernel for a `use`: `forest` (training and prefill) or `cached` (decoding)."""
        preferred = {"auto": "", "pallas": self.platform}.get(self.attention, self.attention)
        return choosing.choose(use, self.chip, self.heads, preferred)

    def setup(self) -> None:
        """Declares the parameters. Flax calls it."""
        self.weights = {
            name: self.param(name, functools.partial(initialise, description=description))
            for name, description in describe(self.architecture).items()
        }

    def __call__(self, ids: Annotated[Array, "B T"]) -> Annotated[Array, "B T V"]:
        """The float32 next-token logits at each position of B sequences, under causal attention."""
        ids = jnp.asarray(ids)
        positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        hidden, _ = self.forest(ids, positions, jnp.full(ids.shape, ids.shape[1]))
        unembed = unembedding({"params": self.weights}).astype(hidden.dtype)
        return jnp.einsum("btw,vw->btv", hidden, unembed, preferred_element_type=jnp.float32)

    def forest(
        self,
        tokens: Annotated[Array, "B T"],
        positions: Annotated[Array, "B T"],
        subtree_end: Annotated[Array, "B T"],
    ) -> tuple[Annotated[Array, "B T W"], tuple[Annotated[Array, "L B T K D"], Annotated[Array, "L B T K D"]]]:
        """Runs B prefix forests through the model. Call it as `apply(params, ..., method="forest")`.

        Args:
            tokens: each slot's token id. All three arrays come from `kernels.pack`.
            positions: each slot's position in its sequences.
            subtree_end: the attention mask, as `kernels.forest_attention` takes it.

        Returns:
            The hidden states after the final norm, and the keys and values of all L layers.
        """
        architecture, mesh = self.architecture, self.mesh
        rotation = architecture.rope.rotation(positions.ravel(), architecture.head_width)
        block_size = None
        if self.platform == "cpu" and self.kernel("forest") == "portable":
            # Tuned for the usual case, in which micro-batches run side by side and each has a core to itself.
            block_size = blockwise.block_size_for(architecture.head_width, one_core=True)

        def step(x: Array, weights: Tree, _: None) -> tuple[Array, KeysAndValues]:
            return forest_layer(self, _gathered(self, weights), x, rotation, subtree_end, block_size=block_size)

        x = constrain(
            mesh, P(AXES), embed(mesh, self.weights["embed"], tokens).reshape(tokens.size, -1).astype(self.dtype)
        )
        stacked = layer_weights({**self.variables, "params": self.weights})
        # Whatever is not a matrix product is cheaper to compute again than to store.
        stored = jax.checkpoint_policies.save_only_these_names(
            *([] if self.remat else ["projection", "forest_attention"])
        )
        x, keys_and_values = run_layers(jax.checkpoint(step, prevent_cse=False, policy=stored), x, stacked)
        hidden = rms_norm(x, self.weights["final_norm"], architecture.norm_epsilon)
        return hidden.reshape(*tokens.shape, -1), keys_and_values


def _gathered(model: Decoder, weights: Tree) -> Tree:
    """One layer's weights, cast while still sharded and then all-gathered over `fsdp`."""
    architecture, mesh = model.architecture, model.mesh
    if mesh.size == 1:
        return weights
    narrow = {name: weight.astype(model.dtype) if weight.ndim == 2 else weight for name, weight in weights.items()}
    return like_weights(architecture, mesh, like_weights(architecture, mesh, narrow), whole_over="fsdp")
