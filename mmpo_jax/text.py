"""Reads text as people save it, in any common encoding, without holding it whole."""

import codecs
import gzip
import io
import json
import os
import pathlib
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator

from mmpo_jax.errors import UserError

_BLOCK = 1 << 16
_HELD = 8  # characters at a block's end that an accent in the next block may yet join


def detect_encoding(blocks: Callable[[], Iterable[bytes]], path: str | os.PathLike[str]) -> str:
    """The encoding in which all of a file's `blocks()` can be read."""
    encoding = json.detect_encoding(next(iter(blocks()), b"")[:4])
    if (line := _first_bad_line(blocks(), encoding)) is None:
        return encoding
    # Windows-1252 is the usual legacy encoding, but a file with any valid multi-byte UTF-8 in it is damaged UTF-8.
    only_ascii = all(map(str.isascii, codecs.iterdecode(blocks(), "utf-8", "ignore")))
    if encoding == "utf-8" and only_ascii and _first_bad_line(blocks(), "cp1252") is None:
        return "cp1252"
    raise UserError(f"{path}, line {line}: not valid {encoding} text. Save the file as UTF-8.")


class TextFile:
    """A plain or gzipped text file, checked from end to end before any of it is used."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = pathlib.Path(path).expanduser()
        if self._path.exists() and not self._path.is_file():
            raise UserError(f"{path} is not a regular file. Save the text as one.")
        if next(self._bytes(), b"").startswith((b"%PDF-", b"PK\x03\x04")):
            raise UserError(f"{path} is a PDF or an archive, such as a Word file. Save it as plain text.")
        self._encoding, self.characters = detect_encoding(self._bytes, path), 0
        for block in self.blocks():
            if "\0" in block:
                raise UserError(f"{path} holds binary data. Name a plain text file.")
            self.characters += len(block)

    def blocks(self) -> Iterator[str]:
        """The text in order, with composed accents (NFC) and `\\n` for every line ending."""
        newlines, held = io.IncrementalNewlineDecoder(None, translate=True), ""
        for block in codecs.iterdecode(self._bytes(), self._encoding):
            text = unicodedata.normalize("NFC", held + newlines.decode(block))
            yield text[:-_HELD]
            held = text[-_HELD:]
        yield (held + newlines.decode("", final=True)).removesuffix("\x1a")

    def _bytes(self) -> Iterator[bytes]:
        try:
            with self._path.open("rb") as file:
                stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
                yield from iter(lambda: stream.read(_BLOCK), b"")
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"Cannot read {self._path}: {cause}. Check the path.") from error


def _first_bad_line(blocks: Iterable[bytes], encoding: str) -> int | None:
    line = 1
    try:
        for text in codecs.iterdecode(blocks, encoding):
            line += text.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None
