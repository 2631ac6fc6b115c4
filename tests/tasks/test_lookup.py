import re

import numpy as np
import pytest

from mmpo_jax.agents.prune import Prune
from mmpo_jax.config import load_config
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.building import build
from mmpo_jax.tasks.lookup import Lookup
from mmpo_jax.tasks.objectives import search
from mmpo_jax.training.warm_start import Teacher
from tests.agents.acting import CODEC, play


def preset(name, **overrides):
    return load_config(f"lookup:{name}", {key.replace("__", "."): value for key, value in overrides.items()})


def problems(config, split="train", count=20):
    task = Lookup(config, CODEC)
    return [task.problem(split, index, np.random.default_rng(index)) for index in range(count)]


def demonstrations(config, count=20):
    agent = Prune(config, CODEC)
    return [play(agent, agent.demonstrate(problem).replies, problem) for problem in problems(config, count=count)]


def outcomes(config, count=20):
    """The shares of the teacher's episodes that succeed, and that overflow."""
    task = Lookup(config, CODEC)
    episodes = demonstrations(config, count)
    return np.mean([(task.score(one)["success"], one.stats["over_tokens"]) for one in episodes], axis=0).tolist()


def pages_of(problem, searches):
    environment = problem.environment()
    return [environment.step(action).text for action in searches]


def test_the_task_overflows_unless_pruned_and_only_a_careful_teacher_solves_it():
    assert outcomes(preset("default", task__options__care=1.0)) == [1, 0]
    assert outcomes(preset("default", task__options__care=1.0, agent__pruning="none")) == [0, 1]
    assert outcomes(preset("default"))[0] < 0.5


def test_uneven_pages_have_one_miss_and_two_short_ones_in_every_episode_of_a_problem():
    layouts = set()
    for problem in problems(preset("uneven")):
        searches = [move.action for move in problem.teacher()[:-1]]
        pages = pages_of(problem, searches)
        assert pages == pages_of(problem, searches)
        assert sorted(map(len, pages)) == [2, 2, 72, 72, 72]
        facts = [page.strip(".") for page in pages if page.strip(".")]
        assert facts == [key + code for key, [code] in zip(problem.question[:-1], problem.golds, strict=True)]
        layouts.add(tuple(map(len, pages)))
    assert len(layouts) > 5


def test_no_fixed_schedule_solves_half_of_the_uneven_problems():
    for every in (1, 2, 3, 4):
        success, _ = outcomes(preset("uneven", agent__pruning="scheduled", agent__prune_every=every), 60)
        assert (0 < success < 0.5) if every == 2 else (success < 0.2), every


def test_a_teacher_that_prunes_at_random_does_so_at_its_rate_and_repeatably():
    config = preset("uneven", agent__live_tokens=0, agent__max_turns=0)
    edits = [episode.stats["edits"] for episode in demonstrations(config, 60)]
    assert np.mean(edits) / 5 == pytest.approx(0.4, abs=0.08) and len(set(edits)) > 2
    assert edits[:20] == [episode.stats["edits"] for episode in demonstrations(config)]


def test_demonstrations_that_break_a_limit_are_kept_on_request():
    failed = {}
    for within in (True, False):
        _, failed[within] = Teacher(build(preset("uneven", warm_start__within_limits=within))).lesson(1)
    assert failed[True] > 0 == failed[False]


def test_words_train_on_up_to_four_objectives_and_no_name_is_the_answer_twice():
    config = preset("words")
    assert {len(problem.golds) for problem in problems(config)} == {2, 3, 4}
    for problem in problems(preset("words", task__objectives=16), "eval", 3):
        things = re.fullmatch(r"Who has each of these: (.*), please\?", problem.question)[1].split(", ")
        names = problem.answers[0].split("; ")
        assert len(things) == len(names) == 16
        words = " ".join(things + names).split()
        assert len(set(words)) == len(words)
        assert {len(item.split()) for item in things + names} == {1, 2, 3, 4}
        assert problem.environment().step(search(things[9])).text == f"The {things[9]} is with {names[9]}."
        notes = [move.notes for move in problem.teacher()]
        assert notes[0] == f"Found: . Left: {', '.join(things)}, please"
        assert notes[2] == f"Found: {names[0]}; {names[1]}. Left: {', '.join(things[2:])}, please"
        assert notes[16] == f"Found: {problem.answers[0]}. Left: please"


@pytest.mark.parametrize("name", ["misses", "short_pages", "fewest"])
def test_a_negative_count_is_named(name):
    with pytest.raises(UserError, match=f"task.options.{name} is -1"):
        Lookup(preset("default", **{f"task__options__{name}": -1}), CODEC)
