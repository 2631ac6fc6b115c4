"""Reads chat transcripts for the warm start: records of the form {"messages": [{"role", "content"}, ...]}."""

import os
import unicodedata
from typing import Any

from mmpo_jax.data.records import plain_key, read_records
from mmpo_jax.errors import UserError

Transcript = list[tuple[str, str]]  # (role, content)


def read_transcripts(path: str | os.PathLike[str]) -> list[Transcript]:
    transcripts = []
    for place, record in read_records(path):
        messages = _field(record, "messages")
        if not isinstance(messages, list):
            raise UserError(f'{place}: it has no list of messages. Write {{"messages": [{{"role", "content"}}, ...]}}.')
        transcript = []
        for number, message in enumerate(messages, 1):
            role, content = _field(message, "role"), _field(message, "content")
            if not (isinstance(role, str) and isinstance(content, str)):
                raise UserError(f"{place}: message {number} needs a role and a content, both text. Mend it.")
            if plain_key(role) not in ("system", "user", "assistant", "tool"):
                raise UserError(
                    f"{place}: message {number} has the role {role!r}. Use system, user, assistant or tool."
                )
            transcript.append((plain_key(role), unicodedata.normalize("NFC", content)))
        if all(role != "assistant" for role, _ in transcript[1:]):
            raise UserError(f"{place}: it has no assistant message to learn after its prompt. Add one or remove it.")
        transcripts.append(transcript)
    return transcripts


def _field(record: Any, name: str) -> Any:
    fields = record.items() if isinstance(record, dict) else ()
    return next((value for key, value in fields if plain_key(key) == name), None)
