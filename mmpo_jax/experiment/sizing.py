"""The sizes that follow from a config alone: its largest calls, and the memory that is left for the KV cache.

Nothing here depends on what is free or compiled at the moment, so a resumed run takes the same shapes.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from mmpo_jax.backends.engine import drafting
from mmpo_jax.backends.engine.blocks import Workload, row_rung
from mmpo_jax.backends.engine.weights import shares_base
from mmpo_jax.config import Config
from mmpo_jax.errors import UserError
from mmpo_jax.experiment import registry
from mmpo_jax.models import Decoder
from mmpo_jax.models.weights import Tree, describe, describe_lora

_USABLE = 0.9  # of a device's memory; the rest is for compiled code and the allocator's gaps
_SPARE = 0.5  # of a CPU's memory: what a run may take to go faster. Other programs and the heap's gaps need the rest
_CPU_CACHE = 1 / 3  # of the memory that a CPU's weights leave. An agent that appends keeps two caches alive


def training_workload(config: Config) -> Workload:
    """What the agent's `workload` hook gives. With no such hook, the lengths are 0."""
    hook = getattr(registry.agent_factory(config), "workload", None)
    if hook is None:
        return Workload(config.algorithm.problems, config.algorithm.group_size, turns=1, shared=0, own=0, reply=0)
    work = hook(config)
    if not isinstance(work, Workload):
        raise UserError(f"The agent's workload gave {work!r:.60}. Return an mmpo_jax.backends.Workload.")
    return work


def heldout_workload(config: Config, problems: int, samples: int = 1) -> Workload:
    return dataclasses.replace(training_workload(config), groups=problems, group_size=samples)


def device_memory(model: Decoder) -> int:
    """What JAX may use of each device. 0 on a CPU, which has the machine's memory."""
    stats = model.mesh.local_devices[0].memory_stats() or {}
    return 0 if model.platform == "cpu" else stats.get("bytes_limit", 0)


def cache_bytes(config: Config, model: Decoder, memory: float, *, training: bool) -> int:
    """What a KV cache may take of a device's `memory`, or 0 if that is 0.

    With LoRA it is the same whether or not the run is training, so that it samples alike when it is opened again.
    """
    if not memory:
        return 0
    work = training_workload(config)
    lanes = drafting.most_lanes(model, config.rollout.max_rows, config.rollout.draft_tokens)
    logits = 4 * lanes * model.architecture.vocabulary
    working = layer_bytes(model, row_length(config, work)) + 4 * logits
    left = _USABLE * memory - _resident_bytes(config, model, training=training) - working
    pools = 2 if work.appends else 1
    return max(1, int(left / pools))


def cpu_cache_bytes(config: Config, model: Decoder, memory: float, *, training: bool) -> int:
    """What a KV cache may take of a machine's `memory`, or 0 for no limit.

    A mesh of CPUs has none, since its hosts may differ in memory and must agree on every shape.
    """
    if not memory or model.mesh.size > 1:
        return 0
    left = memory - _resident_bytes(config, model, training=training)
    return max(1, int(_CPU_CACHE * left))


def has_spare_memory(config: Config, model: Decoder, memory: float, side_by_side: int) -> bool:
    """Whether a machine of that `memory` has ample room for so many micro-batches at once on one device."""
    gradient = 4 * _trained_parameters(config, model)
    micro_batch = stored_bytes(model, row_length(config, training_workload(config))) + gradient
    needed = _resident_bytes(config, model, training=True) + gradient + side_by_side * micro_batch
    return needed <= _SPARE * memory


def row_length(config: Config, work: Workload) -> int:
    return row_rung(max(config.learner.row_tokens, work.call_tokens), config.learner.row_tokens)


def projection_width(model: Decoder) -> int:
    """Of all that a layer's projections give for one token."""
    a = model.architecture
    return 2 * a.mlp_width + 2 * (a.heads + a.kv_heads) * a.head_width + 2 * a.width


def layer_bytes(model: Decoder, tokens: int) -> float:
    """An estimate of one layer's working memory on a device."""
    return 4 * tokens * (projection_width(model) / model.mesh.shape["tensor"] + 2 * model.architecture.width)


def stored_bytes(model: Decoder, tokens: int) -> float:
    """An estimate of the activations that a device keeps for the backward pass."""
    a = model.architecture
    width = a.width + (0 if model.remat else projection_width(model))
    return a.layers * tokens * jnp.dtype(model.dtype).itemsize * width / model.mesh.shape["tensor"]


def parameters(description: Tree) -> int:
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(description))


def _trained_parameters(config: Config, model: Decoder) -> int:
    rank = config.model.lora_rank
    return parameters(describe_lora(model.architecture, rank) if rank else describe(model.architecture))


def _resident_bytes(config: Config, model: Decoder, *, training: bool) -> float:
    tensor = model.mesh.shape["tensor"]
    shards = tensor * model.mesh.shape["fsdp"]
    size = jnp.dtype(model.dtype).itemsize
    rank = config.model.lora_rank
    base = parameters(describe(model.architecture))
    trained = _trained_parameters(config, model)
    state = 12 + (size if config.algorithm.kl else 0)  # float32 weights, two moments, and the reference

    total = base * size / tensor  # as the engine reads it
    if training and not rank:
        return total + trained * state / shards
    if rank:
        total += trained * (state + size)
    if config.learner.tensor or not shares_base(model, adapted=bool(rank)):
        total += base * size / shards
    return total
