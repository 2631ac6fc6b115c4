"""A run or a PEFT folder that is opened again is the model that was trained."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from mmpo_jax import models
from mmpo_jax.evaluation import ask, evaluate
from mmpo_jax.experiment.building import build
from mmpo_jax.experiment.models import Model, open_model
from mmpo_jax.models.saving import save
from mmpo_jax.models.tokenizer import tiny_tokenizer
from mmpo_jax.models.weights import PROJECTIONS, cast
from mmpo_jax.runs import checkpoints, model_config, run_config, trajectories
from mmpo_jax.runs.files import read_lines
from mmpo_jax.training import export, train, weights
from mmpo_jax.training.trainer import Trainer
from tests import tiny

IDS = np.arange(20)[None]
PROBLEMS = 16


def config_of(base, rank, **overrides):
    settings = {
        "model__name": base,
        "model__dtype": "bfloat16",
        "model__lora_rank": rank,
        "steps": 0,
        "warm_start__learning_rate": 1e-4,  # an update near the size of bfloat16's rounding
        "agent__memory_tokens": 16,
        "agent__answer_tokens": 16,
        "eval__problems": PROBLEMS,
        "eval__temperature": 1.0,
        "eval__lengths": "2",
        "eval__methods": "agent",
    }
    return tiny.smoke("lab", **settings | overrides)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """An untrained model in bfloat16. It seldom stops, so a reply has many tokens in which to differ."""
    model, variables = tiny.model()
    folder = tmp_path_factory.mktemp("base")
    save(folder, model.architecture, cast(variables, "bfloat16"), tiny_tokenizer())
    return folder


@pytest.fixture(scope="module")
def lora_run(base, tmp_path_factory):
    return train(config_of(base, 2), tmp_path_factory.mktemp("lora")).workdir


@pytest.fixture(scope="module")
def full_run(base, tmp_path_factory):
    return train(config_of(base, 0), tmp_path_factory.mktemp("full")).workdir


@pytest.fixture(scope="module")
def run_of_a_run(lora_run, tmp_path_factory):
    return train(config_of(lora_run, 3, seed=1), tmp_path_factory.mktemp("second")).workdir


@pytest.fixture(scope="module")
def peft_folder(lora_run, tmp_path_factory):
    return export(lora_run, tmp_path_factory.mktemp("peft") / "adapter", adapter=True)


def opened(name, **overrides):
    return open_model(model_config(name, overrides)).weights()


def stored(run, like):
    """The float32 arrays of the run's last checkpoint."""
    like = jax.tree.map(lambda array: array.astype("float32"), like)
    return checkpoints.restore(checkpoints.last(run), {"trained": like})["trained"]


def dtypes(tree):
    return {array.dtype.name for array in jax.tree.leaves(tree)}


def assert_same(ours, expected):
    assert jax.tree.map(lambda array: array.dtype, ours) == jax.tree.map(lambda array: array.dtype, expected)
    jax.tree.map(np.testing.assert_array_equal, ours, expected)


def update_of(lora, name):
    return np.asarray(lora[f"{name}_b"], np.float64) @ np.asarray(lora[f"{name}_a"], np.float64)


@pytest.mark.parametrize("name", ["lora_run", "full_run", "run_of_a_run"])
def test_evaluate_samples_what_trainings_own_evaluation_did(name, request, tmp_path):
    run = request.getfixturevalue(name)
    evaluate(run_config(run), tmp_path)
    [path] = tmp_path.glob("*/agent_2.jsonl")
    again = [(row["last_turn"]["memory"], row["answer"]) for row in read_lines(path)]
    saved = trajectories.read(run, f"eval_{checkpoints.last(run).name}")
    own = [(row["turns"][-1]["memory"], row["answer"]) for row in saved]
    assert len(set(own)) == PROBLEMS
    assert sum(ours == theirs for ours, theirs in zip(again, own, strict=True)) == PROBLEMS


def test_a_run_and_its_peft_folder_keep_float32_adapters_beside_the_base(base, lora_run, peft_folder):
    _, params = models.load(base, "bfloat16")
    variables = opened(lora_run)
    expected = params | stored(lora_run, {"lora": variables["lora"]})
    assert dtypes(expected["params"]) == {"bfloat16"} and dtypes(expected["lora"]) == {"float32"}
    assert_same(variables, expected)
    assert_same(opened(peft_folder), expected)
    assert_same(opened(peft_folder, **{"mesh.fsdp": 2, "mesh.tensor": 2}), expected)
    assert_same(models.load(peft_folder, "bfloat16")[1], expected)


