"""Reads a date as people and conversation data write it, whatever the locale."""

import contextlib
import datetime
import re
from typing import Any

import dateutil.parser

from mmpo_jax.data.fields import Malformed

EPOCH = datetime.datetime(1970, 1, 1)
_LAST_SECOND = 10**11  # a larger time stamp counts milliseconds
_LONGEST = 100  # characters that are parsed
_DOTTED = re.compile(r"\d{1,2}\.\d{1,2}\.\d{2}")


def read_date(value: Any) -> datetime.datetime:
    """Parses a date or Unix time to a naive datetime. One with a time zone is converted to UTC, so that all compare."""
    text = " ".join(str(value).split())[:_LONGEST]
    try:
        if re.fullmatch(r"(\d{9,11}|\d{13})(\.\d+)?", text):
            seconds = float(text)
            if seconds > _LAST_SECOND:
                seconds /= 1000
            return EPOCH + datetime.timedelta(seconds=seconds)
        date = _parse(text)
        return date.astimezone(datetime.UTC).replace(tzinfo=None) if date.tzinfo else date
    except (ValueError, OverflowError):
        raise Malformed(f"the date {value!r:.40} is not of a form such as 2024-05-30 21:56") from None


def _parse(text: str) -> datetime.datetime:
    """Parses a written date, and refuses one that is ambiguous or incomplete."""
    text = re.sub(r"(?<=[ T])(\d{1,2})\.(\d\d)$", r"\1:\2", text)  # the time 21.56 is 21:56
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text.upper())
    # Keep a bracketed zone after the time, as in "21:56 (PST)".
    text = re.sub(r"(?<=:\d\d) \(([A-Z]{3,4})\)", r" \1", text)
    # Drop other brackets, such as "(Mon)", and the "GMT" of "GMT+2", which dateutil would read as two hours behind.
    text = re.sub(r"\(\D*\)|(?:GMT|UTC)(?=[+-])", " ", text)
    if re.search(r"(?<![\d.:/-])\d{4}[-/.]\d", text):  # the year is first, so the month is next
        day_first = [False]
    elif _DOTTED.search(text):
        day_first = [True]
    else:
        day_first = [False, True]
    # Try each possible order of the fields, and two defaults for the missing ones. All readings must agree.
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
    """Refuses a zone that has only a name, because names such as CST stand for several zones."""
    if name and offset is None:
        raise Malformed(f"the time zone {name} needs to be an offset, such as -05:00")
    return offset
