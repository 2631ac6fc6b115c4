"""The compiled decode loop."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models import Decoder, merge_lora
from mmpo_jax.models.decoder import embed, layer, layer_weights, rms_norm, unembedding
from mmpo_jax.models.sharding import BY_ROW, ROWS, WHOLE, constrain, like_weights, on, on_each_shard
from mmpo_jax.models.weights import Tree, cast
from mmpo_jax.rollout.cache import CACHED, LayerCache, attend
from mmpo_jax.rollout.sampling import sample


class Cursors(NamedTuple):
    """Where each row of the pool stands. The host fills these in, and the loop advances them."""

    shared_length: Annotated[Any, "B"]
    start: Annotated[Any, "B R"]  # the own slot of the prompt's last token
    budget: Annotated[Any, "B R"]
    uniform: Annotated[Any, "B R L 2"]  # the random numbers of each token to come
    token: Annotated[Any, "B R"]  # to be read next
    count: Annotated[Any, "B R"]  # tokens sampled so far
    running: Annotated[Any, "B R"]
    ids: Annotated[Any, "B R L"]
    logprobs: Annotated[Any, "B R L"]
    entropies: Annotated[Any, "B R L"]


@functools.partial(jax.jit, static_argnums=0)
def rollout_copy(model: Decoder, variables: Tree) -> Tree:
    """The weights as decode reads them: cast, split over `tensor` alone, and each layer apart.

    Otherwise every token would gather them, and a scan would copy them.
    """
    if model.dtype == "float32":  # bfloat16 weights would round the adapters' update away
        variables = merge_lora(variables)
    variables = cast(variables, model.dtype)
    stacked = layer_weights(variables)
    copy = {
        "embed": variables["params"]["embed"],
        "layers": [
            {name: stack[index] for name, stack in stacked.items()} for index in range(model.architecture.layers)
        ],
        "final_norm": variables["params"]["final_norm"],
        "head": unembedding(variables),
    }
    return like_weights(model.architecture, model.mesh, copy, whole_over="fsdp")


@functools.partial(jax.jit, static_argnames=("model", "stop_ids", "top_p", "top_k"), donate_argnames="caches")
def decode(
    model: Decoder,
    weights: Tree,
    caches: list[LayerCache],
    cursors: Cursors,
    *,
    stop_ids: tuple[int, ...],
    temperature: Annotated[Any, ""],
    top_p: float,
    top_k: int,
    max_steps: Annotated[Any, ""],
    min_blocks: Annotated[Any, ""],
) -> tuple[list[LayerCache], Cursors]:
    """Samples until fewer than `min_blocks` blocks are running, or for `max_steps` tokens."""
    architecture, mesh, heads = model.architecture, model.mesh, P(ROWS, "tensor")
    attend_here = on_each_shard(mesh, attend, (CACHED, BY_ROW, BY_ROW, heads, heads, heads), (heads, CACHED))
    rule = functools.partial(sample, top_p=top_p, top_k=top_k)
    sample_here = on_each_shard(mesh, rule, (BY_ROW, BY_ROW, WHOLE), BY_ROW)

    def linear(
        x: Annotated[Array, "N I"], matrix: Annotated[Array, "O I"], dtype: Any = None
    ) -> Annotated[Array, "N O"]:
        if model.platform != "cpu":
            return jnp.matmul(x, matrix.T, preferred_element_type=dtype)
        # CPU kernels repack the right operand for every product, so the weights go left. The barriers keep them there.
        barrier = jax.lax.optimization_barrier
        return barrier(jnp.matmul(matrix, barrier(x.T), preferred_element_type=dtype)).T

    def unfinished(carry: tuple[Array, list[LayerCache], Cursors]) -> Array:
        steps, _, at = carry
        return (steps < max_steps) & (at.running.any(-1).sum() >= min_blocks)

    def step(carry: tuple[Array, list[LayerCache], Cursors]) -> tuple[Array, list[LayerCache], Cursors]:
        steps, caches, at = carry
        index = jnp.minimum(at.count, at.budget - 1)  # a stopped row idles within its own slots
        slot = at.start + index
        rotation = architecture.rope.rotation((at.shared_length[:, None] + slot).ravel(), architecture.head_width)
        x, updated = embed(mesh, weights["embed"], at.token).reshape(slot.size, -1), []
        for own_weights, cache in zip(weights["layers"], caches, strict=True):
            to_cache = functools.partial(attend_here, cache, at.shared_length, slot)
            x, cache = layer(architecture, own_weights, constrain(mesh, BY_ROW, x), rotation, to_cache, linear)
            updated.append(cache)
        hidden = rms_norm(x, weights["final_norm"], architecture.norm_epsilon)
        logits = constrain(mesh, P(ROWS, "tensor"), linear(hidden, weights["head"], jnp.float32))

        uniform = jnp.take_along_axis(at.uniform, index[..., None, None], axis=2).reshape(-1, 2)
        token, logprob, entropy = (y.reshape(slot.shape) for y in sample_here(logits, uniform, temperature))
        written = at.running[..., None] & (jnp.arange(at.ids.shape[-1]) == index[..., None])
        return (
            steps + 1,
            updated,
            at._replace(
                token=token,
                count=at.count + at.running,
                running=at.running & (at.count + 1 < at.budget) & ~jnp.isin(token, jnp.array(stop_ids, jnp.int32)),
                ids=jnp.where(written, token[..., None], at.ids),
                logprobs=jnp.where(written, logprob[..., None], at.logprobs),
                entropies=jnp.where(written, entropy[..., None], at.entropies),
            ),
        )

    _, caches, cursors = jax.lax.while_loop(unfinished, step, (jnp.int32(0), caches, constrain(mesh, BY_ROW, cursors)))
    return jax.lax.with_sharding_constraint(caches, on(mesh, *CACHED)), constrain(mesh, WHOLE, cursors)
