import json

import jax
import numpy as np
import pytest
import scipy.stats

from mmpo_jax import models
from mmpo_jax.backends.engine import engine as engine_module
from mmpo_jax.backends.engine.blocks import bucket, plan
from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.backends.engine.sampling import sample
from mmpo_jax.models.saving import save
from mmpo_jax.models.tokenizer import load_tokenizer, tiny_tokenizer
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.requests import GREEDY, Request, Sampling
from tests import tiny

STOP_IDS = range(0, 264, 12)


def requests(seed=0, groups=(3, 1, 4, 2)):
    rng, made = np.random.default_rng(seed), []
    for group, size in enumerate(groups):
        prefix = rng.integers(256, size=rng.integers(1, 100))
        for rollout in range(size):
            prompt = np.concatenate([prefix, rng.integers(256, size=rng.integers(0, 20))]).astype(np.int32)
            made.append(Request(prompt, int(rng.integers(1, 30)), (seed, group, rollout), group))
    return made


def ids_of(records):
    return [record.ids.tolist() for record in records]


@pytest.mark.parametrize("lora", [False, True])
def test_logprobs_are_tempered_untruncated_and_those_of_each_call_alone(lora):
    engine = tiny.engine(STOP_IDS, lora=lora)
    for record in engine.respond(requests(), Sampling(0.7, top_p=0.9, top_k=40)):
        plain = np.asarray(tiny.plain_logprobs(*tiny.model(lora=lora), record.prompt, record.ids, 0.7))
        np.testing.assert_allclose(record.logprobs, plain[np.arange(len(plain)), record.ids], atol=1e-4)
        assert record.entropy == pytest.approx(scipy.stats.entropy(np.exp(plain), axis=-1).mean(), abs=1e-4)


def test_every_stop_id_ends_a_reply_and_is_kept_for_training():
    asked = requests(1, (4, 4, 4, 4))
    records = tiny.engine(STOP_IDS).respond(asked, Sampling())
    for request, record in zip(asked, records, strict=True):
        assert not set(record.ids[:-1]) & set(STOP_IDS)
        assert record.reply.truncated == (record.ids[-1] not in STOP_IDS)
        assert len(record.ids) == (request.max_tokens if record.reply.truncated else len(record.reply.ids) + 1)
    assert len({record.ids[-1] for record in records if not record.reply.truncated}) > 1


def test_a_reply_depends_on_its_seed_and_not_on_the_batching():
    asked = requests()
    together = ids_of(tiny.engine(STOP_IDS).respond(asked, Sampling()))
    refilled = tiny.engine(STOP_IDS, max_rows=4, row_tokens=64).respond(asked[::-1], Sampling())
    assert ids_of(refilled)[::-1] == together
    reseeded = [Request(asked[0].prompt, 20, (seed,), 0) for seed in range(4)]
    replies = ids_of(tiny.engine(()).respond(reseeded, Sampling()))
    assert len(set(map(tuple, replies))) == 4


def test_each_token_gets_a_fresh_draw():
    [record] = tiny.engine(()).respond([Request(np.arange(5, dtype=np.int32), 40, (0,))], Sampling(100.0))
    assert np.std(record.ids) > 40


def test_the_models_generation_defaults_do_not_reach_the_sampler(tmp_path):
    decoder, variables = tiny.model()
    save(tmp_path, decoder.architecture, variables, tiny_tokenizer())
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 1, "temperature": 0.01, "do_sample": False}))
    loaded = Engine(*models.load(tmp_path), Codec(load_tokenizer(str(tmp_path))))
    sampled = ids_of(loaded.respond(requests(), Sampling()))
    assert sampled == ids_of(tiny.engine().respond(requests(), Sampling()))
    assert sampled != ids_of(loaded.respond(requests(), GREEDY))


def test_a_stop_string_ends_the_reply_at_the_token_that_completes_it():
    engine, prompt = tiny.engine(()), np.arange(9, dtype=np.int32)
    [whole] = engine.respond([Request(prompt, 60, (3,))], Sampling())
    pieces = [engine.codec.decode(whole.ids[end - 2 : end]) for end in range(61)]
    end = next(end for end in range(20, 60) if pieces[end].isascii() and len(pieces[end]) == 2)
    cut, other = engine.respond(
        [Request(prompt, 60, (3,), stop=["never", pieces[end]]), Request(prompt, 60, (3,))], Sampling()
    )
    assert cut.ids.tolist() == whole.ids[:end].tolist() and len(cut.logprobs) == end
    assert cut.reply.text.endswith(pieces[end]) and not cut.reply.truncated
    assert other.ids.tolist() == whole.ids.tolist()


