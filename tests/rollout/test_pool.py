"""The pool's size and shapes, and the weights that the engine reads."""

import jax
import numpy as np
import pytest

from benchmarks import work
from mmpo_jax.backends.engine import sampling
from mmpo_jax.backends.engine.blocks import Workload, plan, row_rung, row_rungs
from mmpo_jax.backends.engine.cache import slot_bytes
from mmpo_jax.config import load_config
from mmpo_jax.experiment.building import build
from mmpo_jax.experiment.models import open_model
from mmpo_jax.process import compiling, memory
from mmpo_jax.rollout.requests import Request, Sampling
from mmpo_jax.training.trainer import Trainer
from tests import tiny
from tests.rollout.test_engine import STOP_IDS, ids_of, requests

EXPECTED = Workload(groups=4, group_size=4, turns=1, shared=100, own=20, reply=30)


def test_every_round_within_the_expected_one_gets_one_pool():
    rounds = [requests(seed, groups) for seed in range(5) for groups in [(1,), (3, 1, 4, 2), (9, 9, 9, 9, 9)]]
    assert {plan(asked, 64, 1, expected=EXPECTED)[1] for asked in rounds} == {EXPECTED.pool(64, 1)}
    _, longer = plan([Request(np.arange(700, dtype=np.int32), 500)], 64, 1, expected=EXPECTED)
    assert longer.shared >= 699 and longer.own >= 500 <= longer.reply


@pytest.mark.parametrize("expected", [None, EXPECTED])
@pytest.mark.parametrize("slots", [500, 1400])
def test_the_cache_keeps_within_its_memory_and_gives_the_same_replies(slots, expected):
    most = slots * slot_bytes(tiny.model()[0])
    engine = tiny.engine(STOP_IDS, cache_bytes=most, expected=expected)
    replies = ids_of(engine.respond(requests(), Sampling()))
    assert most / 4 < sum(array.nbytes for array in jax.tree.leaves(engine._pool.caches)) <= most
    assert replies == ids_of(tiny.engine(STOP_IDS).respond(requests(), Sampling()))


def test_a_cpu_decodes_fewer_calls_at_once_than_would_exhaust_the_machine(monkeypatch):
    config = load_config("lookup:smoke")
    config.mesh.update(data=1)
    long_episodes = Workload(groups=64, group_size=1, turns=10, shared=256, own=10_000, reply=96, appends=True)
    model = open_model(config)
    unbounded = long_episodes.slots(64, 1) * slot_bytes(model.model)
    monkeypatch.setattr(memory, "machine_bytes", lambda: unbounded)
    engine = model.engine(expected=long_episodes)
    two_caches = 2 * long_episodes.slots(engine.max_rows, 1, engine.max_slots) * slot_bytes(model.model)
    assert unbounded / 4 < two_caches < unbounded


@pytest.mark.parametrize(("row_tokens", "longest"), [(64, 0), (1000, 0), (1024, 3000), (16384, 7304)])
def test_every_length_has_a_listed_shape_bucket(row_tokens, longest):
    rungs = {row_rung(length, row_tokens) for length in range(1, max(row_tokens, longest) + 1)}
    assert sorted(rungs) == row_rungs(row_tokens, longest) and len(row_rungs(row_tokens)) <= 8


@pytest.mark.parametrize(("top_p", "top_k"), [(0.9, 0), (0.3, 0), (1e-6, 0), (1.0, 7), (0.8, 40), (1.0, 9999)])
def test_truncation_keeps_what_a_sort_would_and_sorts_nothing(top_p, top_k):
    logits = 3 * np.random.default_rng(0).normal(size=(20, 500))
    weights = np.float32(np.exp(logits - logits.max(-1, keepdims=True)))
    best = -np.sort(-np.float64(weights))[:, : top_k or None]
    counts = (best.cumsum(-1) - best < top_p * best.sum(-1, keepdims=True)).sum(-1)
    truncate = jax.jit(lambda weights: sampling._truncate(weights, top_p, top_k))
    np.testing.assert_array_equal(truncate(weights) > 0, weights >= best[np.arange(20), counts - 1, None])
    assert not {"sort", "top_k"} & set(truncate.lower(weights).as_text().replace(".", " ").replace("(", " ").split())


def test_a_frozen_base_exists_once_in_both_phases():
    def matrices():
        """The elements of all live arrays that are the MLP's first matrices, of one layer or stacked."""
        return sum(array.size for array in jax.live_arrays() if array.shape[-2:] == (3 * 40, 40))

    trainer = Trainer(build(tiny.smoke(model__dtype="bfloat16", model__lora_rank=2, model__tiny__width=40)))
    once = matrices()
    engine = trainer.engine()
    assert matrices() == once == 2 * 2 * 120 * 40
    del engine
    trainer.warm_step(1)
    assert matrices() == once


@pytest.mark.parametrize(
    "config", ["hotpot", pytest.param("lab", marks=pytest.mark.slow), pytest.param("lookup", marks=pytest.mark.slow)]
)
def test_nothing_compiles_after_the_fifth_step_however_lengths_vary(config):
    jax.clear_caches()  # or earlier tests' programs may crowd the process, which then drops these too
    trainer = Trainer(build(tiny.smoke(config, learner__row_tokens=512, algorithm__kl=0.0)))
    assert trainer.rl_step(5)[0]["seconds/compile"] > 0
    rows = []
    with compiling.watch() as compiles:
        for step in range(6, 12):
            rows.append(trainer.rl_step(step)[0])
    assert compiles.programs == [] and {row["seconds/compile"] for row in rows} == {0}
    assert len({row["tokens_folded"] for row in rows}) > 1


def test_a_pod_prefills_evenly_and_reads_little_dead_cache():
    counted = work.count("hotpot:paper_7b", "v5e:8x8")
    assert all(1 <= counted[name] <= most for name, most in work.GOALS.items())
