"""Streams text files in UTF-8, UTF-16, UTF-32 or Windows-1252, gzipped or not.

The choice between UTF-8 and Windows-1252 is made here because none of these libraries reads the same files:

- `codecs` does the decoding, but must be told the encoding, and Windows-1252 has no byte-order mark.
- charset-normalizer 3.5 reads Windows-1252 "Muñoz" as "Muńoz". Limited to our encodings, it still rejects a UTF-8 log
  with colour codes, or with a looser threshold takes "Café" for UTF-16. It also needs the whole file in memory.
- chardet 7.8 looks only at the start of a file, so it misreads LifelongAgentBench's UTF-8 "Park Güell".

Both detectors also turn UTF-8 with one damaged byte into wrong letters, where `decode` reports the line.
"""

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

_BLOCK = 1 << 16  # bytes read at once
_HELD = 8  # characters held back from each block, in case the next one starts with a combining accent
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # `surrogateescape` decodes invalid bytes to this range
# A non-ASCII character that shows the file to be UTF-8. Two rare ranges do not count, because Windows-1252's É or ß
# before a closing quote happens to be valid UTF-8 for them.
_SURELY_UTF8 = re.compile("[^\0-\x7f\u0240-\u027f\u07c0-\u07ff\udc80-\udcff]")
_NOT_TEXT = (b"%PDF-", b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # the first bytes of PDF, ZIP and old Office files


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
    """Decodes UTF-8, -16, -32 or Windows-1252, with `\\n` for every line ending. `path` is for error messages."""
    first = next(blocks, b"")
    if first.startswith(_NOT_TEXT):
        raise UserError(f"{path} is a PDF or an archive, such as a Word or Excel file. Save it as plain text or CSV.")
    encoding = json.detect_encoding(first[:4])
    errors = "surrogateescape" if encoding == "utf-8" else "strict"
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    seen_utf8 = False
    seen_cp1252 = False
    try:
        for text in codecs.iterdecode(itertools.chain([first], blocks), encoding, errors):
            if encoding == "utf-8" and not text.isascii():
                if _SURELY_UTF8.search(text):
                    seen_utf8 = True
                if _NOT_UTF8.search(text):
                    seen_cp1252 = True
                if seen_utf8 and seen_cp1252:  # signs of both mean damaged UTF-8
                    raise UnicodeEncodeError(encoding, text, 0, 0, "")
                if seen_cp1252:
                    text = text.encode("utf-8", errors).decode("cp1252")
            if "\0" in text:
                raise UserError(f"{path} holds binary data. Name a text file.")
            line += text.count("\n")
            yield newlines.decode(text)
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        block = error.object if isinstance(error.object, str) else error.object.decode("latin-1")
        bad_byte = _NOT_UTF8.search(block)
        line += block.count("\n", 0, bad_byte.start() if bad_byte else error.start)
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
        yield held.removesuffix("\x1a")  # the DOS end-of-file mark

    def read(self) -> str:
        """The whole text as one string."""
        return "".join(self.blocks())
