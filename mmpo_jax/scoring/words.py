"""Cuts text into words that compare without case or punctuation, and numbers that compare by value."""

import decimal
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_WORD = re.compile(
    rf"(?P<sign>(?<![\w+#])[-+])?[$€£¥]?(?P<number>(?>{_NUMBER}))(?![\w+#]|[.:]\d)"
    r"|(?:[^\W_]|(?<=\d)[.,:](?=\d))+(?:(?<=n)'t\b|[+#]+)?"
)
_SAME = str.maketrans({"\u2019": "'", "\u2212": "-", "\u2010": "-", "\u2044": "/"})
_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {name: n for n, name in enumerate(_ONES.split())} | {name: 10 * n for n, name in enumerate(_TENS.split(), 2)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SIGNS = {"minus": -1, "negative": -1}


class Word(NamedTuple):
    value: str | decimal.Decimal
    before: str  # what stands between it and the word before


def words(text: str) -> list[Word]:
    return list(_with_whole_numbers(list(_spelt(unicodedata.normalize("NFKC", text).casefold().translate(_SAME)))))


def _spelt(text: str) -> Iterator[Word]:
    end = 0
    for found in _WORD.finditer(text):
        digits = found["number"] and (found["sign"] or "") + found["number"].replace(",", "")
        value = found[0] if not digits or digits.startswith("+") else decimal.Decimal(digits)
        yield Word(value, text[end : found.start()])
        end = found.end()


def _with_whole_numbers(spelt: Sequence[Word]) -> Iterator[Word]:
    start = 0
    while start < len(spelt):
        value, end = _number(spelt, start)
        yield Word(value, spelt[start].before) if end > start else spelt[start]
        start = max(end, start + 1)


def _number(spelt: Sequence[Word], start: int) -> tuple[decimal.Decimal, int]:
    """The longest number from `start`, such as "two hundred and five" or "1.5 million", and where it ends."""
    total = part = decimal.Decimal(0)
    sign, room, end = 1, 100, start  # a further small number must be below `room`
    for index in range(start, len(spelt)):
        value, before = spelt[index]
        if index > start and before not in (" ", "-"):
            break
        if index == start and value in _SIGNS:
            sign = -1
            continue
        if value == "and" and index == end > start and room == 100:
            continue
        if isinstance(value, decimal.Decimal):
            if end > start:
                break
            part, room = value, 0
        elif _SMALL.get(value, room) < room:
            part, room = part + _SMALL[value], 10 * (_SMALL[value] >= 20)
        elif value in _SCALES:
            part, room = (part or 1) * _SCALES[value] + decimal.Decimal(0), 100
            total, part = (total, part) if value == "hundred" else (total + part, decimal.Decimal(0))
        else:
            break
        end = index + 1
    return sign * (total + part), end
