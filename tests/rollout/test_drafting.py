"""Drafting may change how many passes a reply takes, and nothing else."""

import dataclasses

import jax
import numpy as np
import pytest

from mmpo_jax.backends.engine import drafting
from mmpo_jax.backends.engine import engine as engine_module
from mmpo_jax.backends.engine.blocks import PoolShape, Workload
from mmpo_jax.backends.engine.drafting import NO_TOKEN, Width
from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.models import Decoder
from mmpo_jax.models.known import KNOWN
from mmpo_jax.process import compiling
from mmpo_jax.rollout.requests import GREEDY, Request, Sampling
from mmpo_jax.runs.files import read_lines
from mmpo_jax.training import train
from tests import tiny
from tests.training.test_train import training_rows, untimed

STOP_IDS = range(5, 264, 50)
POOL = Workload(groups=2, group_size=3, turns=1, shared=100, own=100, reply=40)  # one shape, so few programs
SAMPLINGS = [GREEDY, Sampling(0.1), Sampling(1.0)]


def engine(draft_tokens, mesh=(1, 1, 1), pool=POOL, **options):
    model, variables = tiny.model(mesh, **options)
    # With weaker layers the model often repeats itself, so some drafts are right and some wrong.
    layers = jax.tree.map(lambda w: 0.4 * w if w.ndim == 3 else w, variables["params"]["layers"])
    variables = {"params": variables["params"] | {"layers": layers}}
    return Engine(model, variables, tiny.codec(STOP_IDS), max_rows=6, expected=pool, draft_tokens=draft_tokens)


def requests(seed):
    """More groups than the pool holds, with uneven budgets, and prompts of one token upwards that repeat themselves."""
    rng = np.random.default_rng(seed)
    made = []
    for group in range(5):
        prefix = rng.integers(65, 70, size=rng.integers(0, 100))
        for rollout in range(rng.integers(1, 4)):
            prompt = np.concatenate([prefix, rng.integers(256, size=rng.integers(1, 20))]).astype(np.int32)
            made.append(Request(prompt, int(rng.integers(1, 41)), (seed, group, rollout), group))
    return made


def with_stop_strings(asked, records, codec):
    """Every other request gets a stop string from late in its own reply."""
    stops = [codec.decode(record.ids[-4:-2]) for record in records]
    return [
        dataclasses.replace(request, stop=[stop]) if number % 2 and stop and stop.isascii() else request
        for number, (request, stop) in enumerate(zip(asked, stops, strict=True))
    ]


def assert_same(records, expected):
    for record, right in zip(records, expected, strict=True):
        assert (record.ids.tolist(), record.reply) == (right.ids.tolist(), right.reply)
        np.testing.assert_allclose(record.logprobs, right.logprobs, atol=1e-3)
        assert record.entropy == pytest.approx(right.entropy, abs=1e-3)


def compare(drafted, samplings=SAMPLINGS, seeds=range(2)):
    """Returns the drafted engine's passes over the plain one's."""
    plain = engine(0)
    for seed in seeds:
        for sampling in samplings:
            asked = requests(seed)
            expected = plain.respond(asked, sampling)
            assert_same(drafted.respond(asked, sampling), expected)
            asked = with_stop_strings(asked, expected, plain.codec)
            expected = plain.respond(asked, sampling)
            assert_same(drafted.respond(asked, sampling), expected)
            # The next turn reads the cache that this one left, where rejected drafts lie too.
            asked = [
                Request(
                    np.concatenate([r.prompt, r.ids, [7]]).astype(np.int32), 8, (*q.seed, 1), q.group, extends=q.seed
                )
                for q, r in zip(asked, expected, strict=True)
            ]
            assert_same(drafted.respond(asked, sampling), plain.respond(asked, sampling))
    return drafted.decode_passes / plain.decode_passes


@pytest.mark.parametrize("attention", ["portable", "dense"])
def test_drafted_replies_are_those_of_plain_decoding_in_fewer_passes(attention):
    assert compare(engine(3, attention=attention)) < 0.8


def test_also_with_top_p_and_top_k():
    assert compare(engine(3), [Sampling(0.05, top_p=0.6, top_k=5)]) < 0.8


@pytest.mark.parametrize("mesh", [(1, 1, 1), pytest.param((2, 2, 2), marks=pytest.mark.slow)])
def test_also_when_the_width_changes_in_mid_reply(mesh, monkeypatch):
    taken = set()

    def spy(*arguments, width_index, **options):
        result = decode(*arguments, width_index=width_index, **options)
        if result[2].passes:
            taken.add(width_index)
        return result

    def widths(model, shape, draft_tokens):
        return (Width(6, 0), Width(4, 3), Width(16, 7)) if draft_tokens else (Width(6, 0),)

    decode = engine_module.decode
    monkeypatch.setattr(drafting, "widths", widths)
    drafted = engine(drafting.AUTO, mesh, dataclasses.replace(POOL, groups=2 * mesh[0] * mesh[1]))
    monkeypatch.setattr(engine_module, "decode", lambda *a, **o: (spy if len(o["widths"]) > 1 else decode)(*a, **o))
    compare(drafted, seeds=[0])
    assert taken == {0, 1, 2}


