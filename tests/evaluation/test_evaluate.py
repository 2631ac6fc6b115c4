import dataclasses
import json
import shutil

import numpy as np
import pytest

from mmpo_jax import evaluate as command
from mmpo_jax import models
from mmpo_jax.agents import Overwrite
from mmpo_jax.backends.scripted import Script
from mmpo_jax.config import load_config
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation import evaluate, methods
from mmpo_jax.experiment.setup import prepare_heldout
from mmpo_jax.models.saving import save
from mmpo_jax.models.tokenizer import tiny_tokenizer
from mmpo_jax.reporting import tables
from mmpo_jax.rollout import Episode, Problem, Turn
from mmpo_jax.rollout.requests import GREEDY
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.runs import run_config
from mmpo_jax.runs.files import read_lines
from mmpo_jax.tasks import Reading
from mmpo_jax.tasks.interface import Evidence
from tests import tiny
from tests.models.test_decoder import EXPECTED, assert_stored_logits, edited


def test_a_run_gets_the_answers_of_its_last_evaluation_and_one_table_holds_several_runs(lab_run, tmp_path, capsys):
    runs = [str(shutil.copytree(lab_run, tmp_path / name)) for name in "ab"]
    command.main(["--workdir", *runs, "--config.eval.methods=agent"])
    [saved] = tmp_path.glob("a/evaluations/*/agent_2.jsonl")
    trained = read_lines(lab_run / "trajectories" / "eval_step_000002.jsonl")
    assert [(row["id"], row["answer"], row["last_turn"]) for row in read_lines(saved)] == [
        (row["id"], row["answer"], row["turns"][-1]) for row in trained
    ]
    shown = capsys.readouterr().out
    assert "Held-out em [95% interval], on GENERATED DATA" in shown and "| 4 documents, 36 tokens | Retained |" in shown
    assert all(f"| {run}: agent |" in shown for run in runs)


def test_an_interrupted_evaluation_resumes_to_the_same_results(lab_run, tmp_path, monkeypatch):
    config = run_config(lab_run, {"eval.methods": "best_of_n", "eval.lengths": "2"})
    scores = evaluate(config, tmp_path)
    assert [(score["method"], score["n"]) for score in scores] == [
        (name, 8) for name in methods.result_names("best_of_n")
    ]
    [path] = tmp_path.glob("*/best_of_n_2_x4.jsonl")
    whole, lines, played, play = read_lines(path), path.read_text().splitlines(keepends=True), [], methods.play
    path.write_text("".join(lines[:13]) + lines[13][:20])  # four questions, a row of the fifth, and a torn one
    monkeypatch.setattr(methods, "play", lambda *args: played.append(len(args[3])) or play(*args))
    assert evaluate(config, tmp_path) == scores == evaluate(config, tmp_path) and played == [4]
    assert [row["last_turn"]["memory"] for row in read_lines(path)] == [row["last_turn"]["memory"] for row in whole]
    config.agent.answer_prompt += "!"
    evaluate(config, tmp_path)
    assert played == [4, 8]


def test_the_picks_among_samples():
    samples = [
        ("x", 2.0, None),
        ("", 3.0, None),
        ("", 3.0, None),
        ("The Y", 1.0, None),
        ("y.", 0.5, None),
        ("", 0, "lost"),
    ]
    episodes = [Episode(None, turns=[Turn("", 0), Turn("", h)], answer=a, failure=f) for a, h, f in samples]
    assert (methods.majority(episodes).answer, methods.lowest_entropy(episodes).answer) == ("The Y", "y.")


@pytest.mark.parametrize(
    ("method", "fields", "seen"),
    [
        ("full_context", {}, "q=A b. C d.<"),
        ("no_memory", {}, "q=<"),
        ("gold_memory", {"evidence": (Evidence("", 2, 6),)}, "q=b. C<"),
        ("gold_memory", {"answers": ("d",)}, "q=C d.<"),
        ("gold_memory", {"answers": ("e",)}, "q=<"),
    ],
)
def test_the_baselines_see_everything_nothing_or_the_evidence(method, fields, seen, capsys):
    setup = prepare_heldout(tiny.smoke("lab"), probed=False)
    reading = Reading(id="", question="q", chunks=("A b. ", "C d."), **fields)
    [[episode]] = run_episodes(methods.adapt(setup, method).agent, [reading], Script("1", setup.codec, 99), GREEDY)
    [call] = episode.calls
    assert seen in setup.codec.decode(call.prompt)
    assert ("understates" in capsys.readouterr().err) == (method == "gold_memory" and seen == "q=<")


