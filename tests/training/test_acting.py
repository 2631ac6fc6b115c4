import json

import pytest

from mmpo_jax.config import load_config
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation import evaluate, report
from mmpo_jax.experiment.building import build
from mmpo_jax.reporting import tables
from mmpo_jax.rollout import contexts
from mmpo_jax.runs import run_config
from mmpo_jax.runs.files import read_lines
from mmpo_jax.runs.results import claim_results
from mmpo_jax.tasks.objectives import Search
from mmpo_jax.training import train
from mmpo_jax.training.warm_start import Teacher
from tests.agents.test_fractured import Dice
from tests.tiny import smoke


@pytest.mark.slow
def test_mmpo_trains_the_prune_agent_in_a_flaky_environment_and_the_run_keeps_every_edit(tmp_path, monkeypatch):
    def step(self, action):
        if action.arguments.get("query", "").endswith("7"):
            raise OSError("down")
        return working(self, action)

    working = Search.step
    monkeypatch.setattr(Search, "step", step)
    monkeypatch.setattr("mmpo_jax.agents.acting.choose_syntax", lambda name, codec: Dice())
    sizes = {"algorithm__group_size": 16, "agent__max_turns": 4, "agent__memory_tokens": 4, "saved_groups": 1}
    config = smoke("lookup", algorithm__name="mmpo", warm_start__steps=0, steps=1, eval__temperature=1.0, **sizes)
    row = train(config, tmp_path).metrics[1]
    assert row["failed_episodes"] > 0 and row["train/bad_calls"] > 0 and row["belief_entropy"] > 0
    assert row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0

    logs = [line["audit"] for line in read_lines(tmp_path / "audit" / "step_000001.jsonl")]
    assert len(logs) == 32
    for log, episode in zip(logs, read_lines(tmp_path / "trajectories" / "step_000001.jsonl"), strict=False):
        assert [entry["tokens"] for entry in log] == [call["prompt_tokens"] for call in episode["calls"]]
        assert sum(bool(entry["removed"]) for entry in log) == len(episode["turns"])
        assert list(contexts(log))[-1][0].content == episode["question"]
    removed = [entry["removed"][-1]["text"] for log in logs[:16] for entry in log if entry["removed"]]
    scores = evaluate(run_config(tmp_path, {"eval.lengths": "2"}))
    by_length, costs = tables.of_scores(scores)
    assert by_length.header[1] == "2 objectives"
    assert {"peak_tokens", "total_tokens", "dependency", "tool_calls"} <= set(costs.header)
    page = report([tmp_path]).read_text()
    assert "Live context of held-out" in page and any(f"<del>{text}</del>" in page for text in removed)


@pytest.mark.parametrize("name", ["memact", "multi_qa", "webshop", "lookup"])
def test_each_config_has_a_warm_start_whose_demonstrations_succeed(name):
    teacher = Teacher(build(smoke(name)))
    samples, failed = teacher.lesson(1)
    assert teacher.can_teach() and len(samples) >= 6 and not failed
    paper = load_config(name if name == "lookup" else f"{name}:paper_7b")
    assert paper.algorithm.segments == 16 * (name == "memact")


@pytest.mark.parametrize("name", ["prune", "consolidate"])
def test_the_direct_anchor_is_taught_the_true_answer_and_others_the_notes(name):
    direct, gap = (build(smoke("lookup", agent__name=name, algorithm__anchor=anchor)) for anchor in ("direct", "gap"))
    problem = direct.heldout[0]
    assert set(direct.agent.demonstrate(problem).probe_replies) == set(problem.answers)
    assert gap.agent.demonstrate(problem).probe_replies[-1] == problem.teacher()[-1].notes


def test_a_faulty_environment_costs_its_demonstration_and_a_teacher_that_never_succeeds_is_named(monkeypatch):
    with pytest.raises(UserError, match=r"No demonstration succeeds.*agent.live_tokens"):
        Teacher(build(smoke("lookup", agent__live_tokens=20))).lesson(1)
    teacher, resets = Teacher(build(smoke("lookup"))), iter([None, "", None, None])
    monkeypatch.setattr(Search, "reset", lambda self: next(resets))
    assert [(len(samples), failed) for samples, failed in map(teacher.lesson, (1, 2))] == [(5 + 2, 1), (0, 2)]


