"""The trainer's own compiled programs, traced at a workload's shapes with no array in memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mmpo_jax import kernels
from mmpo_jax.config import Config
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import on, row_shards, weight_shardings
from mmpo_jax.models.weights import Tree, describe, describe_lora
from mmpo_jax.planning.workload import Workload
from mmpo_jax.rollout import decode, prefill
from mmpo_jax.rollout.blocks import bucket, row_rung
from mmpo_jax.rollout.cache import CACHED, empty_cache
from mmpo_jax.rollout.engine import idle_cursors
from mmpo_jax.training import update


class Arrays(NamedTuple):
    """What outlives a program, as shapes with their shardings."""

    frozen: Tree
    state: update.TrainState
    copy: Tree
    caches: Any


class Program(NamedTuple):
    name: str
    function: Any  # jitted
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    held: Any  # the arrays in memory while it runs, its arguments among them


def bytes_on_a_chip(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def arrays(config: Config, model: Decoder, work: Workload) -> Arrays:
    architecture, mesh, rank = model.architecture, model.mesh, config.model.lora_rank

    def placed(tree: Any, dtype: str = "", whole_over: str = "") -> Any:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype or x.dtype), tree)
        shardings = weight_shardings(architecture, mesh, shapes, whole_over=whole_over)
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)

    base = {"params": describe(architecture)}
    frozen = placed(base, model.dtype) if rank else {}
    trained = placed({"lora": describe_lora(architecture, rank)} if rank else base, "float32")
    state = update.start.eval_shape(model, update.Optimizer(), trained, keep_reference=config.algorithm.kl > 0)
    pool = empty_cache.eval_shape(model, work.pool(config.rollout.max_rows, row_shards(mesh)))
    return Arrays(
        frozen,
        placed(state),
        placed(decode.rollout_copy.eval_shape(model, frozen | trained), whole_over="fsdp"),
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on(mesh, *CACHED)), pool),
    )


def row_length(config: Config, work: Workload) -> int:
    return row_rung(max(config.learner.row_tokens, work.call_tokens))


def programs(config: Config, model: Decoder, work: Workload) -> Iterator[Program]:
    frozen, state, copy, caches = arrays(config, model, work)
    shards, length, variables = row_shards(model.mesh), row_length(config, work), frozen | state.trained
    # In the worst case every slot of a row predicts a sampled token.
    rows = kernels.pack([[0]], [[0]], 1).resized(shards, length, bucket(length))
    rollout = frozen, state, copy, caches
    yield Program("rollout copy", decode.rollout_copy, (model, variables), {}, (frozen, state))
    yield Program(
        "prefill", prefill.keys_and_values, (model, variables, *rows[:3]), {}, (rollout, caches * work.appends)
    )
    cursors = idle_cursors(work.pool(config.rollout.max_rows, shards))
    sampling = {"temperature": np.float32(1), "top_p": config.rollout.top_p, "top_k": config.rollout.top_k}
    limits = {"stop_ids": (0, 1), "max_steps": np.int32(1), "min_blocks": np.int32(1)}
    yield Program(
        "decode", decode.decode, (model, copy, caches, cursors), sampling | limits, (rollout, caches * work.appends)
    )
    updating = frozen, state, state.trained  # the last stands for the sum of the gradients
    objective, optimizer = update.Objective.from_config(config), update.Optimizer.from_config(config)
    yield Program("gradient", update.gradient, (model, objective, state, frozen, rows, np.float32(1)), {}, updating)
    yield Program("optimiser", update.apply, (model, optimizer, state, state.trained, np.float32(1)), {}, updating)
