import json

import jax
import numpy as np
import pytest
import safetensors.numpy

from mmpo_jax import export as command
from mmpo_jax import models
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation import ask
from mmpo_jax.experiment.models import open_model
from mmpo_jax.experiment.sources import run_base, run_variables
from mmpo_jax.runs import checkpoints, model_config
from mmpo_jax.training import export, train
from tests.tiny import smoke

IDS = np.arange(20)[None]


@pytest.fixture(scope="module")
def lora_run(lab_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    base = export(lab_run, folder / "base")
    return train(
        smoke("lab", model__name=base, model__lora_rank=2, steps=0, warm_start__learning_rate=0.05), folder / "run"
    ).workdir


def logits(name):
    policy = open_model(model_config(name))
    return jax.jit(policy.model.apply)(policy.weights(), IDS)


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_gives_the_runs_logits_memories_and_answer(lora_run, adapter, tmp_path):
    command.main([f"--workdir={lora_run}", f"--out={tmp_path / 'out'}", *["--adapter"] * adapter])
    base = run_base(lora_run)
    model = models.Decoder(base.architecture, models.make_mesh())
    expected = jax.jit(model.apply)(run_variables(checkpoints.last(lora_run), base, model), IDS)
    np.testing.assert_allclose(logits(tmp_path / "out"), expected, atol=1e-4)
    assert np.abs(logits(base.name) - expected).max() > 0.1
    (document := tmp_path / "document.txt").write_text("aB cD E3 B7 fG H1 ")
    said = {name: [] for name in (lora_run, tmp_path / "out")}
    for name, texts in said.items():
        texts.append(ask(name, document, "a?", on_memory=texts.append))
    assert said[lora_run] == said[tmp_path / "out"] and len(said[lora_run]) == 3


def test_an_adapters_scale_counts_and_what_would_be_ignored_is_refused(lora_run, tmp_path):
    out = export(lora_run, tmp_path / "out", adapter=True)
    expected, config = logits(out), json.loads((out / "adapter_config.json").read_text())
    tensors = safetensors.numpy.load_file(path := out / "adapter_model.safetensors")
    safetensors.numpy.save_file({key: w / 2 if "lora_A" in key else w for key, w in tensors.items()}, path)
    (out / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 4}))
    np.testing.assert_allclose(logits(out), expected, atol=1e-4)
    safetensors.numpy.save_file(tensors | {"base_model.model.lm_head.weight": np.zeros(1)}, path)
    with pytest.raises(UserError, match="lm_head"):
        logits(out)
    (out / "adapter_config.json").write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(UserError, match="use_dora"):
        logits(out)


def test_an_export_overwrites_nothing(lab_run, tmp_path):
    with pytest.raises(UserError, match="not an empty folder"):
        export(lab_run, lab_run)
    with pytest.raises(UserError, match="no adapter"):
        export(lab_run, tmp_path / "out", adapter=True)
    assert not list(tmp_path.iterdir())
