import collections

import numpy as np
import pytest
import scipy.stats

from mmpo_jax.errors import UserError
from mmpo_jax.tasks.lab import CITIES, CODES, Lab, Puzzle
from tests import tiny


def puzzles(count, split="train", **overrides):
    task = Lab(tiny.smoke("lab", **{"task__documents": 4} | overrides), None)
    return [task.problem(split, index, np.random.default_rng(index)) for index in range(count)]


def test_the_two_needed_facts_come_once_in_order_and_a_careful_reader_always_answers():
    for puzzle in puzzles(200, task__options__care=1.0):
        city = puzzle.world[puzzle.person]
        [first], [second] = (
            [number for number, chunk in enumerate(puzzle.chunks) for fact in chunk.split() if fact[0] == subject]
            for subject in (puzzle.person, city)
        )
        assert first < second and {len(chunk) for chunk in puzzle.chunks} == {9}
        assert puzzle.demonstration.replies[-2:] == [puzzle.person + city + puzzle.answers[0], puzzle.answers[0]]


def test_the_default_teacher_mostly_loses_the_answer():
    kept = [puzzle.uncertainty(puzzle.demonstration.replies[-2]) == 0 for puzzle in puzzles(500)]
    assert 0 < np.mean(kept) < 0.4


@pytest.mark.parametrize("memory", ["", "aB", "aB3", "cD5", "B3", "B3 D5 A3", "aB7", "aC4"])
def test_the_exact_uncertainty_is_that_of_sampled_worlds_which_agree_with_the_memory(memory):
    world = {"a": "B", "c": "D", "B": "3", "D": "5", "A": "3", "C": "0"}
    puzzle = Puzzle(id="", question="a?", chunks=(), person="a", world=world)
    true_facts = {subject: value for subject, value in world.items() if subject + value in memory}
    rng, answers = np.random.default_rng(0), collections.Counter()
    for codes, city in zip(
        rng.choice(list(CODES), (20_000, len(CITIES))), rng.choice(list(CITIES), 20_000), strict=True
    ):
        drawn = dict(zip(CITIES, codes, strict=True)) | {"a": city} | true_facts
        answers[drawn[drawn["a"]]] += 1
    assert puzzle.uncertainty(memory) == pytest.approx(scipy.stats.entropy(list(answers.values())), abs=0.006)


def test_the_three_splits_share_no_world():
    splits = puzzles(50), puzzles(50, "eval"), puzzles(50, "eval", task__options__held_out="test")
    assert len({str(puzzle.world) for split in splits for puzzle in split}) == 150


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"task__options__cares": 1}, "Did you mean 'care'"),
        ({"task__options__care": "much"}, "Give a number"),
        ({"task__options__care": 1.5}, "a share"),
        ({"task__options__held_out": "dev"}, "validation"),
        ({"task__documents": 1}, "at least 2"),
        ({"task__eval_data": "dev.json"}, "reads no files"),
    ],
)
def test_a_mistake_is_named(overrides, named):
    with pytest.raises(UserError, match=named):
        puzzles(1, **overrides)
