"""Reads a date as conversation data writes it, whatever the locale."""

import datetime
import re
from typing import Any

from mmpo_jax.data.fields import Malformed

EPOCH = datetime.datetime(1970, 1, 1)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_LOCOMO = re.compile(rf"(\d+):(\d+)\s*([ap])m on (\d+) ({'|'.join(_MONTHS)})[a-z]*,? (\d+)")
_LONGMEMEVAL = re.compile(r"(\d{4})/(\d+)/(\d+)(?: \(\w+\))?(?: (\d+):(\d+))?")
_LAST_SECOND = 10**11  # a larger time stamp counts milliseconds


def read_date(value: Any) -> datetime.datetime:
    """ISO 8601, Unix time, or LongMemEval's or LoCoMo's form. A date with a zone becomes UTC, so that all compare."""
    text = " ".join(str(value).lower().split())
    try:
        if found := _LOCOMO.fullmatch(text):
            hour, minute, half, day, month, year = found.groups()
            hours = int(hour) % 12 + 12 * (half == "p")
            return datetime.datetime(int(year), _MONTHS.index(month) + 1, int(day), hours, int(minute))
        if found := _LONGMEMEVAL.fullmatch(text):
            year, month, day, hour, minute = found.groups("0")
            return datetime.datetime(int(year), int(month), int(day), int(hour), int(minute))
        if re.fullmatch(r"\d{9,}(\.\d+)?", text):
            return EPOCH + datetime.timedelta(seconds=float(text) / (1000 if float(text) > _LAST_SECOND else 1))
        date = datetime.datetime.fromisoformat(text.upper())
        return date.astimezone(datetime.UTC).replace(tzinfo=None) if date.tzinfo else date
    except (ValueError, OverflowError):
        raise Malformed(f"the date {value!r:.40} is not of a form such as 2024-05-30 21:56") from None
