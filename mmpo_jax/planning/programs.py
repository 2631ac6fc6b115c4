"""The trainer's own compiled programs, traced at a workload's shapes with no array in memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from mmpo_jax.backends.engine import decode, drafting, prefill
from mmpo_jax.backends.engine.blocks import PoolShape, Workload
from mmpo_jax.backends.engine.cache import CACHED, empty_cache, slot_bytes
from mmpo_jax.backends.engine.cursors import empty_prompts, idle_cursors
from mmpo_jax.backends.engine.scoring import blank_batches
from mmpo_jax.backends.engine.weights import rollout_copy, shares_base, split_stacks
from mmpo_jax.config import Config
from mmpo_jax.experiment.models import learner_model
from mmpo_jax.experiment.sizing import cache_bytes, row_length
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import AXES, ROWS, on, row_shards, weight_shardings
from mmpo_jax.models.weights import Tree, describe, describe_lora
from mmpo_jax.training import update


class Arrays(NamedTuple):
    """What outlives a program, as shapes with their shardings."""

    frozen: Tree
    state: update.TrainState
    copy: Tree  # the weights as the engine reads them
    caches: Any
    pool: PoolShape
    added: Tree  # what of `copy` is not the frozen base itself
    moved: Tree  # the weights on decode's mesh, if the update takes another


class Program(NamedTuple):
    name: str
    function: Any  # jitted
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    held: Any  # the arrays in memory while it runs, its arguments among them


def bytes_on_a_chip(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def arrays(config: Config, model: Decoder, work: Workload, memory: float = 0) -> Arrays:
    """`memory` is a device's, which bounds the KV cache."""
    architecture, mesh, rank = model.architecture, model.mesh, config.model.lora_rank
    learner = learner_model(config, model)

    def placed(tree: Any, mesh: Mesh, dtype: str = "", whole_over: str = "") -> Any:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype or x.dtype), tree)
        shardings = weight_shardings(architecture, mesh, shapes, whole_over=whole_over)
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)

    base = {"params": describe(architecture)}
    frozen = placed(base, learner.mesh, model.dtype) if rank else {}
    trained = placed({"lora": describe_lora(architecture, rank)} if rank else base, learner.mesh, "float32")
    state = update.start.eval_shape(learner, update.Optimizer(), trained, keep_reference=config.algorithm.kl > 0)
    variables = placed(frozen | trained, mesh)
    copy = placed(rollout_copy.eval_shape(model, variables), mesh, whole_over="fsdp")
    added = copy
    if rank and learner is model and shares_base(model, adapted=True):
        added = {"layers": [{name: layer[name] for name in trained["lora"]} for layer in copy["layers"]]}

    max_slots = -(-cache_bytes(config, model, memory, training=True) // slot_bytes(model))
    pool = work.pool(config.rollout.max_rows, row_shards(mesh), max_slots)
    caches = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on(mesh, *CACHED)),
        empty_cache.eval_shape(model, pool),
    )
    return Arrays(frozen, placed(state, learner.mesh), copy, caches, pool, added, {} if learner is model else variables)


def programs(config: Config, model: Decoder, work: Workload, memory: float = 0) -> Iterator[Program]:
    held = arrays(config, model, work, memory)
    frozen, state, mesh = held.frozen, held.state, model.mesh
    length = row_length(config, work)
    if held.added is held.copy:
        variables = held.moved or frozen | state.trained
        yield Program("rollout copy", rollout_copy, (model, variables), {}, (frozen, state, held.moved))
    else:  # the base is unstacked, and its largest stack exists twice for a moment
        largest = {"up": frozen["params"]["layers"]["up"]}
        yield Program("rollout copy", split_stacks, (model, largest), {}, (frozen, state))

    sampling = frozen, state, held.moved, held.added, held.caches * (1 + work.appends)
    by_slot = jax.ShapeDtypeStruct((row_shards(mesh), length), np.int32, sharding=on(mesh, ROWS))
    x = jax.ShapeDtypeStruct((by_slot.size, model.architecture.width), model.dtype, sharding=on(mesh, AXES))
    arguments = model, held.copy["layers"][0], x, prefill.Batch(by_slot, by_slot, by_slot), None, length
    yield Program("prefill", prefill.prefill_layer, arguments, {}, (sampling, x))

    top_p = min(config.rollout.top_p, config.eval.top_p)
    rule = {"temperature": np.float32(1), "top_p": top_p, "top_k": config.rollout.top_k}
    limits = {"stop_ids": (0, 1), "max_passes": np.int32(1), "min_blocks": np.int32(1)}
    widths = drafting.widths(model, held.pool, config.rollout.draft_tokens)
    widest = {"widths": widths, "width_index": widths.index(max(widths))}
    prompts = jax.ShapeDtypeStruct(empty_prompts(held.pool).shape, np.int32, sharding=on(mesh, ROWS))
    inputs = model, held.copy, held.caches, prompts, idle_cursors(held.pool)
    yield Program("decode", decode.decode, inputs, rule | limits | widest, sampling)

    learner = learner_model(config, model)
    *_, rows = blank_batches(row_shards(learner.mesh), config.learner.row_tokens, work.call_tokens)
    updating = frozen, state, state.trained  # the last stands for the sum of the gradients
    objective, optimizer = update.Objective.from_config(config), update.Optimizer.from_config(config)
    yield Program("gradient", update.gradient, (learner, objective, state, frozen, rows, np.float32(1)), {}, updating)
    yield Program("optimiser", update.apply, (learner, optimizer, state, state.trained, np.float32(1)), {}, updating)


def lower(program: Program) -> Any:
    """For the devices of the program's model, at their default precision."""
    mesh = program.arguments[0].mesh
    # Pallas reads from this mesh which chip it compiles for.
    with jax.default_matmul_precision(None), jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return program.function.lower(*program.arguments, **program.options)
