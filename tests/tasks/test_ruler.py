import collections
import re

import numpy as np
import pytest

from mmpo_jax.experiment.building import build
from mmpo_jax.rollout import Episode
from mmpo_jax.tasks.ruler import Ruler
from mmpo_jax.training.warm_start import Teacher
from tests import tiny


def haystacks(kind, documents=10, **overrides):
    task = Ruler(tiny.smoke("ruler", task__options__kind=kind, task__documents=documents, **overrides), tiny.codec())
    return task, [task.problem("eval", index, np.random.default_rng(index)) for index in range(10)]


@pytest.mark.parametrize("values", ["numbers", "uuids"])
@pytest.mark.parametrize(
    ("kind", "hidden", "wanted"), [("single", 1, 1), ("multi_key", 4, 1), ("multi_value", 4, 4), ("multi_query", 4, 4)]
)
def test_needles_can_be_found_from_the_text(kind, hidden, wanted, values):
    for problem in haystacks(kind, task__options__values=values)[1]:
        text = "".join(problem.chunks)
        needles = re.findall(r"code for (\w+) is ([\w-]+)\.", text)
        assert len(needles) == hidden and len(problem.targets) == len(problem.evidence) == wanted
        assert {code for name, code in needles if name in problem.question} == set(problem.targets)
        assert {text[item.start : item.end].split()[-1][:-1] for item in problem.evidence} == set(problem.targets)
        assert abs(len(text) - 1400) < 50


def test_running_the_assignments_in_order_gives_the_variables():
    for problem in haystacks("variable_tracking")[1]:
        held = {}
        for name, source in re.findall(r"Set (\w+) to (\w+)\.", "".join(problem.chunks)):
            held[name] = source if source.isdigit() else held[source]
        assert len(held) == 10 and {n for n, value in held.items() if value in problem.question} == set(problem.targets)


@pytest.mark.parametrize("documents", [1, 50])
def test_counting_gives_the_frequent_words_with_no_tie(documents):
    for problem in haystacks("frequent_words", documents)[1]:
        counts = collections.Counter(re.findall(r"\w+", "".join(problem.chunks)))
        rarest = min(counts.pop(word) for word in problem.targets)
        assert len(problem.targets) == 3 and rarest > max(counts.values(), default=0)


def test_the_score_is_the_share_of_whole_targets():
    task, [problem, *_] = haystacks("multi_value")
    first, second, *_ = problem.targets
    assert task.score(Episode(problem, answer=f"It is {first}. Or 1{second}."))["found"] == 0.25
    assert task.score(Episode(problem, answer=problem.answers[0]))["found"] == 1


def test_the_config_warm_starts_from_the_needles():
    experiment = build(tiny.smoke("ruler"))
    assert experiment.config.name == "ruler-smoke"
    assert any("secret code" in sample.call.reply.text for sample in Teacher(experiment).lesson(1)[0])
