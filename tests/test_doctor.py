import json
import subprocess
import sys

import jax
import pytest

from mmpo_jax import checkup, doctor
from mmpo_jax.backends.engine import engine
from mmpo_jax.checkup.trial import Trial
from mmpo_jax.experiment import sizing
from mmpo_jax.experiment.models import open_model
from mmpo_jax.process import compiling
from mmpo_jax.training.display import Display
from tests import tiny


def test_it_writes_its_checks_with_no_network_data_or_retrieval_library(tmp_path):
    absent = ["tensorflow_datasets", "bm25s", "rapidfuzz", "array_record"]
    flags = ["--config=hotpot:smoke", "--config.task.train_data=none.jsonl", f"--out={tmp_path / 'out.json'}"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from mmpo_jax.doctor import main; main({flags})"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    result = json.loads((tmp_path / "out.json").read_text())
    checks = {check["name"]: check for check in result["checks"]}
    assert result["ok"] and result["device"] == jax.devices()[0].device_kind and "checks passed" in printed
    assert checks["attention, dense, float32"]["gradient of k"] < 1e-5
    assert all(checks[name]["roofline_share"] > 0 for name in ("prefill", "decode", "update"))
    assert checks["memory"]["peak_bytes"] > 0 < checks["memory"]["planned_bytes"]


def test_wrong_drafting_is_found(monkeypatch):
    def forgetful(model, weights, caches, prompts, cursors, *, widths, **options):
        if widths[0].drafts:
            cursors = cursors._replace(shared_length=cursors.shared_length // 2)
        return decode(model, weights, caches, prompts, cursors, widths=widths, **options)

    config = tiny.smoke(rollout__draft_tokens=3)
    trial = Trial(open_model(config), sizing.training_workload(config))
    right = trial.drafting()
    assert right.ok and right.figures["decode_passes"] < 24
    decode = engine.decode
    monkeypatch.setattr(engine, "decode", forgetful)
    assert not trial.drafting().ok


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_sampler_and_a_crash_are_found_and_stop_no_other_check(dtype, monkeypatch):
    def forgetful(model, weights, caches, prompts, cursors, **options):
        halved = cursors._replace(shared_length=cursors.shared_length // 2)
        return decode(model, weights, caches, prompts, halved, **options)

    decode = engine.decode
    monkeypatch.setattr(engine, "decode", forgetful)
    monkeypatch.setattr(Trial, "prefill", lambda self: 1 / 0)
    monkeypatch.setattr(checkup.examining, "_attention_checks", lambda model: [])
    report = checkup.examine(tiny.smoke(model__dtype=dtype))
    assert [check.name for check in report.checks if not check.ok] == ["prefill", "sampler against trainer"]
    assert not report.as_json()["ok"] and "Do not train yet" in report.summary() and len(report.checks) == 5


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--out=no/such/folder.json", "folder that exists"),
        ("--config.model.attention=cudnn", "needs a GPU"),
        ("--config.learner.tensor=3", "does not divide"),
    ],
)
def test_mistakes(flag, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        doctor.main([flag])
    assert named in capsys.readouterr().err


@pytest.mark.parametrize("config", ["rmm", "romerl"])
def test_a_config_with_a_frozen_model_is_taken(config, monkeypatch):
    def stop(opened, work):
        raise StopIteration(work.call_tokens)

    monkeypatch.setattr(checkup.examining, "Trial", stop)
    with pytest.raises(StopIteration) as stopped:
        checkup.examine(tiny.smoke(config))
    assert stopped.value.value > 0


def test_the_progress_bar_says_what_is_being_compiled(capsys):
    @jax.jit
    def novel(x):
        return x + 1

    display = Display("f1", generated=False)
    with compiling.watch(display.compiling) as compiles:
        for _ in (bar := display.bar("mmpo", 0, 1)):
            novel(1)
    assert "mmpo, compiling novel" in capsys.readouterr().err and bar.desc == "mmpo"
    assert compiles.programs == ["novel"] and compiles.seconds > 0
