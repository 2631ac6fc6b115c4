"""Reads questions with their documents: HotpotQA (original and Hub forms), MuSiQue, or a plain table."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mmpo_jax.data.examples import Document, Example
from mmpo_jax.data.fields import Malformed, as_list, as_text, named_fields, placed
from mmpo_jax.data.records import plain_key, read_records

_ANSWER_KEYS = ("answer", "answers", "golden_answers", "answer_aliases")
_DOCUMENT_KEYS = ("context", "paragraphs", "documents")
_USED_KEYS = {"id", "_id", "question", "supporting_facts", *_ANSWER_KEYS, *_DOCUMENT_KEYS}


def read_qa(path: str | os.PathLike[str]) -> Sequence[Example]:
    """Every record of a file, or a `UserError` that names the first one that cannot be read."""
    examples: list[Example] = []
    for place, record in read_records(path):
        with placed(place):
            examples.append(_example(record, default_id=str(len(examples))))
    return examples


def _example(record: Mapping[str, Any], default_id: str) -> Example:
    fields = _fields(record)
    if not (question := as_text(fields.get("question", ""), "the question").strip()):
        raise Malformed(f"it has no question (its keys are {', '.join(record)})")
    listed = [fields[key] for key in _DOCUMENT_KEYS if key in fields]
    if len(listed) > 1:
        raise Malformed(f"it has more than one of {', '.join(_DOCUMENT_KEYS)}")
    answers = [as_text(answer, "an answer").strip() for key in _ANSWER_KEYS for answer in as_list(fields.get(key, []))]
    paragraphs = [_paragraph(entry) for entry in _rows(listed[0] if listed else [])]
    supporting = [sentence for _, sentences, marked in paragraphs if marked for sentence in sentences]
    for title, index in map(_fact, _rows(fields.get("supporting_facts", []))):
        # The fullwiki setting may lack a gold paragraph, and a few released facts point past its end.
        supporting += [
            sentences[index] for name, sentences, _ in paragraphs if name == title and index < len(sentences)
        ]
    return Example(
        id=as_text(fields.get("id", fields.get("_id", default_id)), "the id"),
        question=question,
        answers=tuple(dict.fromkeys(filter(None, answers))),
        documents=tuple(Document(title, _join(sentences)) for title, sentences, _ in paragraphs),
        supporting=tuple(dict.fromkeys(filter(None, map(str.strip, supporting)))),
        extra={key: value for key, value in record.items() if plain_key(key) not in _USED_KEYS},
    )


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return named_fields(record, _USED_KEYS)


def _rows(value: Any) -> list[Any]:
    """A list's entries. The Hub stores a list of objects as an object of lists."""
    if not (isinstance(value, dict) and all(isinstance(column, list) for column in value.values())):
        return as_list(value)
    if len({len(column) for column in value.values()}) > 1:
        raise Malformed(f"the lists {', '.join(value)} differ in length")
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def _paragraph(entry: Any) -> tuple[str, list[str], bool]:
    """Its title, its sentences, and whether it is marked as supporting."""
    match _fields(entry) if isinstance(entry, dict) else entry:
        case str(text):
            return "", [text], False
        case [title, body]:
            marked = False
        case ({"sentences": body} | {"paragraph_text": body} | {"text": body}) as fields:
            title, marked = fields.get("title", ""), str(fields.get("is_supporting")).lower() in ("true", "1")
        case _:
            raise Malformed(f"the document {entry!r:.60} is not text, [title, sentences] or {{title, text}}")
    return (
        as_text(title, "a title").strip(),
        [as_text(sentence, "a document's text") for sentence in as_list(body)],
        marked,
    )


def _fact(entry: Any) -> tuple[str, int]:
    match _fields(entry) if isinstance(entry, dict) else entry:
        case [title, index] | {"title": title, "sent_id": index} if as_text(index, "a sentence number").isdecimal():
            return as_text(title, "a title").strip(), int(index)
    raise Malformed(f"the supporting fact {entry!r:.60} is not a title and a sentence number")


def _join(sentences: Sequence[str]) -> str:
    """HotpotQA's later sentences usually bring their own leading space; other files' do not."""
    text = ""
    for sentence in filter(None, sentences):
        text += sentence if sentence[0].isspace() or text[-1:].isspace() else f" {sentence}"
    return text.strip()
