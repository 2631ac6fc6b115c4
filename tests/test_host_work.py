"""Work on the host is done once, by one host, and gives what doing it everywhere would."""

import collections
import concurrent.futures
import dataclasses
import pathlib
import threading

import numpy as np
import pytest
from jax.experimental import multihost_utils

from benchmarks import host as benchmark
from mmpo_jax import hosts
from mmpo_jax.agents import Overwrite
from mmpo_jax.algorithms.probe import Probe
from mmpo_jax.backends.scripted import scripted_call
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation import evaluate
from mmpo_jax.experiment import problems as heldout
from mmpo_jax.experiment.models import Model
from mmpo_jax.rollout import Problem
from mmpo_jax.rollout.requests import GREEDY
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.runs.files import read_lines
from mmpo_jax.tasks import Reading, Task
from mmpo_jax.tasks.hotpot import Hotpot
from mmpo_jax.training import batches
from tests import tiny


@pytest.fixture
def on_three_hosts(monkeypatch):
    """Runs a function in a thread for each host, with only the network replaced. Gives the results and bytes sent."""
    local, barrier, pieces, sent = threading.local(), threading.Barrier(3, timeout=60), [None] * 3, []

    def allgather(piece):
        pieces[local.index] = piece
        sent.append(piece.tobytes())
        barrier.wait()
        gathered = np.stack(pieces)
        barrier.wait()
        return gathered

    def run(function):
        def as_host(index):
            local.index = index
            return function()

        with monkeypatch.context() as patch, concurrent.futures.ThreadPoolExecutor(3) as pool:
            patch.setattr(multihost_utils, "process_allgather", allgather)
            patch.setattr(hosts, "count", lambda: 1 if hosts._alone.get() else 3)
            patch.setattr(hosts, "index", lambda: 0 if hosts._alone.get() else local.index)
            return list(pool.map(as_host, range(3))), b"".join(sent)

    return run


class Drawn(Task):
    """Notes each problem that it builds."""

    def __init__(self, kind="reading", characters=20):
        self.kind, self.characters, self.built = kind, characters, []

    def size(self, split):
        return 20

    def problem(self, split, index, rng):
        self.built.append(index)
        fields = {"id": str(index), "question": f"{rng.integers(10**9)}?"}
        if self.kind == "other":
            return Problem(**fields)
        if self.kind == "faulty" and index == 3:
            raise UserError("Problem 3 is faulty.")
        extra = {"lock": threading.Lock()} if self.kind == "locked" else {}
        return Reading(**fields, chunks=("é" * index, "x" * self.characters), extra=extra)

    def score(self, episode):
        return {}

    def longest(self, split):
        return [15, 2]


class Echo:
    """A backend whose reply depends on the whole request."""

    can_score, context = True, 8192

    def __init__(self, codec):
        self.codec = codec

    def respond(self, requests, sampling):
        records = [scripted_call(one, f"{one.prompt.sum()} {sum(one.seed)}", self.codec) for one in requests]
        return [dataclasses.replace(record, entropy=float(record.prompt.sum())) for record in records]


@pytest.mark.parametrize(("kind", "builds"), [("reading", 7), ("locked", 7 + 3 * 7), ("other", 7 + 3 * 7)])
def test_a_reading_is_built_by_one_host_and_what_cannot_travel_by_each(on_three_hosts, kind, builds):
    task, plain = Drawn(kind), Drawn(kind)
    by_host, _ = on_three_hosts(lambda: batches.problems(task, 7, (5, 0), 2))
    expected = [
        plain.problem("train", index, np.random.default_rng([2, 5, 0, 2, number])).question
        for number, index in enumerate(batches.indices(20, 7, (5, 0), 2))
    ]
    assert [[problem.question for problem in problems] for problems in by_host] == [expected] * 3
    assert len(task.built) == builds


def test_every_host_learns_of_a_problem_that_one_cannot_build(on_three_hosts):
    def build():
        with pytest.raises(UserError, match="Problem 3 is faulty"):
            heldout.heldout_problems(Drawn("faulty"), 20)

    on_three_hosts(build)


