"""The one form that all question-answering data is read into."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Document:
    title: str
    text: str


@dataclasses.dataclass(frozen=True)
class Example:
    id: str
    question: str
    answers: tuple[str, ...]
    documents: tuple[Document, ...]
    supporting: tuple[str, ...] = ()  # sentences of the documents that the answer rests on
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the record's other columns


def fingerprint(examples: Iterable[Example]) -> str:
    """A hash of the content, which is the same however the file was named or saved."""
    digest = hashlib.sha256()
    for example in examples:
        documents = [(document.title, document.text) for document in example.documents]
        content = example.id, example.question, example.answers, documents, example.supporting, example.extra
        digest.update(json.dumps(content, default=str, sort_keys=True).encode())
    return digest.hexdigest()[:16]
