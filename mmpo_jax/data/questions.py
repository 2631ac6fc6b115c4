"""The questions of a file of conversations, as a task uses them."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

from mmpo_jax.data.conversations import read_conversations
from mmpo_jax.data.dialogues import Conversation, Question
from mmpo_jax.errors import UserError, suggest


@dataclasses.dataclass(frozen=True)
class Asked:
    """Questions, each with its conversation, and the source and content hash that a run records for them."""

    source: str
    questions: Sequence[tuple[Conversation, Question]]
    fingerprint: str

    def describe(self) -> dict[str, Any]:
        return {"source": self.source, "examples": len(self.questions), "fingerprint": self.fingerprint}


def read_asked(path: str, kind: str = "") -> Asked:
    """All questions of a file, or those of one `kind`."""
    return choose_asked(path, read_conversations(path), kind)


def choose_asked(path: str, conversations: Sequence[Conversation], kind: str) -> Asked:
    """Like `read_asked`, for conversations that were already read from `path`."""
    every = [(conversation, question) for conversation in conversations for question in conversation.questions]
    if not every:
        raise UserError(f"{path} has conversations but no questions. Add some: docs/data.md shows how.")
    chosen = [(conversation, question) for conversation, question in every if kind in ("", question.kind)]
    if not chosen:
        kinds = {question.kind for _, question in every}
        raise UserError(f"{path} has no question of the kind {kind!r}. {suggest(kind, kinds)}")
    digest = hashlib.sha256(kind.encode())
    for conversation in conversations:
        digest.update(ascii(conversation).encode())
    source = f"{path}, {kind} questions" if kind else path
    return Asked(source, chosen, digest.hexdigest()[:16])
