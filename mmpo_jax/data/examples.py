"""The one form that all question-answering data is read into."""

import array
import dataclasses
import hashlib
import itertools
import json
import operator
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mmpo_jax.errors import UserError

_IN_MEMORY = 1 << 24  # bytes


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


class Examples(Sequence[Example]):
    """Reads each as it is used, and otherwise behaves as a tuple."""

    def __init__(self, read: Callable[[int], Example], indices: range) -> None:
        self._read, self._indices = read, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return Examples(self._read, chosen) if isinstance(chosen := self._indices[index], range) else self._read(chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))

    def __add__(self, other: Iterable[Example]) -> Sequence[Example]:
        return spool(itertools.chain(self, other))

    def __reduce__(self) -> tuple[Any, ...]:
        return spool, (list(self),)

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 1000 else f"<{len(self)} examples>"


def spool(examples: Iterable[Example]) -> Examples:
    """Keeps all but a small set in a temporary file that has no name, and that goes with the result."""
    file, ends, lock = tempfile.SpooledTemporaryFile(_IN_MEMORY), array.array("q", [0]), threading.Lock()  # noqa: SIM115

    def read(index: int) -> Example:
        with lock:
            file.seek(ends[index])
            return pickle.loads(file.read(ends[index + 1] - ends[index]))

    weakref.finalize(read, file.close)
    try:
        for example in examples:
            ends.append(ends[-1] + file.write(pickle.dumps(example)))
        file.flush()
    except OSError as error:
        raise UserError(f"Cannot keep the examples in {tempfile.gettempdir()}: {error}. Set TMPDIR.") from error
    return Examples(read, range(len(ends) - 1))


def fingerprint(examples: Iterable[Example]) -> str:
    """A hash of the content, which is the same however the file was named or saved."""
    digest = hashlib.sha256()
    for example in examples:
        documents = [(document.title, document.text) for document in example.documents]
        content = example.id, example.question, example.answers, documents, example.supporting, example.extra
        digest.update(json.dumps(content, default=str, sort_keys=True).encode())
    return digest.hexdigest()[:16]
