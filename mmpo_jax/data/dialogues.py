"""The one form that all conversations are read into."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Utterance:
    id: str  # unique in its conversation
    speaker: str
    text: str

    def __str__(self) -> str:
        return f"{self.speaker}: {self.text}"


@dataclasses.dataclass(frozen=True)
class Session:
    date: datetime.datetime
    turns: tuple[Utterance, ...]


@dataclasses.dataclass(frozen=True)
class Question:
    id: str
    question: str
    answers: tuple[str, ...]  # empty if the conversation does not answer it
    evidence: tuple[str, ...] = ()  # ids of turns
    kind: str = ""
    date: datetime.datetime | None = None
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def dated(self) -> str:
        """The question, after its date if it has one."""
        return f"({self.date:%Y-%m-%d}) {self.question}" if self.date else self.question


@dataclasses.dataclass(frozen=True)
class Conversation:
    """A conversation over several sessions, with questions about it.

    Attributes:
        id: Its id in the file, or a number if it has none.
        sessions: Sorted by date. Each has a `date` and `turns`, and each turn an `id`, a `speaker` and a `text`.
        questions: Each has an `id`, the `question`, its `answers`, and the ids of the turns that are its `evidence`.
    """

    id: str
    sessions: tuple[Session, ...]
    questions: tuple[Question, ...] = ()
