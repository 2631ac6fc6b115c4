import pytest

from benchmarks.memories import compare, measure
from mmpo_jax.data import Example
from mmpo_jax.errors import UserError

BAND = Example("band", "Where?", ("Hanna",), (), ("The band formed in Hanna.",))
BOTH = Example("both", "Are both rivers?", ("no",), ())


def row(example, memory, f1):
    return {"id": example.id, "scores": {"f1": f1, "em": float(f1 == 1)}, "last_turn": {"memory": memory}}


def test_a_memory_holds_an_answer_only_as_whole_words():
    held = measure(row(BAND, "Formed in Hanna, Alberta", 0.5), BAND)
    assert (held["it holds the answer"], held["its evidence recall"], held["F1 where it does"]) == (1, 3 / 4, 0.5)
    missed = measure(row(BAND, "Hannah's band", 0.0), BAND)
    assert (missed["it holds the answer"], missed["its evidence recall"]) == (0, 1 / 4)
    assert "F1 where it does" not in missed


def test_only_a_whole_sentence_counts_as_repeated():
    repeats = {"It formed. It split. It formed.": 1, "It formed. It formed in Hanna.": 0, "": 0}
    for memory, expected in repeats.items():
        assert measure(row(BAND, memory, 0.0), BAND)["it repeats a sentence"] == expected


def test_no_memory_is_asked_to_hold_a_yes_or_no():
    assert "it holds the answer" not in measure(row(BOTH, "no", 1.0), BOTH)


def test_evaluations_are_paired_by_question_and_a_failed_episode_scores_nothing():
    failed = {"id": "band", "scores": {}, "last_turn": None}
    before = [failed, row(BOTH, "", 1.0)]
    after = [row(BOTH, "", 1.0), row(BAND, "Hanna", 0.5)]
    cells = {name: rest for name, *rest in compare([BAND, BOTH], [before, after]).rows}
    assert cells["F1"] == ["0.500 (n=2)", "0.750 (n=2)", "0.250 [0.000, 0.500]"]
    assert cells["it holds the answer"] == ["0.000 (n=1)", "1.000 (n=1)", "1.000"]


def test_episodes_of_other_questions_are_refused_by_name():
    with pytest.raises(UserError, match="questions lack 'both'"):
        compare([BAND], [[row(BAND, "", 0.0)], [row(BOTH, "", 0.0)]])


def test_an_evaluation_without_episodes_is_refused():
    with pytest.raises(UserError, match="file 2 is missing"):
        compare([BAND], [[row(BAND, "", 0.0)], []])
