import json

import jax
import numpy as np
import pytest

from mmpo_jax.errors import UserError
from mmpo_jax.experiment.building import build
from mmpo_jax.runs.files import read_lines
from mmpo_jax.training import train, update
from mmpo_jax.training.trainer import Trainer
from mmpo_jax.training.warm_start import Teacher
from tests.tiny import smoke

APPENDER = {"agent__name": "tests.outside:appender", "task__name": "tests.outside:Counting", "warm_start__steps": 0}


def training_rows(result):
    return [row for row in result.metrics if "loss" in row]


def untimed(rows):
    return [{key: value for key, value in row.items() if "seconds" not in key} for row in rows]


def test_the_smoke_run_fills_its_folder_and_labels_generated_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    result = train(smoke(rollout__temperature=0.7, profile_step=3))
    assert result.workdir.name.startswith("hotpot-smoke-generated-")
    assert result.metrics == read_lines(result.workdir / "metrics.jsonl")
    assert all(row["generated_data"] for row in result.metrics)
    evaluated = [(row["stage"], row["step"]) for row in result.metrics if "eval/accuracy" in row]
    assert evaluated == [("start", 0), ("warm_start", 0), ("rl", 2), ("rl", 3)]
    for row in training_rows(result):
        assert {"step", "reward", "grad_norm", "seconds", "belief_entropy"} <= set(row)
        assert row["logprob_gap"] < 1e-4 and row["tokens_folded"] < row["tokens_dense"] and row["varied_share"] == 0
    assert training_rows(result)[0]["kl"] == pytest.approx(0, abs=1e-8)  # the reference is the warm-started policy
    record = json.loads((result.workdir / "run.json").read_text())
    assert (record["format"], record["headline"], record["generated_data"]) == (1, "f1", True)
    assert sorted(path.name for path in (result.workdir / "checkpoints").iterdir()) == ["step_000002", "step_000003"]
    assert len(read_lines(result.workdir / "trajectories" / "step_000001.jsonl")) == 8
    assert list(result.workdir.glob("tensorboard/events.*")) and list(
        result.workdir.glob("tensorboard/plugins/profile/*")
    )
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("GENERATED DATA", "memory 1:", "outcomes were equal", str(result.workdir)))


def test_a_run_trains_on_the_tasks_own_outcomes(tmp_path):
    sizes = {"warm_start__steps": 40, "warm_start__problems": 4, "algorithm__problems": 8, "algorithm__group_size": 8}
    result = train(smoke("lab", algorithm__name="grpo", saved_groups=8, **sizes), tmp_path)
    for row in training_rows(result):
        assert row["varied_share"] > 0 and row["grad_norm"] > 0 and row["logprob_gap"] < 1e-4
        episodes = read_lines(tmp_path / "trajectories" / f"step_{row['step']:06}.jsonl")
        right = np.reshape([episode["answer"] in episode["answers"] for episode in episodes], (8, 8))
        advantages = np.reshape([episode["answer_advantage"] for episode in episodes], (8, 8))
        assert row["reward"] == pytest.approx(right.mean())
        np.testing.assert_array_equal(np.sign(advantages), np.sign(right - right.mean(1, keepdims=True)))


@pytest.mark.slow
def test_rl_raises_a_reward_of_the_users_own():
    options = {"task__reward": "tests.outside:low_ids", "algorithm__turn_bonus": "tests.outside:short_memories"}
    trainer = Trainer(build(smoke(**options, learner__learning_rate=1e-2, rollout__temperature=0.7)))
    rewards = [trainer.rl_step(step)[0]["reward"] for step in range(1, 13)]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.15


