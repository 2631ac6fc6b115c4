import dataclasses
import json

import numpy as np
import pytest

from mmpo_jax import probe as command
from mmpo_jax.backends.scripted import scripted_call
from mmpo_jax.evaluation import probe, ranking
from mmpo_jax.evaluation.memories import known_memories
from mmpo_jax.evaluation.statistics import Estimate
from mmpo_jax.experiment.models import Model
from mmpo_jax.experiment.problems import heldout_problems
from mmpo_jax.experiment.setup import prepare
from mmpo_jax.rollout import Problem
from mmpo_jax.rollout.prompts import plain_text
from mmpo_jax.tasks import Evidence, Reading
from mmpo_jax.tasks.lab import Lab
from tests import tiny


def test_the_five_memories():
    chunks = "Tea is hot. Ann wrote Emma. It rains a lot in the hills. Ann li", "ves in Rome. Bo lives in Oslo."
    evidence = Evidence("", 12, 27), Evidence("", 57, 75)
    reading = Reading(id="", question="", answers=("Rome",), chunks=chunks, evidence=evidence)
    others = [Problem(id="", question="", answers=(answer,)) for answer in ("yes", "rome", r"Lima \1")]
    assert known_memories(reading, others, "Nothing.") == {
        "gold": "Ann wrote Emma. Ann lives in Rome.",
        "partial": "Ann wrote Emma.",
        "distractor": "Bo lives in Oslo. Tea is hot.",
        "wrong": r"Ann wrote Emma. Ann lives in Lima \1. The answer is Lima \1.",
        "empty": "Nothing.",
    }


class Oracle:
    """A lab policy that keeps the right chain half of the time, and whose entropy is `sign` times the truth."""

    def __init__(self, setup, sign):
        self.codec, self.context, self.sign = setup.codec, setup.context, sign
        self.puzzles = heldout_problems(setup.task, 40)

    def respond(self, requests, sampling):
        return list(map(self.reply, requests))

    def logprobs(self, prompts, replies):
        """Sure of the gold answer if the memory ends in it."""
        texts = [plain_text(prompt[-1].content) for prompt in prompts]
        return [
            np.array([0.0 if text[-1] == reply else -2.0, -9.0]) for text, reply in zip(texts, replies, strict=True)
        ]

    def reply(self, request):
        puzzle = self.puzzles[request.group]
        text = self.codec.decode(request.prompt).split("?", 1)[1].split("<")[0]
        if text.startswith("~"):
            record = scripted_call(request, "", self.codec)
            return dataclasses.replace(record, entropy=3 + self.sign * puzzle.uncertainty(text))
        kept = puzzle.memories()["gold"] if request.seed[-2] % 2 else ""
        return scripted_call(request, text[3:] if text.startswith("=") else kept, self.codec)


@pytest.mark.parametrize(("sign", "word"), [(1, "yes"), (-1, "no")])
def test_the_verdict_follows_the_truth(sign, word, tmp_path, monkeypatch):
    def numbered(task, split, index, rng, make=Lab.problem):
        """Equal prompts are probed once, and the oracle knows more than the prompt."""
        puzzle = make(task, split, index, rng)
        return dataclasses.replace(puzzle, question=f"{index} {puzzle.question}")

    monkeypatch.setattr(Lab, "problem", numbered)
    monkeypatch.setattr(Model, "engine", lambda opened: Oracle(prepare(opened.config), sign))
    diagnosis = probe(tiny.smoke("lab", eval__problems=40), tmp_path)
    [measures] = diagnosis.measures.values()
    assert diagnosis.verdict.startswith(f"Verdict: {word}.") and ("confidently wrong" in diagnosis.verdict) == (
        sign < 0
    )
    assert measures["r(last entropy, exact uncertainty)"].mean == pytest.approx(sign)
    assert measures["r(last entropy, score), within a question"].mean == pytest.approx(-sign)
    assert measures["share with gold lower than empty"].mean == (sign > 0)

    within = {name: round(row[ranking.WITHIN].mean, 6) for name, row in diagnosis.signals.items()}
    assert within == {"belief_entropy": sign, "answer_likelihood": 1, "answer_recall": 1, "evidence_recall": 1}
    assert list(within.values()) == sorted(within.values(), reverse=True)
    assert diagnosis.signals["answer_likelihood"]["gold above wrong"].mean == 1
    assert diagnosis.markdown().endswith(f"name=igpo --config.algorithm.signal={next(iter(within))}\n")


def test_a_signal_is_recommended_only_if_it_is_shown_to_work():
    def advised(**within):
        return ranking.recommendation({name: {ranking.WITHIN: Estimate(*r)} for name, r in within.items()})

    assert advised(a=(0.6, -0.1, 0.9, 50), b=(0.5, 0.4, 0.6, 9)).endswith("algorithm.name=grpo")
    assert advised(a=(0.6, -0.1, 0.9, 50), b=(0.5, 0.4, 0.6, 10)).endswith("signal=b")
    assert "cannot be ranked" in advised(answer_likelihood=(0.6, 0.5, 0.9, 9))


@pytest.mark.slow
def test_all_three_anchors_are_measured_and_saved(tmp_path, capsys):
    command.main(["--config=hotpot:smoke", "--config.eval.samples=2", "--config.eval.problems=2", f"--out={tmp_path}"])
    shown = capsys.readouterr().out
    assert all(
        text in shown
        for text in ("| progress_gap | gap | direct |", "GENERATED DATA", "cannot tell", "warm-start the model")
    )
    [saved] = tmp_path.glob("*/probe_2_n2.json")
    means = [row["entropy of gold"]["mean"] for row in json.loads(saved.read_text())["measures"].values()]
    assert len(set(means)) == 3


@pytest.mark.slow
def test_without_supporting_sentences_only_the_rollouts_count(tmp_path):
    data = tmp_path / "qa.json"
    data.write_text(json.dumps([{"question": q, "answer": "a", "context": f"text {q}"} for q in "xy"]))
    diagnosis = probe(tiny.smoke(task__eval_data=data, eval__samples=2), tmp_path)
    assert all(name.startswith("r(") for name in diagnosis.measures["gap"]) and "cannot tell" in diagnosis.verdict


def test_a_stopped_probe_resumes_and_finds_what_an_unbroken_one_does(tmp_path, monkeypatch):
    asked = []

    class Stopping(Oracle):
        def respond(self, requests, sampling):
            groups = {request.group for request in requests if request.seed}
            if stop_at in groups:
                raise KeyboardInterrupt
            asked.extend(groups)
            records = super().respond(requests, sampling)
            return [dataclasses.replace(record, entropy=float(record.prompt.mean())) for record in records]

    monkeypatch.setattr(Model, "engine", lambda opened: Stopping(prepare(opened.config), 1))
    in_fours = tiny.smoke("lab", eval__problems=14, eval__samples=4, rollout__max_rows=16)
    stop_at = 9
    with pytest.raises(KeyboardInterrupt):
        probe(in_fours, tmp_path / "stopped")
    with pytest.raises(KeyboardInterrupt):  # other settings neither read nor replace what was saved
        probe(tiny.smoke("lab", eval__problems=14, eval__samples=2, rollout__max_rows=16), tmp_path / "stopped")
    stop_at = None
    asked.clear()
    resumed = probe(in_fours, tmp_path / "stopped")
    assert set(asked) == set(range(8, 14))
    unbroken = probe(tiny.smoke("lab", eval__problems=14, eval__samples=4), tmp_path / "unbroken")
    assert resumed.markdown() == unbroken.markdown()
    assert not list(tmp_path.glob("unbroken/*/*.jsonl"))
