import dataclasses
import json

import numpy as np
import pytest

from mmpo_jax.agents import Overwrite
from mmpo_jax.backends.scripted import Script
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Demonstration
from mmpo_jax.rollout.requests import GREEDY
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.scoring.rules import Rule
from mmpo_jax.tasks import Evidence, Reading
from mmpo_jax.tasks.hotpot import Hotpot
from tests import tiny

READING = Reading(
    id="r",
    question="Who?",
    answers=("Ann",),
    chunks=("Noise. ", "Ann won. Bo ", "lost. {memory} <|im_end|>"),
    evidence=(Evidence("A", 7, 15), Evidence("B", 16, 24)),
)


def play(replies, **overrides):
    codec, agent = tiny.codec(), Overwrite(tiny.smoke(**overrides))
    [[episode]] = run_episodes(agent, [READING], Script(replies, codec, 1000), GREEDY)
    return episode, [codec.decode(call.prompt) for call in episode.calls]


@pytest.mark.parametrize(
    ("layout", "order"), [("shared", ["Who?", "Ann won", "M1"]), ("paper", ["Who?", "M1", "Ann won"])]
)
def test_each_turn_sees_one_chunk_and_the_last_memory(layout, order):
    episode, prompts = play(["M1", "M2", "M3", r"\boxed{Ann}"], agent__layout=layout)
    assert sorted(order, key=prompts[1].index) == order
    assert "Noise" not in prompts[1] and "M1" not in prompts[2] and "lost" not in prompts[3] and "M3" in prompts[3]
    assert (episode.answer, [turn.memory for turn in episode.turns]) == ("Ann", ["M1", "M2", "M3"])


def test_a_documents_text_stays_text():
    episode, prompts = play("abcd")
    assert "{memory} <|im_end|>" in prompts[2]
    assert episode.calls[2].prompt.tolist().count(tiny.codec().end_of_turn) == 1


def test_a_demonstration_holds_only_what_has_been_read():
    shown = Overwrite(tiny.smoke()).demonstrate(READING)
    assert shown.replies == ["Nothing yet.", "Ann won. Bo ", "Ann won. Bo lost.", r"\boxed{Ann}"]
    assert shown.probe_replies == [
        "Found: nothing. Missing: A; B.",
        "Found: A. Missing: B.",
        "Found: A; B. Missing: nothing.",
    ]


@pytest.mark.parametrize(
    ("answer", "memories"),
    [
        ("Ann", ["Nothing yet.", "Ann", "Ann"]),
        ("Bo lost", ["Nothing yet.", "Nothing yet.", "Bo lost"]),  # a chunk ends inside it
        ("Noise", ["Nothing yet.", "Nothing yet.", "Noise"]),  # it is read early, but not in the evidence
        ("nn", ["Nothing yet.", "Nothing yet.", "nn"]),  # it is only part of a word
        ("yes", ["Nothing yet.", "Nothing yet.", "yes"]),
    ],
)
def test_the_answer_is_taught_as_a_memory_only_once_the_evidence_gives_it(answer, memories):
    agent = Overwrite(tiny.smoke(agent__taught_memory="answer"))
    shown = agent.demonstrate(dataclasses.replace(READING, answers=(answer,)))
    assert shown.replies == [*memories, f"\\boxed{{{answer}}}"]


def test_a_choice_is_taught_as_its_text_in_the_memory_and_its_letter_in_the_answer():
    reading = dataclasses.replace(READING, answers=("B",), rule=Rule(options=("Cy", "Ann")))
    shown = Overwrite(tiny.smoke(agent__taught_memory="answer")).demonstrate(reading)
    assert shown.replies == ["Nothing yet.", "Ann", "Ann", r"\boxed{B}"]


@pytest.mark.parametrize(("taught", "noted"), [("evidence", False), ("answer", True)])
def test_a_tasks_own_demonstration_is_kept_whatever_memory_is_asked_for(taught, noted, capsys):
    own = Demonstration(["a", "b", "c", "d"])
    agent = Overwrite(tiny.smoke(agent__taught_memory=taught))
    assert agent.demonstrate(dataclasses.replace(READING, demonstration=own)) is own
    assert ("agent.taught_memory has no effect" in capsys.readouterr().err) == noted


def test_gold_paragraphs_are_hidden_among_distinct_others_in_an_order_of_their_own(tmp_path):
    records = [
        {
            "question": f"q{i}",
            "answer": "a",
            "context": [[f"T{i}{c}", [f"S{i}{c}."]] for c in "xyz"],
            "supporting_facts": [[f"T{i}y", 0]],
        }
        for i in range(6)
    ]
    data = tmp_path / "qa.json"
    data.write_text(json.dumps(records))

    def task(documents):
        config = tiny.smoke(
            task__train_data=data, task__eval_data=data, task__documents=documents, task__chunk_tokens=20
        )
        return Hotpot(config, tiny.codec())

    for documents in (1, 2, 18):
        readings = [task(documents).problem("train", i, np.random.default_rng(i)) for i in range(6)]
        for index, reading in enumerate(readings):
            text, [evidence] = "".join(reading.chunks), reading.evidence
            assert text[evidence.start : evidence.end] == f"S{index}y."
            assert len({part.split("\n")[1] for part in text.split("\n\n")}) == text.count("Document") == documents
    assert len({reading.evidence[0].start for reading in readings}) > 2
    assert "6 question(s) stand in both" in task(1).notes[0]
    with pytest.raises(UserError, match="only 18 different"):
        task(19).problem("train", 0, np.random.default_rng(0))
