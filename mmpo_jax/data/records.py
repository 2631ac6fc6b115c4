"""Reads a file of records by its content: JSON, JSON Lines or parquet, gzipped or not, in any common encoding."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from mmpo_jax.errors import UserError
from mmpo_jax.text import detect_encoding

_BETWEEN_VALUES = re.compile(r"[\s\ufeff\x1a]*")


def read_records(path: str | os.PathLike[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each record, after the words that place it in an error message."""
    try:
        content = epath.Path(path).expanduser().read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the path.") from error
    if content.startswith(b"PAR1"):
        values = _parquet(content, path)
    else:
        values = _json(content.decode(detect_encoding(lambda: [content], path)), path)
    number = 0
    for number, record in enumerate(values, 1):
        if not isinstance(record, dict):
            raise UserError(f"{path}, record {number}: {record!r:.40} has no named fields. Make each record an object.")
        yield f"{path}, record {number}", record
    if not number:
        raise UserError(f"{path} holds no records. Name a file that does.")


def plain_key(key: str) -> str:
    """A key as the readers spell it, whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _json(text: str, path: str | os.PathLike[str]) -> Iterator[Any]:
    """The values of one array, or of any number of documents in a row, of which JSON Lines is a case."""
    decoder, position = json.JSONDecoder(strict=False, object_pairs_hook=_object), 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < len(text):
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", None) or text.count("\n", 0, gap.end()) + 1
            cause = getattr(error, "msg", error)
            raise UserError(f"{path}, line {line}: broken JSON ({cause}). Give JSON, JSON Lines or parquet.") from None
        yield from value if isinstance(value, list) else [value]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and (clashes := [key for key, value in pairs if fields[key] != value]):
        raise ValueError(f"the key {clashes[0]!r} has two values")
    return fields


def _parquet(content: bytes, path: str | os.PathLike[str]) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).iter_batches(batch_size=1024):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is a damaged parquet file ({error}). Write or download it again.") from error
