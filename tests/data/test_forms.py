"""The forms, containers and limits of question files."""

import csv
import gzip
import io
import itertools
import json
import pickle
import random
import tracemalloc

import pyarrow.parquet
import pytest

from mmpo_jax.data import Document, Example, json_stream, limits, read_conversations, read_qa
from mmpo_jax.data.dates import read_date
from mmpo_jax.data.fields import Malformed
from mmpo_jax.errors import UserError
from mmpo_jax.text import decode

ROWS = [
    ["Question", " answer ", "context"],
    ["Café, or; not?", "NA", 'She said "no".\nThen left.'],
    ["Who?", "007", "x" * 200_000],
]
TABLE = [Example(str(n), q, (a,), (Document("", c),)) for n, (q, a, c) in enumerate(ROWS[1:])]
TWO = (Document("A", "One."), Document("B", "Two.\n\nDocument 9:\nstays"))
NUMBERED = "Document 1:\nA\nOne.\n\nDocument 2:\nB\nTwo.\n\nDocument 9:\nstays"


def spelt(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def from_content(content, **options):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_qa(tmp_path / "data", **options)

    return from_content


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_table_however_it_was_saved(read, delimiter, encoding):
    untidy = [
        ["[2024] Quiz, a draft"],
        ["Question", "", ""],
        [],
        *ROWS[:2],
        ["", "", ""],
        [name.upper() for name in ROWS[0]],
        ROWS[2],
        [],
    ]
    assert read(spelt(ROWS, delimiter).encode(encoding)) == TABLE
    assert read(gzip.compress(spelt(untidy, delimiter).encode(encoding))) == TABLE


@pytest.mark.parametrize("cell", ['["a b", "it\'s"]', "['a b', \"it's\"]", "['a b' \"it's\"]"])
def test_a_list_in_a_cell(read, cell):
    [example] = read(spelt([["question", "answers", "context"], ["q", cell, '{"my": "own JSON"}']]))
    assert example.answers == ("a b", "it's") and example.documents == (Document("", '{"my": "own JSON"}'),)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("question,answer\nWho?,Ann\nWho, then?,Bo\n", "line 3: 3 cell"),
        ("question,answer\nWho?,Ann\nTotal\n", "line 3: 1 cell"),
        ('question,answer\n"Who?,Ann\nWhy?,Bo\n', "line 2: a broken quote"),
        ('question,answer\n"a\nb",c\n,Bo\n', r"record 2 \(line 4\): it has no question"),
        ("question,answer,answer\nWho?,a,b\n", "two columns named 'answer'"),
        ("question,answer\nq,a\n\nanswer,question,context\na,q,c\n", "line 4: a second, different header"),
        ('question\tcontext\nq1\t"He said\nq2\tit is over."\n', "line 2: a broken quote"),
        ('{"question": "a"} {"query": "b", "paragraphs": []}', "record 2: it has no question"),
        ("Who?,Ann\n", "a header that names one of: question"),
        ("question,answer\n", "no records"),
        (b"PK\x03\x04", "Excel"),
        ('[{"question": "a"} {"question": "b"}]', "broken JSON"),
        ('[{"question": "a"},', "broken JSON"),
        ('{"data": [{"paragraphs": [{"qas": [{"question": "a"}, {"id": 1}]}]}]}', "question 2: it has no question"),
    ],
)
def test_what_is_ambiguous_or_broken_is_placed(read, content, named):
    with pytest.raises(UserError, match=named):
        read(content)


def test_squad_in_both_forms(read):
    context = "Ann ran. She won in 1990. Then she left."
    answer = {"text": "1990", "answer_start": 20}
    questions = [
        {"id": "a", "question": "When?", "answers": [answer] * 2},
        {"id": "b", "question": "Why?", "answers": []},
    ]
    original = read(
        {"version": "2", "data": [{"title": "Ann", "paragraphs": [{"context": context, "qas": questions}]}]}
    )
    columns = [{key: [one[key] for one in q["answers"]] for key in answer} for q in questions]
    hub = read(
        [q | {"title": "Ann", "context": context, "answers": own} for q, own in zip(questions, columns, strict=True)]
    )
    documents = (Document("Ann", context),)
    wanted = [Example("a", "When?", ("1990",), documents, ("She won in 1990.",)), Example("b", "Why?", (), documents)]
    assert original == hub == wanted