@pytest.mark.slow
def test_an_agent_that_appends_and_acts_trains_and_resumes_with_its_tasks_state(tmp_path):
    options = {
        **APPENDER,
        "algorithm__mini_batches": 2,
        "model__lora_rank": 2,
        "learner__warmup_steps": 3,
        "eval__every": 1,
    }
    whole = train(smoke(**options, steps=4), tmp_path / "whole")
    assert all(row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 for row in training_rows(whole))
    train(smoke(**options, steps=2), tmp_path / "parts")
    assert untimed(train(smoke(**options, steps=4), tmp_path / "parts").metrics) == untimed(whole.metrics)
    assert untimed(train(smoke(**options, steps=1), tmp_path / "parts").metrics) == untimed(whole.metrics)

    continued = Trainer(build(smoke(**APPENDER, model__name=str(tmp_path / "whole"))))
    last = read_lines(tmp_path / "whole" / "trajectories" / "eval_step_000004.jsonl")
    assert [episode.calls[0].ids.tolist() for (episode,) in continued.evaluate()[1]] == [
        row["calls"][0]["ids"] for row in last
    ]
    fresh = Trainer(build(smoke(**APPENDER)))
    assert not np.array_equal(*(t.state.trained["params"]["layers"]["q"] for t in (continued, fresh)))


@pytest.mark.slow
def test_bfloat16_compute_keeps_float32_weights_that_feel_small_updates():
    options = {
        "model__dtype": "bfloat16",
        "model__remat": True,
        "learner__learning_rate": 1e-6,
        "algorithm__name": "grpo",
    }
    trainer = Trainer(build(smoke(**APPENDER, **options)))
    before = np.array(trainer.state.trained["params"]["final_norm"])
    row, _ = trainer.rl_step(1)
    assert (trainer.state.trained["params"]["final_norm"] != before).mean() > 0.9
    assert {leaf.dtype.name for leaf in jax.tree.leaves(trainer.state.optimizer) if leaf.ndim} == {"float32"}
    assert row["logprob_gap"] < 0.05 and "belief_entropy" not in row


def test_loras_reference_holds_no_second_copy_of_the_base():
    trainer = Trainer(build(smoke(model__lora_rank=2)))
    trainer.begin_rl()
    assert (set(trainer.state.reference), set(trainer.state.trained), set(trainer.learner.frozen)) == (
        {"lora"},
        {"lora"},
        {"params"},
    )


@pytest.mark.slow
def test_several_skipped_steps_stop_the_run(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"3 steps in a row.*no episode has a reward"):
        train(smoke(**APPENDER, task__reward="tests.outside:no_reward"), tmp_path / "unrewarded")
    monkeypatch.setattr(update, "norm", lambda gradients: np.nan)
    with pytest.raises(UserError, match=r"3 steps in a row.*not finite"):
        train(smoke(), tmp_path / "diverged")
    assert read_lines(tmp_path / "diverged" / "metrics.jsonl")[-1]["warm_start/grad_norm"] is None


@pytest.mark.slow
def test_without_supporting_sentences_the_warm_start_uses_transcripts_or_says_it_is_skipped(tmp_path, capsys):
    data, chats = tmp_path / "qa.jsonl", tmp_path / "chats.jsonl"
    data.write_text(
        "".join(json.dumps({"question": f"q{i}", "answer": "a", "context": f"text {i}"}) + "\n" for i in range(20))
    )
    result = train(smoke(task__train_data=data, steps=0), tmp_path / "skipped")
    assert [row["stage"] for row in result.metrics] == ["start"] and "generated_data" not in result.metrics[0]
    assert "warm start is skipped" in capsys.readouterr().out

    roles = ["user", "assistant"] * 2
    chats.write_text(
        json.dumps({"messages": [{"role": role, "content": text} for role, text in zip(roles, "abcd", strict=True)]})
    )
    experiment = build(smoke(task__train_data=data, warm_start__transcripts=chats, warm_start__problems=1))
    assert [experiment.codec.decode(call.ids) for call, _ in Teacher(experiment).lesson(1)[0]] == [
        "b<|im_end|>",
        "d<|im_end|>",
    ]
    trainer = Trainer(experiment)
    assert trainer.warm_step(1)["warm_start/loss"] > trainer.warm_step(2)["warm_start/loss"]
