import pytest

from mmpo_jax.scoring import last_boxed, qa_scores


@pytest.mark.parametrize(
    ("prediction", "answers", "em", "f1", "sub_em"),
    [
        ("The  Eiffel-Tower!", ["eiffeltower"], 1, 1, 1),
        ("new york city", ["Boston", "New York"], 0, 0.8, 1),
        ("york", ["New York"], 0, 2 / 3, 1),
        ("b b c", ["b d"], 0, 0.4, 0),
        ("yes it is", ["yes"], 0, 0, 1),
        ("", ["Paris", ""], 0, 0, 0),
        ("the", ["Paris"], 0, 0, 0),
        ("Paris", ["The"], 0, 0, 0),
        ("Paris", [], 0, 0, 0),
    ],
)
def test_qa_scores(prediction, answers, em, f1, sub_em):
    assert qa_scores(prediction, answers) == pytest.approx({"em": em, "f1": f1, "sub_em": sub_em})


@pytest.mark.parametrize(
    ("text", "boxed"),
    [(r"\boxed{a} \boxed{b{c}}", "b{c}"), (r"\boxed{\text{Oslo}}", "Oslo"), (r"\boxed{a} \boxed{b", "a"), ("a", None)],
)
def test_last_boxed(text, boxed):
    assert last_boxed(text) == boxed