def test_2wiki_and_flashrag(read):
    context = {"title": ["A"], "content": [["One.", "Two."]]}
    facts = {"title": ["A"], "sent_id": [1]}
    flash = {"question": "q", "golden_answers": ["a"], "metadata": {"context": context, "supporting_facts": facts}}
    wiki = {"question": "q", "answer": "a", "context": '[["A", ["One.", "Two."]]]', "supporting_facts": '[["A", 1]]'}
    for example in read([flash, wiki]):
        assert (example.answers, example.documents, example.supporting) == (
            ("a",),
            (Document("A", "One. Two."),),
            ("Two.",),
        )


def test_memagent_s_files(read, tmp_path):
    row = {"prompt": [{"role": "user", "content": "q"}], "context": NUMBERED, "reward_model": {"ground_truth": ["a"]}}
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), parquet)
    assert read(parquet.getvalue()) == read(gzip.compress(parquet.getvalue())) == [Example("0", "q", ("a",), TWO)]
    asked = {"input": "q", "answers": ["a"], "index": 0, "num_docs": 2}
    assert read([asked | {"context": NUMBERED}])[0].documents == TWO
    with pytest.raises(UserError, match=r"task\.corpus"):
        read([asked | {"context": [1, 0]}])
    dev = tmp_path / "dev"
    dev.write_text(json.dumps([{"context": [["B", ["b", " c"]], ["A", ["a"]], ["A", ["a"]]]}]))
    assert read([asked | {"context": [1, 0]}], paragraphs=dev)[0].documents == (
        Document("B", "b c"),
        Document("A", "a"),
    )


def test_a_folder_or_a_glob_of_shards(tmp_path):
    for name in ("part-10.jsonl", "part-2.jsonl", "README.md", ".hidden", "_SUCCESS"):
        (tmp_path / name).write_text(json.dumps({"question": name}))
    (tmp_path / "part-3.jsonl").touch()
    for path in (tmp_path, tmp_path / "part-*"):
        assert [(one.id, one.question) for one in read_qa(path)] == [("0", "part-2.jsonl"), ("1", "part-10.jsonl")]
    (tmp_path / "licenses_qa.jsonl").write_text('{"question": "May I?"}')
    assert read_qa(tmp_path)[0].question == "May I?"
    with pytest.raises(UserError, match="There is no file"):
        read_qa(tmp_path / "other-*")
    for split in ("training", "eval"):
        (tmp_path / f"{split}.csv").touch()
    with pytest.raises(UserError, match="several splits"):
        read_qa(tmp_path)


def test_json_reads_the_same_wherever_its_blocks_end(monkeypatch):
    monkeypatch.setattr(json_stream, "_AHEAD", 1)
    values = [{"a": [1.5e-3, -float("inf"), None, True], "b": 'é\\"\n😀'}, {"c": {"d": "x" * 50}}, {}]
    rng = random.Random(0)
    for text in (json.dumps(values, indent=1), "\n".join(map(json.dumps, values))):
        for _ in range(100):
            cuts = [0, *sorted(rng.sample(range(len(text)), 40)), len(text)]
            assert list(json_stream.read_json((text[a:b] for a, b in itertools.pairwise(cuts)), "")) == values


def test_json_that_strict_parsers_reject(read):
    joined = '[{"question": "a\tb", "answer": NaN},]\n\ufeff{"question": "c", "score": Infinity}'
    assert [(one.question, one.answers) for one in read(joined)] == [("a\tb", ()), ("c", ())]


def test_an_encoding_is_decided_by_the_whole_file():
    assert "".join(decode(iter([b"plain\r", b"\ncaf\xe9"]), "")) == "plain\ncafé"
    assert "".join(decode(iter([b"plain caf\xc3", b"\xa9"]), "")) == "plain café"
    assert "".join(decode(iter(["„Ich weiß“, schön".encode("cp1252")]), "")) == "„Ich weiß“, schön"
    for blocks in ([b"caf\xe9 \n", "é".encode()], ["café\n".encode(), b"\xe9 "]):
        with pytest.raises(UserError, match="line 2: not valid"):
            list(decode(iter(blocks), ""))


