import numpy as np
import pytest

from benchmarks.experience import simulate
from mmpo_jax.banks import Bank, ExperienceMemory
from mmpo_jax.errors import UserError


@pytest.fixture
def bank(tmp_path):
    with Bank(tmp_path / "bank", "words") as bank:
        yield bank


def play(memory, success, lesson, steps=1, task="count the books"):
    memory.learn(task, memory.recall(task), success, lesson, steps=steps)
    return {lesson.text: (round(lesson.q, 3), lesson.updates) for lesson in memory.lessons()}


def test_a_failure_that_helps_is_promoted_and_outlives_the_next(bank):
    memory = ExperienceMemory(bank)
    assert play(memory, False, "first") == {"first": (0.5, 0)}
    assert play(memory, True, "plan", 3) == {"first": (0.65, 1), "plan": (0.5, 0)}
    assert not memory.would_keep("count the books", True, 3) and memory.would_keep("count the books", True, 2)
    assert play(memory, False, "second") == {"first": (0.455, 2), "plan": (0.35, 1), "second": (0.455, 0)}
    stats = memory.stats()
    assert (stats["store_size"], stats["cold_q_ratio"], stats["feedback_density"]) == (3, 1 / 3, 1)


@pytest.mark.parametrize(("method", "kept"), [("romerl", {"short"}), ("romerl_guarded", {"plan", "second"})])
def test_the_guard_keeps_a_plan_that_has_earned_its_q(bank, method, kept):
    memory = ExperienceMemory(bank, method)
    play(memory, True, "plan", 3)
    play(memory, True, "second", 3)
    assert memory.would_keep("count the books", True, 1) == (method == "romerl")
    assert set(play(memory, True, "short", 1)) == kept


@pytest.mark.parametrize(
    ("method", "standardise", "leader"),
    [("romerl", None, "other"), ("romerl", True, "own"), ("romerl_guarded", None, "own"), ("memrl", False, "other")],
)
def test_unstandardised_q_outweighs_the_small_lead_of_a_tasks_own_lesson(tmp_path, method, standardise, leader):
    vectors = {"own": [1, 0], "other": [0.9, 0.436], "poor": [0.9, -0.436]}
    with Bank(tmp_path / "bank", lambda texts: np.array([vectors.get(text, [0, 1]) for text in texts])) as bank:
        memory = ExperienceMemory(bank, method, standardise=standardise)
        for task in vectors:
            memory.learn(task, [], True, task)
        for lesson in memory.lessons()[1:]:
            memory.learn("elsewhere", [lesson], lesson.text == "other", None)
        assert memory.recall("own")[0].text == leader


@pytest.mark.parametrize(("method", "first"), [("memrl", (0.755, 2)), ("rag", (0.5, 0)), ("no_memory", None)])
def test_the_baselines(bank, method, first):
    memory = ExperienceMemory(bank, method)
    *_, held = (play(memory, True, text) for text in "abc")
    assert held.get("a") == first and len(held) == 3 * bool(first)


def test_retrieval_crosses_tasks_above_the_threshold_and_weighs_q(bank):
    memory = ExperienceMemory(bank, threshold=0.5)
    for task in ("count the red books", "count the old books", "sing"):
        memory.learn(task, [], True, task)
    memory.learn("other", memory.recall("count the red books")[:1], True, None)
    assert [lesson.text for lesson in memory.recall("count the books")] == [
        "count the red books",
        "count the old books",
    ]
    with pytest.raises(UserError, match="kept by romerl"):
        ExperienceMemory(bank, "memrl")


def test_with_a_simulated_actor_memrl_grows_and_rewards_useless_lessons_while_romerl_is_bounded():
    memrl, romerl = ([*simulate(method, 0, tasks=20, epochs=8)][-1].metrics for method in ("memrl", "romerl"))
    assert memrl["store_size"] == 160 and romerl["store_size"] <= 80
    assert memrl["useless_above_start"] > 0 and romerl["cold_q_ratio"] < memrl["cold_q_ratio"]


def test_with_a_simulated_actor_the_guard_keeps_the_store_bounded():
    guarded = [*simulate("romerl_guarded", 0, tasks=20, epochs=8)][-1].metrics
    assert 0 < guarded["store_size"] <= 80
