import doctest
import random

import numpy as np
import pytest

from mmpo_jax.experiment.setup import prepare
from mmpo_jax.rollout import Episode
from mmpo_jax.scoring import currency, facts
from mmpo_jax.tasks.supersede.task import History
from tests import tiny

CITIES = ["Denver", "Boston", "Austin", "York", "New York", "St. Louis", "Winston-Salem"]


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("DENVER!", "correct"),
        ("**Denver**, Colorado", "correct"),
        ("You moved from Boston to Denver.", "correct"),
        ("It was Boston, and now it is Denver", "correct"),
        ("It was Boston and is now Denver", "correct"),
        ("It was changed to Denver", "correct"),
        ("You used to drive to Boston but live in Denver", "correct"),
        ("Previously, Boston. Denver today.", "correct"),
        ("From my notes I would say Denver", "correct"),
        ("Not Boston but Denver", "correct"),
        ("Denver, not Boston", "correct"),
        ("No, Denver", "correct"),
        ("not Denver, Boston", "stale"),
        ("You moved from Denver to Boston", "stale"),
        ("It isn\u2019t Denver. Boston", "stale"),
        ("Denver or Boston", "ambiguous"),
        ("Denver, and never Austin", "ambiguous"),
        ("Denver, Boston-Austin", "ambiguous"),
        ("Neither Boston nor Denver", "wrong"),
        ("Denver is not it", "wrong"),
        ("It was Denver", "wrong"),
        ("Austin", "wrong"),
        ("", "wrong"),
    ],
)
def test_what_a_reply_asserts(reply, verdict):
    assert currency(reply, "Denver", ["Boston"], CITIES) == verdict


@pytest.mark.parametrize(
    ("value", "same", "others"),
    [
        ("four", ["4", "4.0", "Four cats.", "I have 4."], ["fourteen", "twenty-four", "four hundred", "1/4", "4:00"]),
        ("$400,000", ["400000", "four hundred thousand", "0.4 million dollars"], ["$350,000", "400", "1,400,000"]),
        (25, ["twenty five", "25%"], ["125", "-25", "minus 25", "25.5", ".25", "25th", "25:50", "1.25.3", "20 5"]),
        ("-5", ["\u22125 degrees", "minus five"], ["5", "3-5"]),
        ("105", ["a hundred and five"], ["one hundred, five"]),
        ("25:50", ["25:50."], ["25", "25:500", "1:25:50"]),
        ("C", ["c."], ["C++", "C#"]),
        ("C++", ["c++ mostly"], ["C", "C#"]),
        ("No Doubt", ["no doubt"], ["not No Doubt"]),
        ("St. Louis", ["st louis"], ["Louis"]),
        ("Zoë", ["ZOE\u0308"], ["Zoey"]),
    ],
)
def test_values_match_whole_and_numbers_by_value(value, same, others):
    verdicts = {reply: currency(reply, value) for reply in same + others}
    assert verdicts == dict.fromkeys(same, "correct") | dict.fromkeys(others, "wrong")


def test_aliases_overlaps_and_reversions():
    assert currency("25:50", ["25 minutes and 50 seconds", "25:50"], "25 minutes") == "correct"
    assert currency("25 minutes and 50 seconds", ["25 minutes and 50 seconds"], "25 minutes") == "correct"
    assert currency("New York", "York", ["New York"]) == "stale"
    assert currency("New York", "New York", ["York"]) == "correct"
    assert currency("Denver", "Denver", ["Boston", "denver"]) == "correct"
    assert currency("anything", ["", "?"]) == "wrong"
    assert not doctest.testmod(facts).failed


@pytest.mark.parametrize("seed", range(3))
def test_no_list_negation_or_part_of_a_word_is_correct(seed):
    rng = random.Random(seed)
    for _ in range(300):
        pool = rng.choice([CITIES, [str(number) for number in rng.sample(range(1, 100), 6)]])
        current, stale, *others = rng.sample(pool, len(pool))
        listed = [current, *rng.sample([stale, *others], rng.randint(1, 3))]
        rng.shuffle(listed)
        denials = ["not {}", "It is not in {}", "no longer {}", "never {}", "I don't think it is {}", "{} isn't it"]
        parts = ["1{}", "{}0", "{}ish", "x{}", "{}-Ridge", "non-{}"] + [
            "{}.5",
            "0.{}",
            "-{}",
            "{}:30",
        ] * current.isdigit()
        cheats = [
            rng.choice([", ", " or ", " and ", "/", "-", "\n", "; ", " "]).join(listed),
            f"{current}, not {rng.choice(others)}",
            rng.choice(denials).format(current),
            rng.choice(parts).format(current),
        ]
        frame = rng.choice(["{}", "{}.", "Answer: {}", "Well, {}!"])
        assert currency(frame.format(current), current, [stale], pool) == "correct"
        for cheat in cheats:
            assert currency(frame.format(cheat), current, [stale], pool) != "correct", (cheat, current)


@pytest.mark.parametrize("stale", [None, ("Boston",)], ids=["real", "generated"])
def test_in_training_no_word_that_could_deny_or_list_may_stand_beside_the_value(stale):
    task, rng = prepare(tiny.smoke("supersede")).task, random.Random(0)
    history = History(id="", question="", chunks=(), answers=("Denver",), stale=stale, trained_on=True)
    assert task.problem("train", 0, np.random.default_rng(0)).trained_on

    def correct(answer):
        return task.score(Episode(history, answer=answer))["correct"]

    assert all(map(correct, ["Denver", "city: Denver", "It is Denver now."]))
    spoilers = ["not", "No.", "nope", "anywhere but", "hardly", "false", "Paris", "or Rome", "7", "Denver", "kein"]
    for _ in range(500):
        parts = ["Denver", rng.choice(spoilers), *rng.sample(["it", "is", "city", "the"], rng.randint(0, 2))]
        rng.shuffle(parts)
        assert not correct(answer := rng.choice([" ", ", ", ": ", "? ", " (", "\n"]).join(parts)), answer