@pytest.mark.parametrize(
    ("opening", "more"), [('{"question": "', "x"), ('{"a": [', "1,"), ("question\n", "x"), ('question\n"', "x\n")]
)
def test_an_endless_record_is_refused_at_the_limit(opening, more, monkeypatch):
    monkeypatch.setattr(limits, "CHARACTERS", 1 << 21)
    monkeypatch.setattr(
        "mmpo_jax.data.records.read_bytes",
        lambda path: itertools.chain([opening.encode()], itertools.repeat(more.encode() * 9999)),
    )
    with pytest.raises(UserError, match="more than 2,097,152 characters"):
        read_qa("endless")


def test_the_limits_lie_above_the_longest_context(read):
    assert len(read({"question": "q", "context": "word " * 3_500_000})[0].documents[0].text) > 17_000_000
    assert read('{"question": "q", "a": ' + "[" * 99 + "]" * 99 + "}")
    with pytest.raises(UserError, match="nested more than 100"):
        read('{"question": "q", "a": ' + "[" * 100 + "]" * 100 + "}")


def test_a_large_file_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("mmpo_jax.data.examples._IN_MEMORY", 1 << 16)
    (tmp_path / "data").write_text(json.dumps([{"question": str(n), "context": "x" * 40_000} for n in range(1000)]))
    tracemalloc.start()
    examples = read_qa(tmp_path / "data")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8_000_000 and examples[500:][-1].question == "999"
    assert pickle.loads(pickle.dumps(examples[:2] + examples[-1:])) == [examples[0], examples[1], examples[999]]


@pytest.mark.parametrize(
    "text",
    [
        "May 30, 2024 9:56 PM",
        "30/05/2024 21:56",
        "5/30/2024 21:56",
        "30.05.2024 21:56",
        "30.05.24 21:56",
        "2024-05-30 21.56",
        "Thu, 30 May 2024 23:56:00 +0200",
        "Thu May 30 2024 23:56:00 GMT+0200 (CEST)",
        "30th May 2024 at 21:56",
    ],
)
def test_other_spellings_of_a_date(text):
    assert str(read_date(text)) == "2024-05-30 21:56:00"


@pytest.mark.parametrize(
    "text", ["01/02/2024", "May 30", "21:56", "24-05-30", "45000", "2024-05-30 21:56 CST", "2024-05-30 21:56 (PST)"]
)
def test_a_date_is_never_guessed(text):
    with pytest.raises(Malformed):
        read_date(text)


def test_a_conversation_as_a_table(tmp_path):
    rows = [
        ["Date", "Speaker", "Text", "Question", "Answer"],
        ["1.2.2024", "Ann", "007", "", ""],
        ["", "", "", "Who?", "NA"],
    ]
    (tmp_path / "chat").write_bytes(spelt(rows, ";").encode("utf-16"))
    [chat] = read_conversations(tmp_path / "chat")
    assert (chat.sessions[0].date.month, str(chat.sessions[0].turns[0]), chat.questions[0].answers) == (
        2,
        "Ann: 007",
        ("NA",),
    )


def test_a_newest_first_export_with_parts_and_dates_inside(tmp_path):
    parts = {"content_type": "text", "parts": ["I moved to Denver"]}
    messages = [
        {"role": "user", "content": parts, "create_time": "2024-05-30 21:00"},
        {"role": "user", "content": "I live in Boston", "create_time": "2024-05-30 09:00"},
    ]
    asked = {"question": "Where?", "golden_answers": ["Denver"], "date": "2024-06-01", "role": "user", "content": "Hi"}
    (tmp_path / "chat").write_text(json.dumps([{"messages": messages}, asked]))
    [chat] = read_conversations(tmp_path / "chat")
    assert [turn.text for own in chat.sessions for turn in own.turns] == ["I live in Boston", "I moved to Denver", "Hi"]
    assert (chat.sessions[0].date.hour, chat.questions[0].answers, chat.questions[0].date.month) == (9, ("Denver",), 6)


def test_answers_as_pandas_and_parquet_store_them(read):
    assert [one.answers for one in read("question,answer\nq,\"['a', 'b']\"\nq,\"[1, 2]\"")] == [("a", "b"), ("[1, 2]",)]
    table = pyarrow.table({"question": ["q"], "answer": pyarrow.array([3.1], "float32"), "answers": [[float("nan")]]})
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(table, parquet)
    assert read(parquet.getvalue())[0].answers == ("3.1",)
