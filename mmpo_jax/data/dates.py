"""Reads a date as people and conversation data write it, whatever the locale."""

import contextlib
import datetime
import re
from typing import Any

import dateutil.parser

from mmpo_jax.data.fields import Malformed

EPOCH = datetime.datetime(1970, 1, 1)
_LAST_SECOND = 10**11  # a larger time stamp counts milliseconds
_LONGEST = 100
_DOTTED = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2}")


def read_date(value: Any) -> datetime.datetime:
    """A date with a zone becomes UTC, so that all compare."""
    text = " ".join(str(value).split())[:_LONGEST]
    try:
        if re.fullmatch(r"(\d{9,11}|\d{13})(\.\d+)?", text):
            return EPOCH + datetime.timedelta(seconds=float(text) / (1000 if float(text) > _LAST_SECOND else 1))
        date = _parse(text)
        return date.astimezone(datetime.UTC).replace(tzinfo=None) if date.tzinfo else date
    except (ValueError, OverflowError):
        raise Malformed(f"the date {value!r:.40} is not of a form such as 2024-05-30 21:56") from None


def _parse(text: str) -> datetime.datetime:
    """It must read the same in every order that its spelling allows, and whatever a missing part is taken for."""
    text = re.sub(r"(?<=[ T])(\d{1,2})\.(\d\d)$", r"\1:\2", text)
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text.upper())
    # A bracket holds a weekday or a zone's name, and dateutil would take GMT+2 for two hours behind.
    text = re.sub(r"(?<=:\d\d) \(([A-Z]{3,4})\)", r" \1", text)
    text = re.sub(r"\(\D*\)|(?:GMT|UTC)(?=[+-])", " ", text)
    year_first = re.search(r"(?<![\d.:/-])\d{4}[-/.]\d", text)
    day_first = (False,) if year_first else (True,) if _DOTTED.search(text) else (False, True)
    readings = {
        dateutil.parser.parse(
            text, default=default, dayfirst=first, yearfirst=default == EPOCH and len(day_first) > 1, tzinfos=_zone
        )
        for first in day_first
        for default in (EPOCH, datetime.datetime(1972, 3, 3))
    }
    if len(readings) > 1:
        raise Malformed(f"the date {text!r} is incomplete or can be read in two ways, unlike 2024-05-30")
    return readings.pop()


def _zone(name: str | None, offset: int | None) -> int | None:
    """Names such as CST stand for several zones."""
    if name and offset is None:
        raise Malformed(f"the time zone {name} needs to be an offset, such as -05:00")
    return offset
