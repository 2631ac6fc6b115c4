"""Whole runs with a frozen model, which a mock server plays."""

import json
import re

import numpy as np
import pytest

from mmpo_jax import evaluate
from mmpo_jax.banks import Bank
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation import ask, probe, report
from mmpo_jax.methods.rmm.citations import citation_metrics
from mmpo_jax.runs import trajectories
from mmpo_jax.scoring.overlap import open_overlaps
from mmpo_jax.tasks.conversations import split_questions
from mmpo_jax.training import Trainer, sweep, train
from tests.served import prompt_of, serve
from tests.tiny import smoke


def respond(body):
    prompt = prompt_of(body)
    if "List what is worth" in prompt:
        return prompt.splitlines()[0].removeprefix("1. user: ") + " [1]"
    if "Which memories" in prompt or "Grade one" in prompt:
        return "1" if "Which" in prompt else "yes"
    # It can count, but only once it has been shown a lesson.
    asked = re.findall(r"How many (\w+) have (\w+) above (\d+)", prompt.partition("Your task now")[2])
    return "SELECT COUNT(*) FROM {} WHERE {} > {}".format(*asked[0]) if asked else "unknown"


def served(name, server, **overrides):
    sizes = {"agent__memory_tokens": 64, "agent__observation_tokens": 200, "endpoint__retries": 0}
    return smoke(name, endpoint__url=server.url, **sizes | overrides)


def contents(folder):
    with Bank(folder / "bank.sqlite", None) as bank:
        users = map(bank.of, sorted(bank.users()))
        return [(user.export(), user.state("reranker/weights"), user.state("experience")) for user in users]


@pytest.mark.parametrize("name", ["rmm", "romerl"])
def test_a_run_that_is_stopped_in_every_batch_ends_as_an_unbroken_one(name, tmp_path, monkeypatch):
    monkeypatch.setattr("mmpo_jax.reporting.page.report", lambda runs: None)
    with serve(respond) as server:
        config = served(name, server, eval__methods=(name, "rag"), eval__every=1)
        whole, stops = train(config, tmp_path / "whole"), 0
        calls, set_state = len(server.bodies), Bank.set_state

        def dying(bank, key, value):
            set_state(bank, key, value)
            if isinstance(value, dict) and "rows" in value and (key, value["step"]) not in seen:
                seen.add((key, value["step"]))
                raise KeyboardInterrupt

        seen = set()
        monkeypatch.setattr(Bank, "set_state", dying)
        for stops in range(30):  # noqa: B007
            try:
                broken = train(config, tmp_path / "broken")
                break
            except KeyboardInterrupt:
                pass
        assert stops >= 7 and len(server.bodies) == 3 * calls  # each batch was played twice, and kept once
        assert broken.metrics == whole.metrics == train(config, tmp_path / "whole").metrics
        assert len(server.bodies) == 3 * calls
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


def test_lessons_reach_the_prompt_and_the_epochs_are_logged(tmp_path):
    with serve(respond) as server:
        rows = {(row["method"], row["step"]): row for row in train(served("romerl", server), tmp_path).metrics}
    assert (
        rows["no_memory", 2]["success"] == 0 < rows["romerl", 2]["success"] <= rows["romerl", 2]["cumulative_success"]
    )
    assert rows["memrl", 2]["store_size"] == 16 > rows["romerl", 2]["store_size"]
    assert rows["rag", 2]["cold_q_ratio"] == 1 > rows["romerl", 2]["cold_q_ratio"]
    assert rows["no_memory", 2]["llm_calls"] == 8 and sum(row["llm_calls"] for row in rows.values()) == len(
        server.bodies
    )
    assert "cold_q_ratio" in (tmp_path / "report.html").read_text()


def test_examples_are_successes_shown_as_earlier_turns_at_no_further_call(tmp_path):
    def solve_deletions(body):
        asked = re.match(r"Delete the (\w+) with (\w+) of at least (\d+)", body["messages"][-1]["content"])
        return "DELETE FROM {}\nWHERE {} >= {}".format(*asked.groups()) if asked else "No idea."

    with serve(solve_deletions) as server:
        config = served("romerl", server, eval__methods=("memrl",), eval__problems=12)
        config.agent.update(observation_tokens=128, options={"lesson_form": "examples", "shown": 2})
        first, second = train(config, tmp_path).metrics
    assert 0 < first["success"] < 1 and second["store_size"] == round(24 * first["success"])
    assert first["llm_calls"] + second["llm_calls"] == len(server.bodies) == 24
    chats = [[message["content"] for message in body["messages"][1:]] for body in server.bodies[12:]]
    rows = list(trajectories.read(tmp_path, "memrl_step_000002"))
    assert any(len({lesson["task"] for lesson in row["shown"]}) == 2 for row in rows)
    for row in rows:
        [earlier] = [chat[:-1] for chat in chats if chat[-1].startswith(row["question"])]
        assert earlier[0::2] == [lesson["task"] for lesson in reversed(row["shown"])]
        assert earlier[1::2] == [solve_deletions({"messages": [{"content": task}]}) for task in earlier[0::2]]