@pytest.mark.parametrize("collective", [False, True])
def test_three_hosts_get_one_hosts_episodes_and_send_each_prompt_once(on_three_hosts, collective):
    problems, backend, agent = heldout.heldout_problems(Drawn(), 2), Echo(tiny.codec()), Overwrite(tiny.smoke())
    backend.collective = collective

    def play():
        groups = run_episodes(agent, problems, backend, GREEDY, group_size=2)  # leaves the third host with nothing
        Probe().measure(groups, backend)
        return [
            vars(episode) | {"calls": [(call.prompt.tobytes(), call.reply, call.turn) for call in episode.calls]}
            for group in groups
            for episode in group
        ]

    alone = play()
    by_host, sent = on_three_hosts(play)
    assert by_host == [alone] * 3
    assert len({turn.entropy for episode in alone for turn in episode["turns"]}) > 4
    end_of_answer_prompt = alone[0]["calls"][-1][0][-120:]
    assert 0 < sent.count(end_of_answer_prompt) <= len(alone)
    first_memory = alone[0]["calls"][0][1].text
    assert (first_memory.encode() in sent) != collective


def test_evaluate_builds_each_problem_once_for_all_methods_and_counts_its_tokens(tmp_path, monkeypatch):
    config = tiny.smoke(eval__lengths=(2, 3), eval__problems=3, rollout__max_rows=2)
    built, build = collections.Counter(), Hotpot.problem

    def counting(task, split, index, rng):
        built[task, index] += 1
        return build(task, split, index, rng)

    def after_the_checks(record):
        monkeypatch.setattr(Hotpot, "problem", counting)

    monkeypatch.setattr("mmpo_jax.evaluation.by_length.announce", after_the_checks)
    monkeypatch.setattr(Model, "backend", lambda setup, *_: Echo(setup.codec))
    evaluate(config, tmp_path)
    assert list(built.values()) == [1] * 6
    for config.task.documents in (2, 3):
        problems = heldout.heldout_problems(Hotpot(config, tiny.codec()), 3)
        expected = [(problem.id, len("".join(problem.chunks).encode())) for problem in problems]  # a token for a byte
        files = list(tmp_path.glob(f"*/*_{config.task.documents}.jsonl"))
        assert [[(row["id"], row["tokens"]) for row in read_lines(file)] for file in files] == [expected] * 3


def test_problems_that_there_is_no_room_to_keep_are_built_again(monkeypatch):
    monkeypatch.setattr(heldout, "_KEPT_CHARACTERS", 2500)
    task = Drawn(characters=1000)
    shared = heldout.SharedProblems(task, tiny.codec())
    first = shared.between(0, 5)
    assert shared.between(1, 5) == first[1:] and len(task.built) == 5 + 3
    assert [counted.problem for counted in first] == heldout.heldout_problems(task, 5)


@pytest.mark.parametrize(("characters", "expected"), [(20, [*range(8), 15]), (5_000_000, [2, 15])])
def test_the_longest_problems_are_always_rehearsed_and_the_first_unless_they_are_huge(characters, expected):
    assert [int(problem.id) for problem in heldout.rehearsed_problems(Drawn(characters=characters), "eval")] == expected


def test_the_benchmarks_pod_folds_the_same_calls_as_one_host(capsys):
    config, counts = tiny.smoke(algorithm__problems=5, agent__memory_tokens=400), []
    for pod_hosts in (1, 3):
        benchmark.time_step(config, np.arange(5000, dtype=np.int32) % 90, pod_hosts)
        counts.append(capsys.readouterr().out.partition("hosts: ")[2].partition(" tokens")[0])
    assert counts[0] == counts[1] != ""


def test_stretched_text_has_enough_different_documents_and_says_so(tmp_path, capsys):
    source = pathlib.Path(tmp_path, "one.json")
    source.write_text('[{"question": "q", "answer": "a", "context": [["A", ["the cat"]], ["B", ["the dog"]]]}]')
    benchmark.stretch([str(source)], 5, tmp_path / "more.jsonl")
    texts = [text for row in read_lines(tmp_path / "more.jsonl") for _, [text] in row["context"]]
    assert texts == ["the cat", "the dog", "the cata", "the doga", "the catb", "the dogb"]
    assert "STRETCHED" in capsys.readouterr().out
