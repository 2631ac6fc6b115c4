"""Reads questions with their documents, in the forms that docs/data.md lists."""

import contextlib
import functools
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmpo_jax.data.examples import Document, Example, spool
from mmpo_jax.data.fields import (
    ANSWER_KEYS,
    Malformed,
    as_list,
    as_rows,
    as_structure,
    as_text,
    named_fields,
    placed,
    plain_key,
    read_answers,
)
from mmpo_jax.data.qa_forms import plain_records
from mmpo_jax.data.records import read_records
from mmpo_jax.errors import UserError

Paragraph = tuple[str, list[str], bool]  # its title, its sentences, and whether it is marked as supporting

_DOCUMENT_KEYS = ("context", "paragraphs", "documents")
_USED_KEYS = {"id", "_id", "question", "supporting_facts", *ANSWER_KEYS, *_DOCUMENT_KEYS}
_nfc = functools.partial(unicodedata.normalize, "NFC")
_COLUMNS = ("question", "input", "prompt", "answer", "answers", "context")


def read_qa(path: str | os.PathLike[str], *, paragraphs: str | os.PathLike[str] = "") -> Sequence[Example]:
    """Reads questions with their answers and documents. docs/data.md lists the formats.

    Args:
        path: A file, a folder, a glob or `tfds:NAME[@SPLIT]`. Files are JSON, JSON Lines, parquet, CSV or TSV.
        paragraphs: HotpotQA's dev split. Needed only for MemAgent's files that hold indices of its paragraphs.

    Returns:
        The examples in file order. A large set is kept in a temporary file, and each example is loaded on access.

    Raises:
        UserError: A file or record cannot be read, or there are no questions. The message names the first fault.
    """
    pool = functools.cache(lambda: _pool(paragraphs))

    def examples() -> Iterator[Example]:
        count = 0
        for place, record in read_records(path, _COLUMNS):
            with placed(place):
                for part, plain in enumerate(plain_records(record, pool)):
                    with placed(f"{place}, question {part + 1}" if part else place):
                        yield _example(plain, default_id=str(count))
                    count += 1
        if not count:
            raise UserError(f"{path} holds no questions. Name a file that does.")

    return spool(examples())


def _pool(path: str | os.PathLike[str]) -> list[str]:
    """The distinct paragraphs of a HotpotQA file, sorted, which is the order that MemAgent's indices refer to."""
    if not path:
        raise Malformed("its context points at the paragraphs of HotpotQA's dev split. Name that file in task.corpus")
    texts: set[str] = set()
    for place, record in read_records(path, _COLUMNS):
        with placed(place):
            for title, sentences, _ in _paragraphs(_fields(record).get("context", [])):
                texts.add(f"{title}\n{''.join(sentences)}")
    return sorted(texts)


def _example(record: Mapping[str, Any], default_id: str) -> Example:
    fields = _fields(record)
    question = as_text(fields.get("question", ""), "the question").strip()
    if not question:
        raise Malformed(f"it has no question (its keys are {', '.join(record)})")
    listed = [fields[key] for key in _DOCUMENT_KEYS if key in fields]
    if len(listed) > 1:
        raise Malformed(f"it has more than one of {', '.join(_DOCUMENT_KEYS)}")
    paragraphs = _paragraphs(listed[0] if listed else [])
    supporting = [sentence for _, sentences, marked in paragraphs if marked for sentence in sentences]
    for title, index in map(_fact, as_rows(as_structure(fields.get("supporting_facts", [])))):
        # The fullwiki setting may lack a gold paragraph, and a few released facts point past its end.
        supporting += [
            sentences[index]
            for name, sentences, _ in paragraphs
            if _nfc(name).strip() == title and index < len(sentences)
        ]
    return Example(
        id=as_text(fields.get("id", fields.get("_id", default_id)), "the id").strip(),
        question=question,
        answers=tuple(read_answers(fields)),
        documents=tuple(Document(_nfc(title).strip(), _nfc(_join(sentences))) for title, sentences, _ in paragraphs),
        supporting=tuple(dict.fromkeys(filter(None, (_nfc(sentence).strip() for sentence in supporting)))),
        extra={key: value for key, value in record.items() if plain_key(key) not in _USED_KEYS},
    )


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return named_fields(record, _USED_KEYS)


def _paragraphs(context: Any) -> list[Paragraph]:
    """The paragraphs of a context. A string is one paragraph, unless it parses as a list of them."""
    if isinstance(context, str):
        with contextlib.suppress(Malformed):
            parsed = as_structure(context)
            if isinstance(parsed, list) or (isinstance(parsed, dict) and isinstance(parsed.get("title"), list)):
                return list(map(_paragraph, as_rows(parsed)))
    return list(map(_paragraph, as_rows(context)))


def _paragraph(entry: Any) -> Paragraph:
    match _fields(entry) if isinstance(entry, dict) else entry:
        case str(text):
            return "", [text], False
        case [title, body]:
            marked = False
        case ({"sentences": body} | {"paragraph_text": body} | {"text": body} | {"content": body}) as fields:
            title = fields.get("title", "")
            marked = str(fields.get("is_supporting")).lower() in ("true", "1")
        case _:
            raise Malformed(f"the document {entry!r:.60} is not text, [title, sentences] or {{title, text}}")
    title, *sentences = (
        text if isinstance(text, str) else as_text(text, "a document's text") for text in [title, *as_list(body)]
    )
    return title, sentences, marked


def _fact(entry: Any) -> tuple[str, int]:
    match _fields(entry) if isinstance(entry, dict) else entry:
        case [title, index] | {"title": title, "sent_id": index} if as_text(index, "a sentence number").isdecimal():
            return as_text(title, "a title").strip(), int(index)
    raise Malformed(f"the supporting fact {entry!r:.60} is not a title and a sentence number")


def _join(sentences: Sequence[str]) -> str:
    """Joins sentences, with a space where there is none. Most of HotpotQA's already start with one."""
    pieces: list[str] = []
    for sentence in filter(None, sentences):
        if pieces and not pieces[-1][-1].isspace() and not sentence[0].isspace():
            pieces.append(" ")
        pieces.append(sentence)
    return "".join(pieces).strip()
