"""The compiled decode loop."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from mmpo_jax.backends.engine.cache import CACHED, LayerCache, attend
from mmpo_jax.backends.engine.sampling import sample
from mmpo_jax.backends.engine.weights import head
from mmpo_jax.kernels.arrays import Array
from mmpo_jax.models import Decoder
from mmpo_jax.models.decoder import at_model_precision, embed, layer, rms_norm, run_layers
from mmpo_jax.models.sharding import BY_ROW, ROWS, WHOLE, constrain, on, on_each_shard, row_shards
from mmpo_jax.models.weights import Tree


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


@functools.partial(
    jax.jit,
    static_argnames=("model", "stop_ids", "top_p", "top_k"),
    donate_argnames="caches",
    # XLA's GPU compiler would join the weights of products that share an input, anew for every token.
    compiler_options={"xla_gpu_dot_merger_threshold_mb": 0},
)
@at_model_precision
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
    """Samples until every shard has fewer than `min_blocks` blocks running, or for `max_steps` tokens."""
    architecture, mesh, heads = model.architecture, model.mesh, P(ROWS, "tensor")
    kernel = model.kernel("cached")
    inputs = CACHED, BY_ROW, BY_ROW, BY_ROW, heads, heads, heads
    attend_here = on_each_shard(mesh, functools.partial(attend, kernel), inputs, (heads, CACHED), check=False)
    attend_here = jax.jit(attend_here)  # traced once for all layers
    rule = functools.partial(sample, top_p=top_p, top_k=top_k)
    sample_here = on_each_shard(mesh, rule, (BY_ROW, BY_ROW, WHOLE), BY_ROW)

    def linear(
        x: Annotated[Array, "N I"], matrix: Annotated[Array, "O I"], *, wide: bool = False
    ) -> Annotated[Array, "N O"]:
        dtype = jnp.float32 if wide else None
        if model.platform != "cpu":
            return jnp.matmul(x, matrix.T, preferred_element_type=dtype)
        # CPU kernels repack the right operand for every product, so the weights go left. The barriers keep them there.
        barrier = jax.lax.optimization_barrier
        return barrier(jnp.matmul(matrix, barrier(x.T), preferred_element_type=dtype)).T

    def unfinished(carry: tuple[Array, list[LayerCache], Cursors]) -> Array:
        steps, _, at = carry
        running_blocks = at.running.any(-1).reshape(row_shards(mesh), -1).sum(-1)
        return (steps < max_steps) & (running_blocks.max() >= min_blocks)

    def step(carry: tuple[Array, list[LayerCache], Cursors]) -> tuple[Array, list[LayerCache], Cursors]:
        steps, caches, at = carry
        index = jnp.minimum(at.count, at.budget - 1)  # a stopped row idles within its own slots
        slot = at.start + index
        rotation = architecture.rope.rotation((at.shared_length[:, None] + slot).ravel(), architecture.head_width)

        def one_layer(x: Array, own_weights: Tree, cache: LayerCache) -> tuple[Array, LayerCache]:
            to_cache = functools.partial(attend_here, cache, at.shared_length, slot, at.running)
            return layer(architecture, own_weights, constrain(mesh, BY_ROW, x), rotation, to_cache, linear)

        x = embed(mesh, weights["embed"], at.token).reshape(slot.size, -1)
        x, updated = run_layers(one_layer, x, weights["layers"], caches)
        hidden = rms_norm(x, weights["final_norm"], architecture.norm_epsilon)
        logits = constrain(mesh, P(ROWS, "tensor"), linear(hidden, head(weights), wide=True))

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
