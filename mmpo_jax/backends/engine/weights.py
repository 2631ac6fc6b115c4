"""The weights as the engine reads them: cast, split over `tensor` alone, and each layer in arrays of its own.

Otherwise every token would gather them, and copy each layer out of its stack. Training needs them stacked, so a
frozen base changes between the two forms in place, and exists once.
"""

import functools

import jax
import jax.numpy as jnp

from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models import Decoder, merge_lora
from mmpo_jax.models.decoder import layer_weights, unembedding
from mmpo_jax.models.lora import all_adapters
from mmpo_jax.models.sharding import like_weights
from mmpo_jax.models.weights import Tree


def merges_adapters(model: Decoder) -> bool:
    """Merged weights are faster, but only true float32 products keep a small update in them."""
    return model.dtype == "float32" and model.platform == "cpu"


def shares_base(model: Decoder, *, adapted: bool) -> bool:
    """Whether the engine can read frozen weights where they lie, with no copy."""
    return model.mesh.shape["fsdp"] == 1 and not (adapted and merges_adapters(model))


def unstack(model: Decoder, variables: Tree) -> Tree:
    """Turns each stack of `variables["params"]` into a list of layers, in place, if the engine can then share them."""
    if shares_base(model, adapted=bool(all_adapters(variables))):
        layers = variables["params"]["layers"]
        for name in layers:
            if not isinstance(layers[name], list):
                # Waiting frees each stack before the next is copied.
                layers[name] = jax.block_until_ready(split_stacks(model, {name: layers[name]}))[name]
    return variables


def restack(model: Decoder, variables: Tree) -> None:
    """The reverse of `unstack`."""
    layers = variables["params"]["layers"] if "params" in variables else {}
    for name in layers:
        if isinstance(layers[name], list):
            layers[name] = jax.block_until_ready(_join(model, {name: layers[name]}))[name]


def engine_weights(model: Decoder, variables: Tree) -> Tree:
    """Unstacked weights themselves, or else a copy."""
    params = variables["params"]
    if not isinstance(params["layers"]["q"], list):
        return rollout_copy(model, variables)
    return _by_layer(params, params["layers"] | split_stacks(model, all_adapters(variables)))


@functools.partial(jax.jit, static_argnums=0)
def rollout_copy(model: Decoder, variables: Tree) -> Tree:
    if merges_adapters(model):
        variables = merge_lora(variables)
    tables = {
        name: table.astype(model.dtype) for name, table in variables["params"].items() if name in ("embed", "head")
    }
    copy = _by_layer(variables["params"] | tables, split_stacks(model, layer_weights(variables)))
    return like_weights(model.architecture, model.mesh, copy, whole_over="fsdp")


def head(weights: Tree) -> Array:
    return unembedding({"params": weights})


def _by_layer(params: Tree, lists: dict[str, list[Array]]) -> Tree:
    return params | {"layers": [dict(zip(lists, arrays, strict=True)) for arrays in zip(*lists.values(), strict=True)]}


@functools.partial(jax.jit, static_argnums=0)
def split_stacks(model: Decoder, stacks: Tree) -> dict[str, list[Array]]:
    """Matrices are cast. Norms and biases keep their precision, as they do in training."""
    lists = {}
    for name, stack in stacks.items():
        narrow = stack.astype(model.dtype) if stack.ndim == 3 else stack
        layers = like_weights(model.architecture, model.mesh, [{name: layer} for layer in narrow], whole_over="fsdp")
        lists[name] = [layer[name] for layer in layers]
    return lists


@functools.partial(jax.jit, static_argnums=0)
def _join(model: Decoder, lists: dict[str, list[Array]]) -> Tree:
    return like_weights(model.architecture, model.mesh, {name: jnp.stack(layers) for name, layers in lists.items()})
