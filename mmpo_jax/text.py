"""Reads text as people save it, in any common encoding, without holding it whole."""

import codecs
import gzip
import io
import itertools
import json
import os
import pathlib
import re
import unicodedata
import zlib
from collections.abc import Iterator

from mmpo_jax.errors import UserError

_BLOCK = 1 << 16
_HELD = 8  # characters at a block's end that an accent in the next block may yet join
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of such a byte
# In Windows-1252, É or ß before a closing quote happens to be valid UTF-8, of a rare letter.
_SURELY_UTF8 = re.compile("[^\0-\x7f\u0240-\u027f\u07c0-\u07ff\udc80-\udcff]")
_NOT_TEXT = (b"%PDF-", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_bytes(path: pathlib.Path) -> Iterator[bytes]:
    """A file's content in blocks, unzipped if it is gzipped."""
    try:
        with path.open("rb") as file:
            buffered = file if isinstance(file, io.BufferedReader) else io.BufferedReader(file)  # type: ignore
            stream = gzip.GzipFile(fileobj=buffered) if buffered.peek(2).startswith(b"\x1f\x8b") else buffered
            yield from iter(lambda: stream.read(_BLOCK), b"")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the path.") from error


def decode(blocks: Iterator[bytes], path: str | os.PathLike[str]) -> Iterator[str]:
    """UTF-8, -16, -32 or Windows-1252, with `\\n` for every line ending."""
    if (first := next(blocks, b"")).startswith(_NOT_TEXT):
        raise UserError(f"{path} is a PDF or an archive, such as a Word or Excel file. Save it as plain text or CSV.")
    encoding, line, kinds = json.detect_encoding(first[:4]), 1, set[str]()
    newlines, errors = io.IncrementalNewlineDecoder(None, True), "surrogateescape" if encoding == "utf-8" else "strict"
    try:
        for text in codecs.iterdecode(itertools.chain([first], blocks), encoding, errors):
            if encoding == "utf-8" and not text.isascii():
                bad, good = _NOT_UTF8.search(text), _SURELY_UTF8.search(text)
                kinds |= {kind for kind, found in (("cp1252", bad), ("utf-8", good)) if found}
                if len(kinds) > 1:  # damaged UTF-8, and not Windows-1252
                    raise UnicodeEncodeError(encoding, text, 0, 0, "")
                text = text.encode("utf-8", errors).decode("cp1252") if "cp1252" in kinds else text
            if "\0" in text:
                raise UserError(f"{path} holds binary data. Name a text file.")
            line += text.count("\n")
            yield newlines.decode(text)
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        read = error.object if isinstance(error.object, str) else error.object.decode("latin-1")
        bad_byte = _NOT_UTF8.search(read)
        line += read.count("\n", 0, bad_byte.start() if bad_byte else error.start)
        raise UserError(f"{path}, line {line}: not valid {encoding} text. Save the file as UTF-8.") from None
    yield newlines.decode("", final=True)


class TextFile:
    """A plain or gzipped text file, checked from end to end before any of it is used."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = pathlib.Path(os.path.expanduser(path))
        if os.path.exists(self._path) and not self._path.is_file():
            raise UserError(f"{path} is not a regular file. Save the text as one.")
        self.characters = sum(map(len, self.blocks()))

    def blocks(self) -> Iterator[str]:
        """The text in order, with composed accents (NFC)."""
        held = ""
        for block in decode(read_bytes(self._path), self._path):
            text = unicodedata.normalize("NFC", held + block)
            yield text[:-_HELD]
            held = text[-_HELD:]
        yield held.removesuffix("\x1a")

    def read(self) -> str:
        return "".join(self.blocks())
