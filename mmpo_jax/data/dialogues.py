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
    answers: tuple[str, ...]  # none if the conversation does not answer it
    evidence: tuple[str, ...] = ()  # ids of turns
    kind: str = ""
    date: datetime.datetime | None = None
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def dated(self) -> str:
        return f"({self.date:%Y-%m-%d}) {self.question}" if self.date else self.question


@dataclasses.dataclass(frozen=True)
class Conversation:
    id: str
    sessions: tuple[Session, ...]
    questions: tuple[Question, ...] = ()