def test_examples_are_refused_for_tasks_of_several_actions(tmp_path):
    config = smoke("romerl", task__options={"rounds": 3}, agent__options={"lesson_form": "examples"})
    with pytest.raises(UserError, match="one action, and these have up to 3"):
        train(config, tmp_path)


def test_the_ablation_and_a_judge_added_later(tmp_path, capsys):
    with serve(respond) as server:
        config = served("rmm", server, task__sessions=12, eval__problems=5)
        last = {row["method"]: row for row in train(config, tmp_path).metrics}
        assert last["no_memory"]["eval/recall_any"] == 0 and last["full_context"]["eval/recall_any"] == 1
        assert last["no_memory"]["eval/recall"] == 0 and last["full_context"]["eval/recall"] == 1
        assert last["rag"]["eval/turns_shown"] == 2 and last["rmm"]["reflection/added"] > 0
        gains = capsys.readouterr().out.partition("Each method less rag")[2]
        assert f"| full_context | {1 - last['rag']['eval/recall']:.3f} [" in gains
        asked = {row["id"] for step in (1, 2) for row in trajectories.read(tmp_path, f"rmm_step_00000{step}")}
        assert asked and not asked & {row["id"] for row in trajectories.read(tmp_path, "rmm_eval_step_000002")}
        assert all(row["question"].endswith("?") for row in trajectories.read(tmp_path, "rag_eval_start"))
        server.bodies.clear()
        evaluate.main([f"--workdir={tmp_path}", f"--config.judge.url={server.url}", "--config.judge.model=judge"])
        assert {body["model"] for body in server.bodies} == {"judge"} and "judged" in capsys.readouterr().out
    # A folder that was pruned, or copied in part, still gets its report.
    (tmp_path / "trajectories" / "rmm_eval_step_000002.jsonl").unlink()
    assert "Each method less rag" in report([tmp_path]).read_text()


def test_a_server_that_is_down_stops_the_run_and_teaches_nothing(tmp_path):
    for name in ("rmm", "romerl"):
        with serve(lambda body: (500, {}, {})) as server, pytest.raises(UserError, match="500"):
            train(served(name, server, eval__methods=(name,)), tmp_path / name)
        assert not any(export["memories"] for export, *_ in contents(tmp_path / name))


def test_a_refused_prompt_fails_its_episode_and_not_the_run(tmp_path):
    with serve(lambda body: (400, {}, {})) as server:
        config = served("rmm", server, eval__methods=("rag",), algorithm__problems=1)
        assert train(config, tmp_path).metrics[-1]["eval/failed"] == 2


def test_right_sql_counts_when_the_turns_run_out(tmp_path):
    def once(body):
        asked = re.findall(r"How many (\w+) have (\w+) above (\d+)", prompt_of(body))
        return "SELECT COUNT(*) FROM {} WHERE {} > {}".format(*asked[0]) if asked else " "

    with serve(once) as server:
        config = served("romerl", server, eval__methods=("no_memory",), steps=1, task__options__rounds=3)
        assert train(config, tmp_path).metrics[-1]["success"] > 0


def test_a_held_out_question_is_not_trained_on_under_another_path(real_data):
    paths = {"task__eval_data": f"{real_data}/locomo/locomo10.json", "task__train_data": f"{real_data}/locomo/"}
    splits = split_questions(smoke("rmm", eval__problems=50, **paths), "", 1)
    assert splits.train and not {one.question.id for one in splits.train} & {one.question.id for one in splits.heldout}


