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
