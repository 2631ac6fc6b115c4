"""Reads JSON one value at a time: the items of an array, or any number of documents in a row, as in JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from mmpo_jax.data import limits
from mmpo_jax.errors import UserError

_GAP = re.compile(r"[\s\ufeff\x1a]*")
_AHEAD = 1 << 20  # characters read at once
_LONGEST_TOKEN = 16  # a value that is cut inside a number, a keyword or an escape fails this near its end


def read_json(blocks: Iterator[str], path: str) -> Iterator[Any]:
    window = _Window(blocks, path)
    while opening := window.peek():
        if opening != "[":
            yield window.value()
            continue
        window.at += 1
        while window.peek() != "]":
            yield window.value()
            if window.peek() not in (",", "]"):
                raise window.broken("Expecting ',' or ']'", window.at)
            window.at += window.peek() == ","
        window.at += 1


class _Window:
    def __init__(self, blocks: Iterator[str], path: str) -> None:
        self._blocks, self._path, self._text, self._line, self.at = blocks, path, "", 1, 0
        self._decoder = json.JSONDecoder(strict=False, object_pairs_hook=_object)

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self.at = gap.end() if (gap := _GAP.match(self._text, self.at)) else self.at
            if self.at < len(self._text) or not self._grow():
                return self._text[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self.at)
                break
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_TOKEN
                if cut and len(self._text) - self.at > limits.CHARACTERS:
                    raise limits.too_large(self._place(self.at)) from None
                if not (cut and self._grow()):
                    raise self.broken(error.msg, error.pos) from None
            except RecursionError:
                raise limits.too_deep(self._place(self.at)) from None
            except ValueError as error:
                raise self.broken(str(error), self.at) from None
        if end - self.at > limits.CHARACTERS:
            raise limits.too_large(self._place(self.at))
        if sum(self._text.count(bracket, self.at, end) for bracket in "[{") > limits.DEPTH and _is_too_deep(value):
            raise limits.too_deep(self._place(self.at))
        self.at = end
        return value

    def broken(self, cause: str, at: int) -> UserError:
        return UserError(f"{self._place(at)}: broken JSON ({cause}). Mend it, or save the file again.")

    def _grow(self) -> bool:
        """What is unread grows fourfold, so that parsing a long value again and again stays linear."""
        more, unread = list[str](), len(self._text) - self.at
        wanted = min(max(_AHEAD, 3 * unread), limits.CHARACTERS + 1 - unread)
        for block in self._blocks:
            more.append(block)
            if (wanted := wanted - len(block)) <= 0:
                break
        if any(more):
            self._line += self._text.count("\n", 0, self.at)
            self._text, self.at = "".join([self._text[self.at :], *more]), 0
        return any(more)

    def _place(self, at: int) -> str:
        line = self._line + self._text.count("\n", 0, at)
        return f"{self._path}, line {line}"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and (clashes := [key for key, value in pairs if fields[key] != value]):
        raise ValueError(f"the key {clashes[0]!r} has two values")
    return fields


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)
