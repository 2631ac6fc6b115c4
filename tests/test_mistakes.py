"""A user's mistake exits with status 2 and names its cause, before anything compiles or is written."""

import json
import subprocess
import sys

import pytest

from mmpo_jax.config import load_config
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.building import build
from mmpo_jax.experiment.sources import open_source
from mmpo_jax.models.saving import save
from mmpo_jax.models.tokenizer import tiny_tokenizer
from mmpo_jax.runs.folder import claim
from mmpo_jax.runs.metrics import read_metrics
from mmpo_jax.runs.record import default_folder
from mmpo_jax.train import main
from mmpo_jax.training import loop
from tests.tiny import model, smoke


@pytest.fixture(autouse=True)
def in_a_folder_with_no_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "Trainer", lambda *args: pytest.fail("the mistake came through to the model"))


def write_questions(path, questions):
    path.write_text(json.dumps([{"question": q, "answer": "a", "context": [f"{q} 1", f"{q} 2"]} for q in questions]))
    return path


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--config.algorithm.grop_size=4", "Did you mean 'algorithm.group_size'"),
        ("--config.algorithm.group_size=1", "algorithm.group_size is 1"),
        ("--config.algorithm.name=mppo", "Did you mean 'mmpo'"),
        ("--config.algorithm.anchor=gaps", "Did you mean 'gap'"),
        ("--config.algorithm.mini_batches=3", "algorithm.mini_batches"),
        ("--config.steps=many", "whole number"),
        ("--config.steps", "has no value"),
        ("--config.rollout.temperature=nan", "rollout.temperature"),
        ("--config.task.train_data=absent.jsonl", "absent.jsonl"),
        ("--config.task.reward=sub_em", "single letter"),
        ("--config.task.reward=absent:function", "absent"),
        ("--config.task.reward=mmpo_jax.scoring:qa_scores", "takes (episode)"),
        ("--config.task.name=tests.outside:Counting", "overwrite agent reads chunks"),
        ("--config.task.name=tests.outside:Accurate", "named 'accuracy'"),
        ("--config.task.name=tests.outside:Stateful", "task's state"),
        ("--config.agent.name=tests.outside:bare_agent", "gave a generator"),
        ("--config.task.options.a.b=1", "no dot"),
        ("--config.task.headline=accuracy", "task.headline"),
        ("--config.task.documents=100000", "different documents"),
        ("--config.model.name=./absent/model/folder", "not a folder"),
        ("--config.model.name=.", "config.json"),
        ("--config.model.context=200", "do not fit"),
        ("--config.agent.memory_tokens=5000", "do not fit"),
        ("--config.agent.memory_prompt={chunk}", "{memory}"),
        ("--config.agent.memory_prompt=file:absent.txt", "agent.memory_prompt names a file"),
        ("--config.agent.answer_after=so", "agent.answer_prompt"),
        ("--config.eval.lengths=4,many", "eval.lengths"),
        ("--config.eval.methods=agent,no_memroy", "Did you mean 'no_memory'"),
        ("--config=hotpot:memagent", "memagent/"),
        ("--config.mesh.data=64", "mesh.data=64"),
        ("--config=hotpot:smok", "Did you mean 'smoke'"),
        ("--config=absent.py", "absent.py"),
    ],
)
def test_a_mistake_is_named(flag, named, capsys, tmp_path):
    with pytest.raises(SystemExit) as stop:
        main(["--config=hotpot:smoke", flag])
    assert stop.value.code == 2 and named in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_one_long_question_deep_in_the_data_is_found_at_the_start(tmp_path):
    data = write_questions(tmp_path / "qa.json", [*"abcdefghijklmnop", "long " * 2000, *"qrstuvwxyz"])
    with pytest.raises(UserError, match=r"Problem '16'.*do not fit"):
        build(smoke(task__train_data=data))


def test_one_long_document_deep_in_the_data_is_found_at_the_start(tmp_path):
    records = json.loads(write_questions(tmp_path / "qa.json", ["first", *"abcdefghijklmnopqrstuvwxyz"]).read_text())
    records[16]["context"] = ["long " * 2000]
    (tmp_path / "qa.json").write_text(json.dumps(records))
    with pytest.raises(UserError, match=r"Problem '16'.*do not fit"):
        build(smoke(task__train_data=tmp_path / "qa.json", task__documents=0, task__chunk_tokens=9000))


def test_data_with_no_documents_is_refused_with_its_columns(tmp_path):
    (tmp_path / "qa.json").write_text(json.dumps([{"question": q, "answer": "a", "passage": "b"} for q in "xy"]))
    with pytest.raises(UserError, match="other columns are: passage"):
        build(smoke(task__train_data=tmp_path / "qa.json"))


def test_an_error_in_the_users_module_is_placed(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("\nundefined")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"NameError.*broken\.py, line 2"):
        build(smoke(task__reward="broken:reward"))


def test_a_foreign_row_of_metrics_is_named(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"note": 1}\n')
    with pytest.raises(UserError, match="'note'"):
        read_metrics(tmp_path)


@pytest.mark.parametrize(
    ("file", "before", "after"),
    [("config.json", "10000.0", "20000.0"), ("chat_template.jinja", "m.role", "m.role | upper")],
)
def test_the_same_weights_with_other_settings_are_another_model(tmp_path, file, before, after):
    decoder, variables = model()
    save(tmp_path, decoder.architecture, variables, tiny_tokenizer())
    first = open_source(smoke(model__name=tmp_path)).fingerprint()
    assert open_source(smoke(model__name=tmp_path)).fingerprint() == first
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(before, after))
    assert open_source(smoke(model__name=tmp_path)).fingerprint() != first


def test_a_misspelt_key_in_a_config_file_is_named(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from mmpo_jax.config import defaults\ndef get_config():\n c = defaults()\n c.task.rewrd = 'em'\n return c"
    )
    with pytest.raises(UserError, match=r"Did you mean 'task\.reward'"):
        load_config("mine.py")


def test_flags_are_checked_before_jax_is_imported():
    code = "import sys; sys.modules['jax'] = None; from mmpo_jax.train import main; main()"
    command = [sys.executable, "-c", code, "--config=hotpot", "--config.sed=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (2, "error: The config has no key 'sed'. Did you mean 'seed'?\n")


@pytest.mark.parametrize("preset", ["default", "smoke", "small", "one_gpu", "paper_7b", "paper_14b"])
def test_only_the_default_preset_may_fall_back(preset):
    assert load_config(f"hotpot:{preset}").task.fallback == (preset == "default")


def test_resuming_a_different_run_is_refused_by_name(tmp_path):
    data = write_questions(tmp_path / "qa.json", "abcdefghijk")

    def record(**changes):
        return build(smoke(**{"task__train_data": data, **changes})).record()

    first = record()
    for same in (first, record(steps=50, checkpoint_every=7, mesh__fsdp=2)):
        with claim(tmp_path / "run", same):
            assert default_folder(same) == default_folder(first)
    changed = {
        "algorithm.name was 'mmpo'": record(algorithm__name="grpo"),
        "model.tiny.layers": record(model__tiny__layers=3),
    }
    write_questions(data, "abcdefghijZ"[::-1])
    for named, other in (changed | {"task.train_data was": record()}).items():
        assert default_folder(other) != default_folder(first)
        with pytest.raises(UserError, match=named), claim(tmp_path / "run", other):
            pass


def test_a_folder_with_someone_elses_files_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        loop.train(smoke(), tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"
