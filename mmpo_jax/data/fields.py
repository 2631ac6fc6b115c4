"""A record's fields, however their keys are spelt and their values typed."""

import contextlib
import math
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mmpo_jax.data.records import plain_key
from mmpo_jax.errors import UserError


class Malformed(Exception):
    """What is wrong with a record. Its reader adds the place."""


@contextlib.contextmanager
def placed(place: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise UserError(f"{place}: {error}. Mend or remove it; docs/data.md shows the forms.") from None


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


def as_text(value: Any, what: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if not isinstance(value, str | int | float):
        raise Malformed(f"{what} is {value!r:.40}, not text")
    return unicodedata.normalize("NFC", str(value))
