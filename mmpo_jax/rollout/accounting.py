"""The runner's own record of each call, which no agent can alter: the tokens spent, and how the context changed.

An episode's stats have `peak_tokens` and `total_tokens` (the largest and the sum of prompt plus reply),
`prompt_tokens` (the mean) and `dependency` (the sum of `reply * (prompt + reply / 2)`).
"""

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
        self.calls += 1
        self.read += prompt
        self.written += reply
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
    """The diff of two contexts: the messages `removed` and `added`. Each is `at` its index in its own context."""
    old = [(message.role, plain_text(message.content)) for message in before]
    new = [(message.role, plain_text(message.content)) for message in after]
    removed = []
    added = []
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if change != "equal":
            removed += [{"at": at, "role": old[at][0], "text": old[at][1]} for at in range(old_start, old_end)]
            added += [{"at": at, "role": new[at][0], "text": new[at][1]} for at in range(new_start, new_end)]
    return {"removed": removed, "added": added}


def contexts(audit: Iterable[Mapping[str, Any]]) -> Iterator[list[Message]]:
    """Yields the messages that each call of an episode saw, as plain text, rebuilt from the episode's `audit` log.

    The log has an entry for each call: the prompt's `tokens`, the messages `removed` and `added` (each `at` its
    place, with `role` and `text`), and the `reply`. An edit that ends its episode stands only as the last `reply`.
    """
    context: list[Message] = []
    for entry in audit:
        gone = {message["at"] for message in entry["removed"]}
        context = [message for place, message in enumerate(context) if place not in gone]
        for message in entry["added"]:
            context.insert(message["at"], Message(message["role"], message["text"]))
        yield context
