"""What the runner notes of each call, where no agent can reach it: the tokens spent, and how the context changed."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mmpo_jax.rollout.prompts import Message, plain_text


@dataclasses.dataclass
class Usage:
    calls: int = 0
    read: int = 0
    written: int = 0
    peak: int = 0
    dependency: float = 0.0

    def add(self, prompt: int, reply: int) -> None:
        self.calls, self.read, self.written = self.calls + 1, self.read + prompt, self.written + reply
        self.peak = max(self.peak, prompt + reply)
        self.dependency += reply * (prompt + reply / 2)

    def stats(self) -> dict[str, float]:
        return {
            "peak_tokens": self.peak,
            "total_tokens": self.read + self.written,
            "prompt_tokens": self.read / max(self.calls, 1),
            "dependency": self.dependency,
        }


def changes(before: Sequence[Message], after: Sequence[Message]) -> dict[str, list[dict[str, Any]]]:
    """The messages `removed`, each `at` its old place, and those `added`, each at its new one."""
    old, new = ([(message.role, plain_text(message.content)) for message in side] for side in (before, after))
    removed, added = list[int](), list[int]()
    for change, *span in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if change != "equal":
            removed += range(*span[:2])
            added += range(*span[2:])
    return {
        name: [{"at": place, "role": side[place][0], "text": side[place][1]} for place in places]
        for name, side, places in (("removed", old, removed), ("added", new, added))
    }


def contexts(audit: Iterable[Mapping[str, Any]]) -> Iterator[list[Message]]:
    """Rebuilds the messages that each call of an episode saw, from its audit log."""
    context: list[Message] = []
    for entry in audit:
        gone = {message["at"] for message in entry["removed"]}
        context = [message for place, message in enumerate(context) if place not in gone]
        for message in entry["added"]:
            context.insert(message["at"], Message(message["role"], message["text"]))
        yield context
