"""What a prompt is made of: template text, untrusted text and earlier replies."""

import dataclasses
import string
from collections.abc import Collection, Iterator
from typing import TypeAlias

from mmpo_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Reply:
    """What the model wrote. Put in a later prompt, it keeps the ids that were sampled."""

    text: str
    ids: tuple[int, ...]  # without the stop token
    truncated: bool = False  # the token budget ran out


@dataclasses.dataclass(frozen=True)
class Template:
    """Text that the programmer wrote: the only kind in which `<tool_call>` and the like are control tokens."""

    text: str

    def fill(self, **fields: "Content") -> tuple["Part", ...]:
        """Puts content in the `{name}` places. The content is never read as a template itself."""
        parts: list[Content] = []
        for literal, name, _, _ in string.Formatter().parse(self.text):
            parts += [Template(literal)] if name is None else [Template(literal), fields[name]]
        return tuple(flatten(tuple(parts)))

    def check(self, key: str, required: Collection[str], optional: Collection[str] = ()) -> "Template":
        """Refuses a template from the config key `key` that has the wrong places."""
        try:
            names = {name for _, name, _, _ in string.Formatter().parse(self.text) if name is not None}
        except ValueError as error:
            raise UserError(f"{key} is not a valid template: {error}. Write a literal brace twice.") from None
        if unknown := sorted(names - {*required, *optional}):
            allowed = ", ".join(f"{{{name}}}" for name in [*required, *optional])
            raise UserError(f"{key} has the place {{{unknown[0]}}}. Use {allowed}; write a literal brace twice.")
        if missing := sorted(set(required) - names):
            raise UserError(f"{key} lacks the place {{{missing[0]}}}. Add it.")
        return self


# A plain string is untrusted: whatever it holds stays text.
Part: TypeAlias = str | Template | Reply
Content: TypeAlias = "Part | tuple[Content, ...]"


@dataclasses.dataclass(frozen=True)
class Message:
    role: str
    content: Content


def system(*content: Content) -> Message:
    return Message("system", content)


def user(*content: Content) -> Message:
    return Message("user", content)


def assistant(*content: Content) -> Message:
    return Message("assistant", content)


def flatten(content: Content) -> Iterator[Part]:
    if isinstance(content, Part):
        yield content
    elif isinstance(content, tuple | list):
        for item in content:
            yield from flatten(item)
    else:
        raise TypeError(f"a prompt is made of str, Template and Reply, not {type(content).__name__}")


def plain_text(content: Content) -> str:
    return "".join(part if isinstance(part, str) else part.text for part in flatten(content))
