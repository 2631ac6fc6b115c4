"""What follows from shapes alone: a floor for the time of a step, and working memory where no compiler says."""

import math

import jax
import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import row_shards
from mmpo_jax.models.weights import describe
from mmpo_jax.planning.hardware import Chip
from mmpo_jax.planning.programs import Arrays, bytes_on_a_chip, row_length
from mmpo_jax.planning.workload import Workload


def floor_seconds(config: Config, model: Decoder, work: Workload, held: Arrays, chip: Chip) -> dict[str, float]:
    """The layers' products at the chip's peak, and decode's reads at its bandwidth, if every reply uses its budget."""
    weights = sum(math.prod(weight.shape) for weight in jax.tree.leaves(describe(model.architecture)["layers"]))
    forward = 2 * weights / chip.flops / model.mesh.size  # for a token
    pool = work.pool(config.rollout.max_rows, row_shards(model.mesh))
    waves = -(-work.groups * -(-work.group_size // pool.rows) // pool.blocks)
    read = bytes_on_a_chip((held.copy["layers"], held.copy["head"], held.caches)) / chip.bandwidth
    passes = 2 + (not config.model.lora_rank) + config.model.remat + (config.algorithm.kl > 0)
    sampled = work.groups * work.group_size * work.reply * (1 if work.appends else work.turns)
    return {
        "prefill": forward * (work.folded_tokens - sampled),
        "decode": work.turns * waves * work.reply * max(read, forward * pool.blocks * pool.rows),
        "update": passes * forward * work.folded_tokens,
    }


def idle_shares(config: Config, model: Decoder, work: Workload, chips: int) -> dict[str, float]:
    """The share of chips with no group to decode, and with no row in a mini-batch."""
    shards, tensor = row_shards(model.mesh), model.mesh.shape["tensor"]
    blocks = work.groups * -(-work.group_size // work.pool(config.rollout.max_rows, shards).rows)
    calls = work.groups // config.algorithm.mini_batches * work.group_size * (1 if work.appends else work.turns)
    return {name: 1 - tensor * min(shards, units) / chips for name, units in (("decode", blocks), ("update", calls))}


def working_bytes(config: Config, model: Decoder, work: Workload, held: Arrays) -> dict[str, float]:
    """What each program needs beside the arrays that outlive it."""
    a, tensor, size = model.architecture, model.mesh.shape["tensor"], np.dtype(model.dtype).itemsize
    tokens, keys = row_length(config, work), 2 * a.kv_heads * a.head_width
    projections = 2 * a.mlp_width + 2 * a.heads * a.head_width + keys + 2 * a.width
    gathered = bytes_on_a_chip((held.copy["layers"][:2], held.copy["head"]))
    one_layer = gathered + 4 * tokens * (projections / tensor + 2 * a.width)
    stored = a.layers * tokens * size * (a.width + projections * (not model.remat)) / tensor
    pool = work.pool(config.rollout.max_rows, row_shards(model.mesh))
    logits = 4 * pool.blocks // row_shards(model.mesh) * pool.rows * a.vocabulary
    return {
        "rollout copy": bytes_on_a_chip(held.copy) + gathered,
        "prefill": one_layer + a.layers * tokens * keys * size / tensor,
        "decode": 4 * logits + bytes_on_a_chip(held.caches[:2]),
        "gradient": 2 * one_layer + stored + bytes_on_a_chip(held.state.trained) + 8 * a.vocabulary * a.width / tensor,
        "optimiser": 0,
    }