def test_evaluate_tries_again_what_an_outage_cost_and_tells_servers_apart(tmp_path, monkeypatch):
    config, resets = smoke("lookup", eval__problems=4), iter([None, "", None, None, "", "", ""])
    monkeypatch.setattr(Search, "reset", lambda self: next(resets))
    assert [evaluate(config, tmp_path)[0]["failed"] for _ in range(3)] == [3, 0, 0]
    [path] = tmp_path.glob("*/agent_2.jsonl")
    assert [row["id"] for row in read_lines(path)] == [problem.id for problem in build(config).heldout]
    folders = set()
    for port in (1, 2):
        with claim_results(
            build(smoke("multi_qa", task__retrieval_url=f"http://server.invalid:{port}")).record(), tmp_path
        ) as folder:
            folders.add(folder)
    assert len(folders) == 2


@pytest.mark.parametrize(
    ("config", "overrides", "named"),
    [
        ("memact", {"agent__memory_tokens": 5000}, "do not fit"),
        ("webshop", {"task__retrieval_url": "x"}, "does not use task.retrieval_url"),
        ("hotpot", {"task__objectives": 2}, "does not use task.objectives"),
        ("webshop", {"agent__name": "overwrite"}, "reads chunks"),
    ],
)
def test_mistakes(config, overrides, named):
    with pytest.raises(UserError, match=named):
        build(smoke(config, **overrides))


def called(id, name, **arguments):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": f"result {id}"}]


def teacher_of(tmp_path, *messages, config="memact"):
    (path := tmp_path / "chats.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": "Q?"}, *messages]})
    )
    return Teacher(build(smoke(config, warm_start__transcripts=path, warm_start__problems=1)))


def test_a_transcript_is_cut_at_its_prunes(tmp_path):
    prune = called("c", "prune_context", memory="of a", delete_ids=["a"])
    written = [{"role": "assistant", "content": "So:\nsearch[B]"}, {"role": "user", "content": "result b"}]
    teacher = teacher_of(
        tmp_path, *called("a", "search", query="A"), *written, *prune, {"role": "assistant", "content": "x[1]"}
    )
    decode, (samples, _) = teacher.experiment.codec.decode, teacher.lesson(1)
    replies = [call.reply.text for call, _ in samples]
    assert replies == ["search[A]", "So:\nsearch[B]", "prune_context[of a|1]", "answer[x[1]]"]
    assert ["result a" in decode(call.prompt) for call, _ in samples] == [False, True, True, False]
    assert "[2] result b" in decode(samples[-1].call.prompt)


def test_a_transcript_counts_down_from_the_tasks_own_turns(tmp_path):
    teacher = teacher_of(
        tmp_path, *called("a", "search", query="A"), *called("b", "answer", text=""), config="multi_qa"
    )
    assert "Turns left: 5" in teacher.experiment.codec.decode(teacher.lesson(1)[0][1].call.prompt)


@pytest.mark.parametrize(
    ("messages", "config", "named"),
    [
        (called("a", "fly"), "memact", "no such tool"),
        (called("a", "search", query="long" * 99), "memact", "agent.memory_tokens"),
        ([*called("a", "prune_context", memory="", delete_ids=["z"]), *called("b", "answer", text="")], "memact", "id"),
        ([called("a", "search", query="A")[0]] * 2, "multi_qa", "one result after each"),
        (called("a", "search", query="A"), "memact", "ends with search"),
        ([called("a", "answer", text="A")[0] | {"content": "search[x]"}], "memact", "another call"),
        (called("a", "search", query="A"), "hotpot", "only an agent that acts"),
    ],
)
def test_a_transcript_that_cannot_be_replayed_is_named(tmp_path, messages, config, named):
    with pytest.raises(UserError, match=f"chats.jsonl, record 1: .*{named}"):
        teacher_of(tmp_path, *messages, config=config).can_teach()
