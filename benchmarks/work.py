"""Counts the slots that the engine prefills and reads in an RL step of the accelerator presets. Fails on a miss.

python -m benchmarks.work

The engine's own planner, packer and scheduler run, with stand-ins for the device's programs. Prompts are random
tokens at the preset's sizes. Memories are lognormal (median 300, sigma 0.6), and answers have about 40 tokens.
"""

import collections
import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from jax.sharding import AbstractMesh, AxisType

from mmpo_jax.agents.overwrite import DOCUMENT_TOKENS
from mmpo_jax.backends.engine import engine, prefill
from mmpo_jax.backends.engine.cursors import Cursors
from mmpo_jax.backends.engine.decode import Progress
from mmpo_jax.config import Config, load_config
from mmpo_jax.experiment import sizing
from mmpo_jax.experiment.models import make_model
from mmpo_jax.experiment.sources import architecture_of
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.kernels.cached import TILES
from mmpo_jax.models.sharding import AXES, mesh_sizes, row_shards
from mmpo_jax.models.tokenizer import tiny_tokenizer
from mmpo_jax.planning.hardware import read_topology
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.requests import Request, Sampling

TARGETS = {"hotpot:one_gpu": "h100:1", "hotpot:paper_7b": "v5e:8x8"}
GOALS = {"prefill slots for each token": 1.3, "cache slots read for each live one": 1.5}


class Counter:
    """Stands in for the device."""

    def __init__(self, shards: int, tile: int) -> None:
        self.shards, self.tile = shards, tile
        self.counts = collections.Counter[str]()

    def fill(self, model: Any, weights: Any, caches: Any, batch: prefill.Batch, *_: Any) -> Any:
        self.counts["prefill slots"] += batch.tokens.size
        self.counts["prefill tokens"] += int((batch.tokens > 0).sum())  # padding alone is 0
        return caches

    def reply_lengths(self, prompts: HostArray, at: Cursors) -> HostArray:
        """The last token of a prompt says how long its reply is to be."""
        return prompts[..., -1]

    def decode(
        self, model: Any, weights: Any, caches: Any, prompts: HostArray, at: Cursors, *, min_blocks: int, **_: Any
    ) -> Any:
        """No draft is right here, since the prompts are random."""
        length = self.reply_lengths(prompts, at)
        count, running = at.count.copy(), at.running.copy()
        while running.any(-1).reshape(self.shards, -1).sum(-1).max() >= min_blocks:
            live = np.concatenate([at.shared_length[running.any(-1)], (at.start + count + 1)[running]])
            self.counts["live slots"] += int(live.sum())
            self.counts["read slots"] += int((-(-live // self.tile) * self.tile).sum())
            self.counts["decode passes"] += 1
            self.counts["running rows"] += int(running.sum())
            self.counts["rows"] += running.size
            count += running
            running &= count < length
        return caches, at._replace(count=count, running=running), Progress(passes=0, width_index=0)


def rounds(config: Config, rng: np.random.Generator) -> Iterator[list[Request]]:
    """The requests of each round of a step. Each prompt ends with the length of its reply."""
    groups, size = config.algorithm.problems, config.algorithm.group_size
    written = np.zeros((groups, size), np.int32)
    chunk = config.task.chunk_tokens
    texts = rng.normal(DOCUMENT_TOKENS * config.task.documents, 70 * config.task.documents**0.5, groups)

    def tokens(count: float) -> HostArray:
        return rng.integers(2, 150_000, max(0, int(count)), np.int32)

    opening, closing = tokens(40), tokens(25)
    questions = [np.concatenate([opening, tokens(25)]) for _ in range(groups)]
    turns = np.ceil(texts / chunk)
    for turn in range(int(turns.max()) + 1):
        requests = []
        for group in np.flatnonzero(turn <= turns).tolist():
            text = tokens(min(chunk, texts[group] - turn * chunk))
            budget = config.agent.memory_tokens if len(text) else config.agent.answer_tokens
            for rollout in range(size):
                memory = tokens(written[group, rollout]) if turn else closing[:4]
                written[group, rollout] = np.clip(rng.lognormal(np.log(300 if len(text) else 40), 0.6), 1, budget)
                middle = [text, memory] if config.agent.layout == "shared" else [memory, text]
                prompt = np.concatenate([questions[group], *middle, closing, [written[group, rollout]]])
                requests.append(Request(prompt, budget, (group, rollout, turn), group))
        yield requests


@contextlib.contextmanager
def simulated(config: Config, topology: str, kind: type[Counter] = Counter) -> Iterator[tuple[engine.Engine, Any]]:
    """Training's engine on a topology, and the `kind` of counter that stands in for its devices."""
    chip, chips = read_topology(topology)
    mesh: Any = AbstractMesh(tuple(mesh_sizes(chips, **config.mesh)), AXES, (AxisType.Auto,) * len(AXES))
    model = make_model(config, architecture_of(config, config.model.name), mesh, compiled_for=chip.platform)
    # Of the GPU's two fused kernels, cuDNN reads the larger tiles.
    counter = kind(row_shards(mesh), TILES["cudnn" if chip.platform == "gpu" else "tpu"])
    stand_ins: Any = {"decode": counter.decode, "empty_cache": lambda *_: [], "engine_weights": lambda *_: {}}
    stand_ins["spread"] = lambda mesh, prompts: prompts
    with mock.patch.multiple(engine, **stand_ins), mock.patch.object(prefill, "fill", counter.fill):
        backend = engine.Engine(
            model,
            {},
            Codec(tiny_tokenizer()),
            max_rows=config.rollout.max_rows,
            row_tokens=config.learner.row_tokens,
            cache_bytes=sizing.cache_bytes(config, model, chip.memory, training=True),
            expected=sizing.training_workload(config),
        )
        yield backend, counter


def count(preset: str, topology: str, seed: int = 0) -> dict[str, float]:
    config = load_config(preset)
    with simulated(config, topology) as (backend, counter):
        for requests in rounds(config, np.random.default_rng(seed)):
            backend.respond(requests, Sampling())
    counts = counter.counts
    return {
        "prefill slots for each token": counts["prefill slots"] / counts["prefill tokens"],
        "cache slots read for each live one": counts["read slots"] / counts["live slots"],
        "decode passes": counts["decode passes"],
        "share of rows that are running": counts["running rows"] / counts["rows"],
    }


def main() -> None:
    missed = []
    for preset, topology in TARGETS.items():
        by_seed = [count(preset, topology, seed) for seed in range(3)]
        for name in by_seed[0]:
            values = [figures[name] for figures in by_seed]
            print(f"{preset} on {topology}, {name}: {np.mean(values):.4g} ({min(values):.4g} to {max(values):.4g})")
            if max(values) > GOALS.get(name, np.inf):
                missed.append(f"{preset} has more than {GOALS[name]} {name}")
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