def test_a_text_that_does_not_fit_is_reported_as_failed_and_not_as_a_score(tmp_path, capsys):
    config = tiny.smoke("lab", model__context=60, eval__lengths=(2, 40), eval__methods=("full_context",))
    [[_, short, long, retained]] = tables.by_length(evaluate(config, tmp_path)).rows
    assert short.endswith("n=8") and (long, retained) == ("all 8 failed", "")
    assert "eval.yarn_factor" in capsys.readouterr().out


def test_yarn_for_the_full_context_gives_transformers_logits(tmp_path):
    rope = json.loads((EXPECTED / "qwen2_yarn" / "config.json").read_text())["rope_parameters"]
    plain = {"rope_parameters": None, "rope_theta": rope["rope_theta"], "max_position_embeddings": 64}
    model, params = models.load(edited(tmp_path, "qwen2_yarn", **plain))
    setup = prepare_heldout(tiny.smoke("lab", eval__yarn_factor=rope["factor"]), probed=False)
    setup = dataclasses.replace(setup, opened=dataclasses.replace(setup.opened, model=model))
    assert methods.adapt(setup, "agent").model == model
    stretched = methods.adapt(setup, "full_context")
    assert stretched.context == 256
    assert_stored_logits(stretched.model, params, "qwen2_yarn")


def test_the_share_retained_is_the_papers():
    row = {"model": "m", "method": "agent", "score": "sub_em", "headline": True, "tokens": 0, "generated_data": False}
    row |= {"low": None, "high": None, "n": 128, "failed": 0}
    scores = [row | {"length": 12800, "mean": 0.7891}, row | {"length": 50, "mean": 0.8238}]
    assert tables.by_length(scores).rows == [["agent", "0.824 n=128", "0.789 n=128", "95.8%"]]


def test_the_memagent_preset_follows_its_protocol_with_the_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "memagent").mkdir()
    prompts = {
        "memory_prompt": "{prompt}\r\n{memory} {chunk}\r\n",
        "answer_prompt": "{prompt} {memory}",
        "empty_memory": "-",
    }
    for name, text in prompts.items():
        (tmp_path / "memagent" / f"{name}.txt").write_bytes(text.encode("utf-16"))
    data = tmp_path / "dev.json"
    data.write_text(json.dumps([{"question": "Who?", "answers": ["Ann", "Bo"], "context": "Ann did."}]))
    decoder, variables = tiny.model()
    save(tmp_path / "model", decoder.architecture, variables, tiny_tokenizer())
    config = load_config("hotpot:memagent", {"model.name": "model", "task.eval_data": data, "task.documents": 1})
    setup = prepare_heldout(config, probed=False)  # nothing is fetched for training
    reading = setup.task.problem("eval", 0, np.random.default_rng(0))
    assert reading.answers == ("Ann",) and (config.eval.temperature, config.eval.top_p) == (0.7, 0.95)
    for reply, answer in {"The answer is Bo? No, the answer is **Ann**.": "Ann", "Ann": ""}.items():
        [[episode]] = run_episodes(Overwrite(config), [reading], Script(["m", reply], setup.codec, 9999), GREEDY)
        assert episode.answer == answer and "Who?\n- Document 1:\nAnn did.<" in setup.codec.decode(
            episode.calls[0].prompt
        )


def test_a_baseline_that_is_asked_for_is_refused_for_an_agent_that_cannot_play_it(tmp_path):
    own = {"agent__name": "tests.outside:appender", "task__name": "tests.outside:Counting"}
    config = tiny.smoke(eval__methods="agent,no_memory", **own)
    with pytest.raises(UserError, match=r"eval\.methods=agent"):
        evaluate(config, tmp_path)
    assert methods.batch_size(prepare_heldout(config, probed=False), "agent", Problem(id="", question="")) == 64


def test_a_length_that_cannot_be_built_is_not_reported(tmp_path, capsys):
    records = [{"question": "q", "answer": "a", "context": [f"{n} {i}" for i in range(4)]} for n in "xy"]
    (data := tmp_path / "data").write_text(json.dumps(records))
    config = tiny.smoke(task__eval_data=data, eval__lengths="1,2,4,6", eval__methods="no_memory")
    assert [row["length"] for row in evaluate(config, tmp_path) if row["headline"]] == [4, 6]
    assert "a length of 2 cannot be built" in capsys.readouterr().err