def test_a_full_fine_tune_is_read_in_the_wanted_dtype_and_without_its_base(full_run, monkeypatch):
    monkeypatch.setattr(models.hub, "read_weights", lambda *_: pytest.fail("the base was read"))
    variables = opened(full_run)
    master = stored(full_run, variables)["params"]
    assert_same(variables["params"]["layers"]["up"], master["layers"]["up"].astype("bfloat16"))
    assert_same(variables["params"]["embed"], master["embed"].astype("bfloat16"))
    assert_same(variables["params"]["final_norm"], master["final_norm"])


def test_no_float32_copy_of_the_base_is_read(run_of_a_run, peft_folder, monkeypatch):
    read_weights = models.hub.read_weights
    asked = []

    def spy(name, model, dtype):
        asked.append(dtype)
        return read_weights(name, model, dtype)

    monkeypatch.setattr(models.hub, "read_weights", spy)
    opened(run_of_a_run)
    opened(peft_folder)
    assert asked == ["bfloat16", "bfloat16"]


@pytest.mark.parametrize("name", ["lora_run", "peft_folder"])
def test_new_adapters_start_from_the_model_that_the_earlier_ones_made(name, base, request):
    start = request.getfixturevalue(name)
    trainer = Trainer(build(config_of(start, 3)))
    model = models.Decoder(trainer.experiment.model.architecture, models.make_mesh())  # computes in float32
    apply = jax.jit(model.apply)
    expected = apply(opened(start), IDS)
    np.testing.assert_allclose(apply(trainer.learner.frozen | trainer.state.trained, IDS), expected, atol=1e-5)
    assert np.abs(apply(models.load(base)[1], IDS) - expected).max() > 1e-3


def test_a_full_fine_tune_starts_with_the_earlier_adapters_merged_in_float32(base, lora_run):
    trained = Trainer(build(config_of(lora_run, 0))).state.trained
    assert set(trained) == {"params"} and dtypes(trained) == {"float32"}
    change = trained["params"]["layers"]["up"] - models.load(base)[1]["params"]["layers"]["up"]
    np.testing.assert_allclose(change, update_of(opened(lora_run)["lora"], "up"), atol=2e-7)


def test_a_run_of_a_run_holds_both_updates_and_resumes(base, lora_run, run_of_a_run, tmp_path):
    model, params = models.load(base)
    own = stored(run_of_a_run, {"lora": models.init_lora(jax.random.key(0), model.architecture, 3, model.mesh)})
    earlier = opened(lora_run)
    _, merged = models.load(export(run_of_a_run, tmp_path / "merged"))
    for name in PROJECTIONS:
        change = merged["params"]["layers"][name] - params["params"]["layers"][name]
        np.testing.assert_allclose(change, update_of(earlier["lora"], name) + update_of(own["lora"], name), atol=2e-7)
    copy = shutil.copytree(run_of_a_run, tmp_path / "run")
    rows = train(config_of(lora_run, 3, seed=1, steps=1), copy).metrics
    assert [row["logprob_gap"] < 0.05 for row in rows if "logprob_gap" in row] == [True]


def test_a_merged_bfloat16_export_says_what_it_lost(base, lora_run, peft_folder, tmp_path, capsys):
    export(lora_run, tmp_path / "wide")
    assert capsys.readouterr().err == ""
    export(lora_run, tmp_path / "narrow", dtype="bfloat16")
    said = [int(number) for number in re.findall(r"(\d+)%", capsys.readouterr().err)]

    before = safetensors.numpy.load_file(base / "model.safetensors")
    after = safetensors.numpy.load_file(tmp_path / "narrow" / "model.safetensors")
    adapters = safetensors.numpy.load_file(peft_folder / "adapter_model.safetensors")
    updates, changes = [], []
    for key in before:
        if key.endswith("_proj.weight"):
            module = "base_model.model." + key.removesuffix(".weight")
            updates.append(adapters[f"{module}.lora_B.weight"] @ adapters[f"{module}.lora_A.weight"])
            changes.append(after[key].astype(np.float64) - before[key].astype(np.float64))
    update = np.concatenate(updates, axis=None)
    change = np.concatenate(changes, axis=None)
    [slope], *_ = np.linalg.lstsq(update[:, None], change)
    measured = [slope, np.mean(change == 0), np.linalg.norm(change - update) / np.linalg.norm(update)]
    np.testing.assert_allclose(said, 100 * np.array(measured), atol=0.51)
    assert slope < 0.9 and dtypes(after) == {"bfloat16"}


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_leaves_the_default_device_alone(lora_run, adapter, tmp_path, monkeypatch):
    """One CPU device stands for the host, and the default one for an accelerator."""
    host = jax.devices("cpu")[-1]
    monkeypatch.setattr("mmpo_jax.training.exporting._host_device", lambda: host)
    save_file = safetensors.numpy.save_file
    before = jax.live_arrays()
    used = set()

    def spy(*arguments):
        for array in jax.live_arrays():
            if not any(array is old for old in before):
                used.update(array.devices())
        save_file(*arguments)

    monkeypatch.setattr(safetensors.numpy, "save_file", spy)
    export(lora_run, tmp_path / "out", adapter=adapter)
    assert used == {host}