def test_held_out_conversations_are_the_files_last_and_none_of_their_questions_is_trained_on(real_data):
    path = f"{real_data}/locomo/locomo10.json"
    for extra in ({}, {"task__train_data": path}):
        splits = split_questions(smoke("rmm", eval__problems=300, task__eval_data=path, **extra), "", 0, apart=2)
        assert len(splits.heldout) == 300
        assert {one.conversation.id for one in splits.heldout} == {"conv-49", "conv-50"}
        assert len(splits.train) == 1986 - 196 - 204
    with pytest.raises(UserError, match="held_out_conversations is 2, and 1 are in use"):
        split_questions(smoke("rmm", task__eval_data=path), "", 1, apart=2)


def test_the_reranker_learns_the_same_from_wrong_evidence_labels(tmp_path):
    turns = [{"speaker": "Ada", "dia_id": f"D1:{n}", "text": f"I keep {n} bees"} for n in range(1, 5)]
    conversation = {"session_1": turns, "session_1_date_time": "1:56 pm on 8 May, 2023"}
    learned = []
    for evidence in ("D1:1", "D1:4"):
        qa = [{"question": f"Who keeps {n}?", "answer": "Ada", "evidence": [evidence], "category": 1} for n in range(8)]
        path = tmp_path / f"{len(learned)}.json"
        path.write_text(json.dumps([{"sample_id": "bees", "conversation": conversation, "qa": qa}]))
        with serve(respond) as server:
            train(served("rmm", server, task__eval_data=path, eval__methods=("reranker_only",)), path.with_suffix(""))
        learned.append([weights for _, weights, _ in contents(path.with_suffix("")) if weights is not None])
    assert np.any(learned[0])
    np.testing.assert_array_equal(*learned)


def test_conversations_without_questions_are_asked_for_their_last_reply(tmp_path):
    earlier = {"dialog": [{"text": "I keep bees"}], "time_num": 2, "time_unit": "days"}
    dialog = [{"text": "How are your bees?"}, {"text": "They swarmed"}]
    (path := tmp_path / "msc.txt").write_text(json.dumps({"previous_dialogs": [earlier], "dialog": dialog}))
    with serve(lambda body: "They swarmed") as server:
        [row] = train(served("rmm", server, task__eval_data=path, eval__methods=("rag",)), tmp_path / "run").metrics
    prompt = prompt_of(server.bodies[0])
    assert "I keep bees" in prompt and "swarmed" not in prompt and (row["eval/f1"], row["eval/recall_n"]) == (1, 0)


def test_citation_agreement():
    pairs = [(True, True)] * 20 + [(True, False)] * 5 + [(False, True)] * 10 + [(False, False)] * 15
    shown = [{"cited": cited, "evidence": evidence} for cited, evidence in [*pairs, (None, True), (True, None)]]
    np.testing.assert_allclose(
        list(citation_metrics([{"shown": shown}]).values()), [50, 1, 0.5, 0.6, 0.8, 2 / 3, 0.7, 0.4]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "row"), [("rmm", "| reflective: rag | 2 | "), ("romerl", "| experience: rag | 2 | ")])
def test_the_built_in_methods_are_swept_over_seeds(name, row, tmp_path):
    runs = sweep(smoke(name, eval__methods="rag"), [0, 1], workdir=tmp_path)
    assert len(runs) == 2 and row in (tmp_path / "summary.md").read_text()


def test_commands_for_trained_models_refuse_a_frozen_one(tmp_path):
    (document := tmp_path / "text").write_text("Some text.")
    for name in ("rmm", "romerl"):
        for command in (probe, Trainer.from_config, lambda c: ask(c, document, "What?")):
            with pytest.raises(UserError, match="frozen"):
                command(smoke(name))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "key"), [("rmm", "eval/recall_any"), ("romerl", "cold_q_ratio")])
def test_the_smoke_presets_on_the_local_engine(name, key, tmp_path, lab_run):
    assert 0 <= train(smoke(name), tmp_path).metrics[-1][key] <= 1
    with pytest.raises(UserError, match="Report them apart"):
        report([tmp_path, lab_run], tmp_path / "both.html")


@pytest.mark.slow
def test_meteor_and_bertscore():
    pytest.importorskip("bert_score")
    scorers = open_overlaps(True, "sentence-transformers/all-MiniLM-L6-v2", 6)
    replies, references = ["the cat sat down", "", "taxes rose"], [["dogs", "the cat sat down"]] * 3
    assert scorers["meteor"](replies, references) == pytest.approx([1 - 0.5 / 4**3, 0, 0])
    same, empty, other = scorers["bertscore"](replies, references)
    assert same == pytest.approx(1, abs=1e-4) and empty == 0 < other < 0.9
