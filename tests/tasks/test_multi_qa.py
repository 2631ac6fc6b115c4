import concurrent.futures
import contextlib
import http.server
import json
import threading

import numpy as np
import pytest

from mmpo_jax.data import Document
from mmpo_jax.data.corpus import read_corpus
from mmpo_jax.errors import UserError
from mmpo_jax.tasks.multi_qa import MultiQa
from mmpo_jax.tasks.objectives import search
from mmpo_jax.tasks.retrieval import Bm25, Server
from tests import tiny
from tests.agents.acting import CODEC, agent, mission, play

HITS = json.dumps({"result": [[{"document": {"contents": '"Oslo"\nA city.'}, "score": 1.5}]]})


def task(**overrides):
    return MultiQa(tiny.smoke("multi_qa", **overrides), CODEC)


def first(made):
    return made.problem("eval", 0, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("said", "em", "f1"),
    [
        ("Oslo; the red cat", 2, 2),
        ("oslo;cat;", 1, 1 + 2 / 3),
        ("red cat; Oslo", 0, 0),
        ("Oslo", 0, 0),
        ("Oslo;;x", 0, 0),
    ],
)
def test_scores_are_summed_and_need_one_answer_for_each_question(said, em, f1):
    scores = mission(golds=(("Oslo",), ("dog", "red cat"))).scores(said)
    assert scores == pytest.approx({"em": em, "f1": f1, "mean_em": em / 2, "mean_f1": f1 / 2, "success": em == 2})


def test_bm25_ranks_as_the_formula_does():
    rng, words = np.random.default_rng(0), [f"word{number}" for number in range(12)]
    texts = [rng.choice(words, rng.integers(2, 30)).tolist() for _ in range(40)]
    counts, lengths = np.array([[text.count(w) for w in words[:2]] for text in texts]), np.array(list(map(len, texts)))
    idf = np.log1p((40 - (counts > 0).sum(0) + 0.5) / ((counts > 0).sum(0) + 0.5))
    scores = (idf * counts / (counts + 1.5 * (0.25 + 0.75 * lengths[:, None] / lengths.mean()))).sum(1)
    index = Bm25([" ".join(text) for text in texts])
    np.testing.assert_allclose(scores[index.search("The WORD0, word1?", 99)], np.sort(scores[scores > 0])[::-1], 1e-5)
    assert index.search("unknown the", 3) == index.search("", 3) == []


@pytest.mark.parametrize(("objectives", "turns"), [(1, 6), (2, 6), (4, 6), (8, 20), (16, 20), (24, 25)])
def test_the_teacher_succeeds_within_the_turns(objectives, turns):
    problem, player = first(task(task__objectives=objectives)), agent("consolidate", memory_tokens=400)
    episode = play(player, player.demonstrate(problem).replies, problem)
    assert problem.scores(episode.answer)["em"] == len(set(problem.id.split("+"))) == objectives
    assert problem.turns == turns


def test_on_real_questions_the_search_finds_a_supporting_paragraph(real_data):
    made = task(task__train_data=real_data / "hotpotqa/train_200.jsonl", task__objectives=1)
    found = []
    for index, example in enumerate(made._splits["train"].examples):
        problem = made.problem("train", index, np.random.default_rng(0))
        page = problem.environment().step(search(problem.question)).text
        found.append(any(sentence in page for sentence in example.supporting))
    assert np.mean(found) > 0.8


def test_a_corpus_replaces_the_paragraphs_and_counts_in_the_fingerprint(tmp_path):
    records = [{"id": 1, "contents": '"Oslo"\nA cold city.'}, {"Title": "Lima", "Text": "A dry city."}, {"text": 7}]
    path = tmp_path / "corpus.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    assert read_corpus(path) == [Document("Oslo", "A cold city."), Document("Lima", "A dry city."), Document("", "7")]
    made = task(task__corpus=path)
    assert first(made).environment().step(search("dry")).text == "Lima: A dry city."
    path.write_text(json.dumps(records[0]))
    assert made.describe("eval")["fingerprint"] != task(task__corpus=path).describe("eval")["fingerprint"]
    path.write_text('{"body": "x"}')
    with pytest.raises(UserError, match=r"record 1.*neither"):
        read_corpus(path)


@contextlib.contextmanager
def serving(*answers):
    """A loopback server that gives each (status, body) in turn, and hangs for None."""
    asked, release = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            answer = answers[len(asked) - 1]
            if answer is None:
                release.wait()
                return
            self.send_response(answer[0])
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(answer[1].encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            release.set()
            server.shutdown()


def test_a_server_is_retried_after_an_error_and_a_time_out():
    with serving((503, ""), None, (200, HITS)) as (url, asked):
        problem = first(task(task__retrieval_url=url, task__options__timeout=1.0))
        assert problem.environment().step(search("é?")).text == "Oslo: A city."
    assert asked == [("/retrieve", {"queries": ["é?"], "topk": 3, "return_scores": True})] * 3


def test_a_search_that_its_episode_gave_up_on_is_not_sent(monkeypatch):
    monkeypatch.setattr("mmpo_jax.tasks.retrieval._CONNECTIONS", 1)
    with serving(None) as (url, asked), concurrent.futures.ThreadPoolExecutor() as pool:
        server = Server(url, 1.5, 0, patience=0.05)
        searches = [pool.submit(server, "query", 3) for _ in range(3)]
        assert all(isinstance(one.exception(), ConnectionError) for one in searches) and len(asked) == 1


@pytest.mark.parametrize("answer", [(500, ""), (404, ""), (307, ""), (200, "<html>"), (200, '{"result": [[3]]}')])
def test_a_broken_server_is_no_empty_result(answer):
    with serving(answer) as (url, asked), pytest.raises(ConnectionError, match=url):
        Server(url, 5.0, 0)("query", 3)
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"task__objectives": 0}, "task.objectives"),
        ({"task__objectives": 1001}, "1 to 1000"),
        ({"task__options__top_k": 0}, "top_k"),
        ({"task__retrieval_url": "nowhere"}, "http://"),
        ({"task__retrieval_url": "http://me:secret@server.invalid"}, "password"),
        ({"task__retrieval_url": "http://server.invalid", "task__corpus": "x"}, "Keep one"),
    ],
)
def test_mistakes(overrides, named):
    with pytest.raises(UserError, match=named):
        task(**overrides)
