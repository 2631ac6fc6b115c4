import gzip
import json

import pyarrow.parquet
import pytest

from mmpo_jax.data import Document, Example, read_qa
from mmpo_jax.errors import UserError

ORIGINAL = {
    "_id": "007",
    "question": "Café?",
    "answer": "NA",
    "level": "easy",
    "context": [["A", ["One.", " Two."]], ["B", ["Three.", "Four."]]],
    "supporting_facts": [["A", 1], ["B", 0], ["B", 9], ["Absent", 0]],
}
HUB = {
    "id": "007",
    "question": "Café?",
    "answer": "NA",
    "level": "easy",
    "context": {"title": ["A", "B"], "sentences": [["One.", " Two."], ["Three.", "Four."]]},
    "supporting_facts": {"title": ["A", "B"], "sent_id": [1, 0]},
}
EXAMPLE = Example(
    "007",
    "Café?",
    ("NA",),
    (Document("A", "One. Two."), Document("B", "Three. Four.")),
    ("Two.", "Three."),
    {"level": "easy"},
)
LINE = json.dumps(ORIGINAL, ensure_ascii=False)
SAVED = {
    "array": json.dumps([ORIGINAL, HUB], indent=2).encode(),
    "lines with a mark, CRLF and blanks": f"{LINE}\r\n\r\n{LINE}\r\n".encode("utf-8-sig"),
    "utf-16": f"{LINE}\n{LINE}".encode("utf-16"),
    "windows-1252": f"{LINE}\n{LINE}".encode("cp1252"),
    "decomposed accents": f"{LINE}\n{LINE}".replace("é", "e\u0301").encode(),
    "gzip": gzip.compress(f"{LINE}\n{LINE}".encode()),
    "loose keys": f"{LINE}\n{LINE}".replace('"question"', '" Question"')
    .replace("supporting_f", "Supporting F")
    .encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, how):
    (tmp_path / "data").write_bytes(SAVED[how])
    assert read_qa(tmp_path / "data") == [EXAMPLE, EXAMPLE]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([HUB]), tmp_path / "data.json")
    assert read_qa(tmp_path / "data.json") == [EXAMPLE]


def test_numbers_are_answers_and_a_test_split_has_none(tmp_path):
    (tmp_path / "data").write_text('{"question": "q", "answers": [0, 1.5, 1969.0]} {"question": "q", "answer": null}')
    assert [(example.id, example.answers) for example in read_qa(tmp_path / "data")] == [
        ("0", ("0", "1.5", "1969")),
        ("1", ()),
    ]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "no records"),
        (f"{LINE}\n{LINE[:30]}".encode(), "line 2: broken JSON"),
        (LINE.encode() + b"\n\xff\xfa", "line 2: not valid"),
        (f'{LINE}\n{{"query": "q"}}'.encode(), "record 2: it has no question"),
        (b'[{"question": "q", "context": [7]}]', "record 1: the document 7"),
        (b'{"question": "q", "answer": "a", "answer": "b"}', "two values"),
        (b'{"question": "q", "context": {"title": ["a"], "sentences": []}}', "differ in length"),
        (b"[1]", "record 1"),
        (b"[" * 100_000, "nested more than 100"),
        (b"PAR1 cut", "damaged parquet"),
        (gzip.compress(LINE.encode())[:-9], "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_the_place(tmp_path, content, named):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(UserError, match=named):
        read_qa(tmp_path / "data")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("hotpotqa/train_200.jsonl", 200),
        ("hotpotqa/dev_500.jsonl", 500),
        ("hotpotqa/train_100.json", 100),
        ("hotpotqa/hub_form_10.json", 10),
        ("hotpotqa/hub_form_lines_10.json", 10),
        ("musique/train_100.json", 100),
    ],
)
def test_real_files(real_data, name, count):
    examples = read_qa(real_data / name)
    assert len({example.id for example in examples}) == count
    assert all(example.answers for example in examples) and any(example.supporting for example in examples)
    for example in examples:
        assert all(any(sentence in document.text for document in example.documents) for sentence in example.supporting)