def test_closed_choices_follow_the_probability_of_the_whole_reply():
    engine, prompt, choices = tiny.engine(), np.arange(20, dtype=np.int32), ["ab", "ac", "xy", "abc"]
    replies = [engine.codec.encode_reply(choice) for choice in choices]
    totals = [tiny.plain_logprobs(*tiny.model(), prompt, ids)[np.arange(len(ids)), ids].sum() for ids in replies]
    best, free = engine.respond([Request(prompt, 1, choices=choices), Request(prompt, 3)], GREEDY)
    assert (best.reply.text, best.trained, free.trained) == (choices[np.argmax(totals)], False, True)
    assert best.logprobs.sum() == pytest.approx(float(max(totals)), abs=1e-4)
    drawn = engine.respond([Request(prompt, 1, (seed,), choices=choices) for seed in range(400)], Sampling())
    shares = [np.mean([record.reply.text == choice for record in drawn]) for choice in choices]
    np.testing.assert_allclose(shares, jax.nn.softmax(np.array(totals)), atol=0.08)


@pytest.mark.parametrize(
    ("top_p", "top_k", "kept"),
    [(1.0, 0, [5, 3, 1.5, 0.5]), (0.75, 0, [5, 3, 0, 0]), (1.0, 3, [5, 3, 1.5, 0]), (0.6, 2, [5, 0, 0, 0])],
)
def test_draws_follow_the_truncated_distribution(top_p, top_k, kept):
    tokens, logits = [299, 0, 130, 131], np.full(300, -1e4, np.float32)
    logits[tokens] = np.log([0.5, 0.3, 0.15, 0.05])
    uniform = np.random.default_rng(0).random((20_000, 2), np.float32)
    uniform[:2] = [[0], [1 - 2**-24]]
    drawn, _, _ = sample(np.tile(logits, (len(uniform), 1)), uniform, np.float32(1), top_p, top_k)
    counts = np.bincount(drawn, minlength=300)[tokens]
    assert counts[np.nonzero(kept)].sum() == len(uniform)
    np.testing.assert_allclose(counts / len(uniform), np.divide(kept, sum(kept)), atol=0.01)


def test_a_groups_prefix_is_stored_once_and_shapes_are_few():
    prefix = np.arange(1000, dtype=np.int32)
    blocks, shape = plan([Request(np.append(prefix, [row, 0]), 50, group=0) for row in range(16)], 64, shards=1)
    assert ([block.shared for block in blocks], shape) == ([1000], (1, 16, 1024, 64, 64))
    rungs = {size: bucket(size, 128, steps=4) for size in range(1, 40_000)}
    assert len(set(rungs.values())) < 32 and all(
        size <= rung <= max(1.25 * size, size + 127) for size, rung in rungs.items()
    )


def test_the_cache_is_updated_in_place_and_finished_blocks_give_way(monkeypatch):
    seen = []

    def spy(model, weights, caches, prompts, cursors, **options):
        result = decode(model, weights, caches, prompts, cursors, **options)
        seen.append((caches[0].own_keys.is_deleted(), int(cursors.running.sum())))
        return result

    decode = engine_module.decode
    monkeypatch.setattr(engine_module, "decode", spy)
    tiny.engine((), max_rows=2).respond([Request(np.arange(4, dtype=np.int32), n) for n in (30, 3, 3, 3)], Sampling())
    assert seen == [(True, 2)] * 3


@pytest.mark.slow
def test_a_mesh_gives_one_devices_greedy_tokens():
    expected = ids_of(tiny.engine(STOP_IDS).respond(requests(), GREEDY))
    assert ids_of(tiny.engine(STOP_IDS, mesh=(1, 2, 2)).respond(requests(), GREEDY)) == expected
    assert len({token for ids in expected for token in ids}) > 10