def with_mesh(run, folder, sizes):
    copy = shutil.copytree(run, folder / "run")
    record = json.loads((copy / "run.json").read_text())
    record["config"]["mesh"] = dict(zip(("data", "fsdp", "tensor"), sizes, strict=True))
    (copy / "run.json").write_text(json.dumps(record))
    return copy


def mesh_of(config):
    return config.mesh.data, config.mesh.fsdp, config.mesh.tensor


@pytest.mark.parametrize(
    ("trained_on", "devices", "expected"),
    [
        ((1, 1, 1), 8, (1, 1, 1)),
        ((1, 2, 2), 8, (1, 2, 2)),
        ((3, 1, 2), 8, (3, 1, 2)),
        ((1, -1, 2), 8, (1, 4, 2)),
        ((-1, 1, 2), 6, (3, 1, 2)),
        ((4, 16, 2), 8, (1, 4, 2)),
        ((1, -1, 2), 1, (1, 1, 1)),
        ((1, -1, 1), 6, (1, 2, 1)),  # 6 does not divide the width
        ((1, 1, -1), 8, (1, 1, 2)),  # nor 8 the key/value heads
    ],
)
def test_a_run_opens_on_as_much_of_its_mesh_as_fits(lab_run, trained_on, devices, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    assert mesh_of(run_config(with_mesh(lab_run, tmp_path, trained_on))) == expected


def test_a_sharded_run_opens_sharded_unless_another_mesh_is_asked_for(lab_run, tmp_path):
    run = with_mesh(lab_run, tmp_path, (1, 2, 2))
    matrix = opened(run)["params"]["layers"]["up"]
    assert matrix.addressable_shards[0].data.size == matrix.size // 4
    assert mesh_of(run_config(run, {"mesh.data": 2})) == mesh_of(model_config(run, {"mesh.data": 2})) == (2, 1, 1)
    document = tmp_path / "document.txt"
    document.write_text("aB cD E3 B7 fG H1 ")
    assert ask(run, document, "a?") == ask(lab_run, document, "a?")


def test_a_merged_float32_export_keeps_the_update_when_it_is_opened(base, lora_run, tmp_path):
    merged = opened(export(lora_run, tmp_path / "merged"))["params"]["layers"]["up"]
    change = np.float64(merged) - np.float64(models.load(base, "bfloat16")[1]["params"]["layers"]["up"])
    update = update_of(opened(lora_run)["lora"], "up")
    assert np.linalg.norm(change - update) < 0.01 * np.linalg.norm(update)


def test_results_of_the_merged_model_are_not_reused(lora_run, tmp_path, monkeypatch):
    config = run_config(lora_run)
    evaluate(config, tmp_path)
    describe = Model.describe
    monkeypatch.setattr(Model, "describe", lambda self: {k: v for k, v in describe(self).items() if k != "adapters"})
    evaluate(config, tmp_path)  # as a version that merged them recorded it
    assert len(list(tmp_path.glob("*/agent_2.jsonl"))) == 2


def test_a_run_from_before_automatic_importance_weights_goes_on_without_them(base, lora_run, tmp_path, monkeypatch):
    run = shutil.copytree(lora_run, tmp_path / "run")
    caps = []
    monkeypatch.setattr(
        "mmpo_jax.training.trainer.importance_cap", lambda *args: caps.append(weights.importance_cap(*args)) or 0
    )
    train(config_of(base, 2), run)
    record = json.loads((run / "run.json").read_text())
    del record["config"]["algorithm"]["auto_importance"]
    (run / "run.json").write_text(json.dumps(record))
    for asked in (True, False, True):
        train(config_of(base, 2, algorithm__auto_importance=asked), run)
    assert caps == [2, 0, 0, 0]
