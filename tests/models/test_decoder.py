import dataclasses
import json
import pathlib
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from mmpo_jax import models
from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.errors import UserError
from mmpo_jax.models.saving import save
from mmpo_jax.models.tokenizer import load_tokenizer, tiny_tokenizer
from mmpo_jax.rollout import user
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.requests import GREEDY, Request
from tests import tiny

EXPECTED = pathlib.Path(__file__).parent / "expected"
FAMILIES = ["llama2", "llama3", "llama_biased", "qwen2", "qwen2_yarn", "qwen3"]


def edited(tmp_path, name, **changes):
    folder = shutil.copytree(EXPECTED / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return folder


def assert_stored_logits(model, params, name, tolerance=1e-4):
    stored = np.load(EXPECTED / name / "logits.npz")
    np.testing.assert_allclose(jax.jit(model.apply)(params, stored["ids"]), stored["logits"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_equal_transformers(name):
    assert_stored_logits(*models.load(EXPECTED / name), name)


@pytest.mark.parametrize("name", ["llama3", "qwen2_yarn", "qwen3"])
def test_cached_decoding_equals_transformers(name):
    stored = np.load(EXPECTED / name / "logits.npz")
    engine = Engine(*models.load(EXPECTED / name), tiny.codec())
    records = engine.respond([Request(ids.astype(np.int32), 1) for ids in stored["ids"]], GREEDY)
    expected = jax.nn.log_softmax(stored["logits"][:, -1]).max(-1)
    np.testing.assert_allclose([record.logprobs[0] for record in records], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["llama2", "llama3", "qwen2", "qwen2_yarn"])
def test_the_older_rope_spelling_gives_the_same_logits(tmp_path, name):
    rope = json.loads((EXPECTED / name / "config.json").read_text())["rope_parameters"]
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    scaling = None if kind == "default" else {"type": kind, **rope}
    folder = edited(tmp_path, name, rope_parameters=None, rope_theta=theta, rope_scaling=scaling)
    assert_stored_logits(*models.load(folder), name)


@pytest.mark.slow
def test_real_smollm2_equals_transformers(optimised):
    name, stored = "HuggingFaceTB/SmolLM2-135M-Instruct", np.load(EXPECTED / "smollm2.npz")
    try:
        models.hub.locate(name, weights=True)
    except UserError:
        pytest.skip("the Hub cannot be reached")
    (model, params), codec = models.load(name), Codec(load_tokenizer(name))
    prompt = codec.encode([user("Which river flows through ", "Cairo, and into which sea?")])
    assert prompt.tolist() == stored["ids"][0].tolist()
    np.testing.assert_allclose(
        model.apply(params, prompt[None])[0][:, stored["columns"]], stored["logits"], atol=1e-3, rtol=0
    )
    [record] = Engine(model, params, codec).respond([Request(prompt, 12)], GREEDY)
    assert record.ids.tolist() == stored["greedy"].tolist()


def test_bfloat16_and_sharded_weights_stay_close():
    model, params = models.load(EXPECTED / "qwen2", "bfloat16")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"bfloat16"}
    assert_stored_logits(model, params, "qwen2", tolerance=0.3)
    model, params = models.load(EXPECTED / "qwen2", mesh=models.make_mesh(1, 2, 2))
    assert params["params"]["layers"]["up"].addressable_shards[0].data.shape == (2, 12, 8)
    assert_stored_logits(model, params, "qwen2")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
        ({"intermediate_size": 32}, "down_proj"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(UserError, match=named):
        models.load(edited(tmp_path, "qwen3", **changes))


def test_a_mesh_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(UserError, match=r"mesh\.tensor=4 .* key/value heads"):
        models.load(EXPECTED / "qwen3", mesh=models.make_mesh(1, 1, 4))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_saved_model_keeps_its_adapters_update_and_its_tie(tmp_path, name):
    model, params = models.load(EXPECTED / name)
    lora = jax.tree.map(
        lambda weight: weight + 0.1, models.init_lora(jax.random.key(0), model.architecture, 2, model.mesh)
    )
    save(tmp_path, model.architecture, {**params, "lora": lora}, tiny_tokenizer())
    reloaded, merged = models.load(tmp_path)
    assert reloaded.architecture == model.architecture
    theirs = [key for file in (EXPECTED / name).glob("*.safetensors") for key in safetensors.numpy.load_file(file)]
    assert sorted(safetensors.numpy.load_file(tmp_path / "model.safetensors")) == sorted(theirs)
    ids, apply = np.arange(20)[None], jax.jit(model.apply)
    np.testing.assert_allclose(apply(merged, ids), apply({**params, "lora": lora}, ids), atol=1e-4)
    assert np.abs(apply(merged, ids) - apply(params, ids)).max() > 0.1


@pytest.mark.slow
def test_init_gives_the_loaded_structure_and_remat_changes_no_gradient():
    (model, params), ids = tiny.model(), np.arange(9)[None]
    assert jax.tree.map(np.shape, model.init(jax.random.key(0), ids)) == jax.tree.map(np.shape, params)
    plain, recomputed = (
        jax.grad(lambda params, model=model: model.apply(params, ids).var())(params)
        for model in (model, dataclasses.replace(model, remat=True))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), plain, recomputed)