def test_every_width_is_compiled_ahead(monkeypatch):
    monkeypatch.setattr(drafting, "widths", lambda *_: (Width(6, 0), Width(24, 3)))
    jax.clear_caches()
    drafted = engine(drafting.AUTO)
    drafted.respond([Request(np.arange(9, dtype=np.int32), 1)], GREEDY)
    with compiling.watch() as ahead:
        drafted.compile_decode()
    with compiling.watch() as later:
        drafted.respond(requests(0), GREEDY)
    assert (ahead.programs.count("decode"), later.programs.count("decode")) == (1, 0)


def plain_proposal(context, drafts):
    def match(end):
        pairs = zip(context[end::-1], context[::-1], strict=False)
        return min(8, next((back for back, (a, b) in enumerate(pairs) if a != b), end + 1))

    length, end = max(((match(end), end) for end in range(len(context) - 1)), default=(0, 0))
    extended = list(context)
    for ahead in range(drafts if length else 0):
        extended.append(extended[end + 1 + ahead])
    return extended[len(context) :]


def test_a_draft_follows_the_longest_and_then_the_latest_match():
    rng = np.random.default_rng(0)
    for _ in range(60):
        context = rng.integers(rng.integers(2, 9), size=rng.integers(1, 30)).tolist()
        room = int(rng.integers(0, 8))
        padded = np.array([NO_TOKEN] * (30 - len(context)) + context + rng.integers(3, size=10).tolist(), np.int32)
        tokens, chance = drafting.propose(padded, np.int32(30), np.int32(room), drafts=5)
        assert tokens[chance > 0].tolist() == [context[-1], *plain_proposal(context, 5)][:room]


def test_lanes_of_stopped_rows_go_to_the_likeliest_drafts_of_any_block():
    chance = np.zeros((2, 2, 4), np.float32)
    chance[0, 1] = 1, 0.9, 0.8, 0.2
    chance[1, 0] = 1, 0.1, 0.05, 0.01
    lanes = drafting.assign_lanes(chance, Width(4, 3))
    assert sorted(zip(lanes.row.tolist(), lanes.offset.tolist(), strict=True)) == [(1, 0), (1, 1), (1, 2), (2, 0)]


def chosen_width(platform, rows, running, right):
    model = Decoder(KNOWN["Qwen/Qwen2.5-0.5B-Instruct"], tiny.model()[0].mesh, "bfloat16", compiled_for=platform)
    widths = drafting.widths(model, PoolShape(1, rows, 128, 128, 64), drafting.AUTO)
    chance = np.zeros((1, rows, 8), np.float32)
    chance[0, :running] = right ** np.arange(8)
    return widths[drafting.fastest(drafting.speeds(chance, widths, drafting.pass_cost(model)), 0)]


@pytest.mark.parametrize(
    ("platform", "rows", "running", "right", "expected"),
    [
        ("cpu", 1, 1, 0.1, Width(1, 0)),
        ("cpu", 1, 1, 0.9, Width(8, 7)),
        ("cpu", 64, 64, 0.9, Width(64, 0)),
        ("cpu", 64, 2, 0.0, Width(8, 7)),
        ("gpu", 64, 64, 0.0, Width(64, 0)),
        ("gpu", 64, 64, 0.9, Width(128, 7)),
        ("gpu", 128, 128, 0.9, Width(128, 0)),
    ],
)
def test_the_default_drafts_only_where_it_pays(platform, rows, running, right, expected):
    assert chosen_width(platform, rows, running, right) == expected


def test_equal_greedy_requests_take_one_row():
    prompt = np.arange(30, dtype=np.int32)
    asked = [Request(prompt, 10, (seed,), seed) for seed in range(12)] + [Request(prompt, 4), Request(prompt[1:], 10)]
    together = tiny.engine((), max_rows=4, draft_tokens=0)
    records = together.respond(asked, GREEDY)
    assert together.decode_passes == 10
    assert_same(records[-3:], [together.respond([request], GREEDY)[0] for request in asked[-3:]])
    assert_same(records[:12], records[:1] * 12)


@pytest.mark.slow
def test_a_run_that_drafts_resumes_exactly_and_samples_what_a_plain_run_does(tmp_path):
    def run(name, steps, draft_tokens):
        config = tiny.smoke(steps=steps, rollout__draft_tokens=draft_tokens, rollout__temperature=0.1)
        rows = untimed(training_rows(train(config, tmp_path / name)))
        saved = [read_lines(path) for path in sorted((tmp_path / name).glob("trajectories/step_*"))]
        return rows, [call["ids"] for episodes in saved for episode in episodes for call in episode["calls"]]

    whole_rows, whole_ids = run("whole", 3, 3)
    run("parts", 1, 3)
    assert run("parts", 3, 3) == (whole_rows, whole_ids)
    run("changed", 1, 3)
    assert run("changed", 3, 0)[1] == whole_ids
    plain_rows, plain_ids = run("plain", 3, 0)
    assert plain_ids == whole_ids and whole_ids
    assert sum(row["decode_passes"] for row in whole_rows) < sum(row["decode_passes"] for row in plain_rows)
