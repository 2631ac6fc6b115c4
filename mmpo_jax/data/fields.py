"""A record's fields, however their keys are spelt and their values typed."""

import ast
import contextlib
import datetime
import decimal
import functools
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mmpo_jax.errors import UserError

ANSWER_KEYS = ("answer", "answers", "golden_answers", "answer_aliases")

_STRUCTURE = re.compile(r"\s*(?:\[\s*[\[\]{\"'\d-]|\{\s*[\"'])")
_STRING = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(\s+(?=["']))?""")


class Malformed(Exception):
    """What is wrong with a record. Its reader adds the place."""


@contextlib.contextmanager
def placed(place: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise UserError(f"{place}: {error}. Mend or remove it; docs/data.md shows the forms.") from None


@functools.lru_cache(maxsize=1024)
def plain_key(key: str) -> str:
    """A key as the readers spell it, whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def named_fields(record: Mapping[str, Any], used: Collection[str]) -> dict[str, Any]:
    """The fields that have a value. Of the `used` keys, two spellings must agree."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if value is None or (isinstance(value, float) and math.isnan(value)):
            continue
        if fields.setdefault(plain_key(key), value) != value and plain_key(key) in used:
            raise Malformed(f"it gives {plain_key(key)} twice, with different values")
    return fields


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def read_answers(fields: Mapping[str, Any]) -> list[str]:
    """Under `answer`, only a list of quoted texts is taken for one: "[1, 2]" may be the answer itself."""
    answers = []
    for key in ANSWER_KEYS:
        given, listed = fields.get(key, []), as_structure(fields.get(key, []))
        quoted = isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed)
        for item in as_rows(listed if key != "answer" or quoted else given):
            item = named_fields(item, ()).get("text", item) if isinstance(item, dict) else item
            answers += [as_text(item, "an answer").strip() for item in named_fields({key: item}, ()).values()]
    return list(dict.fromkeys(filter(None, answers)))


def as_rows(value: Any) -> list[Any]:
    """A list's entries. The Hub stores a list of objects as an object of lists."""
    if not (isinstance(value, dict) and all(isinstance(column, list) for column in value.values())):
        return as_list(value)
    if len({len(column) for column in value.values()}) > 1:
        raise Malformed(f"the lists {', '.join(value)} differ in length")
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def as_structure(value: Any) -> Any:
    """The list or object that a text spells in JSON or Python, as a table's cell does. Anything else as it is."""
    if isinstance(value, str) and _STRUCTURE.match(value) and value.rstrip().endswith(("]", "}")):
        for parse in (json.loads, _literal):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _literal(text: str) -> Any:
    """NumPy prints strings with no comma between them, and Python would join them."""
    return json.loads(json.dumps(ast.literal_eval(_STRING.sub(lambda found: found[1] + "," * bool(found[2]), text))))


def as_text(value: Any, what: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if not isinstance(value, str | int | float | decimal.Decimal | datetime.date):
        raise Malformed(f"{what} is {value!r:.40}, not text")
    return unicodedata.normalize("NFC", str(value))
