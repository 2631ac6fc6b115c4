"""Reads chats for supervised fine-tuning (SFT): records of the form {"messages": [{"role", "content"}, ...]}."""

import json
import os
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from mmpo_jax.data.fields import as_list, plain_key
from mmpo_jax.data.records import read_records
from mmpo_jax.errors import UserError


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Mapping[str, Any]


class Said(NamedTuple):
    """One message of a chat."""

    role: str
    text: str
    calls: tuple[ToolCall, ...] = ()


Transcript = list[Said]


def read_transcripts(path: str | os.PathLike[str]) -> list[Transcript]:
    transcripts = []
    for place, record in read_records(path):
        messages = _field(record, "messages")
        if not isinstance(messages, list):
            raise UserError(f'{place}: it has no list of messages. Write {{"messages": [{{"role", "content"}}, ...]}}.')
        transcript = [_said(message, f"{place}: message {number}") for number, message in enumerate(messages, 1)]
        if all(said.role != "assistant" for said in transcript[1:]):
            raise UserError(f"{place}: it has no assistant message to learn after its prompt. Add one or remove it.")
        transcripts.append(transcript)
    return transcripts


def _said(message: Any, place: str) -> Said:
    role = _field(message, "role")
    content = _field(message, "content")
    calls = tuple(_tool_call(call, place) for call in as_list(_field(message, "tool_calls") or []))
    if content is None and calls:
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        raise UserError(f"{place} needs a role and a content, both text. Mend it.")
    if plain_key(role) not in ("system", "user", "assistant", "tool"):
        raise UserError(f"{place} has the role {role!r}. Use system, user, assistant or tool.")
    return Said(plain_key(role), unicodedata.normalize("NFC", content), calls)


def _tool_call(call: Any, place: str) -> ToolCall:
    """Reads a call in OpenAI's format (arguments in a JSON string) or in that of transformers (a dict)."""
    function = _field(call, "function") or call
    name = _field(function, "name")
    arguments = _field(function, "arguments") or {}
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        arguments = json.loads(unicodedata.normalize("NFC", text))
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise UserError(f"{place} has a tool call without a name and an object of arguments. Mend it.")
    return ToolCall(str(_field(call, "id")), name, {key: item for key, item in arguments.items() if item is not None})


def _field(record: Any, name: str) -> Any:
    if not isinstance(record, dict):
        return None
    return next((value for key, value in record.items() if plain_key(key) == name), None)
