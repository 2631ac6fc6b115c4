"""Whether a reply gives the current value of a fact that has changed."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from mmpo_jax.scoring.words import Word, words

Values = str | float | Iterable[str | float]

ABSTENTIONS = ("none", "unknown", "not known", "not mentioned", "do not know", "don't know")

_CLAUSE_END = re.compile(r"[.,;:!?()\n\u2013\u2014]|\s-|-\s")
_JOINS = ("-", "/")
_NEGATIONS = {"not", "no", "never", "neither", "nor", "cannot", "non", "except", "dont", "doesnt", "isnt", "wasnt"}
_FILLER = "a an the it is s in at as i you your my am are have now currently answer well live do"
_PAST = {"from", "was", "were", "previously", "formerly"}
_PRESENT = {"now", "currently", "is", "are"}
_FROM_REACH = 3  # words, so that "from my notes it seems Denver" is not in the past


class _Mention(NamedTuple):
    start: int
    end: int
    kind: str


def currency(
    prediction: str, current: Values, stale: Values = (), candidates: Values = ()
) -> Literal["correct", "stale", "ambiguous", "wrong"]:
    """Which of the current value (or its aliases) and the stale ones a reply asserts. docs/methods.md has the rules.

    >>> currency("I moved from Boston to Denver.", "Denver", stale=["Boston"])
    'correct'
    >>> currency("Denver, not Austin", "Denver", candidates=["Austin", "Denver"])
    'ambiguous'
    """
    listed = {"other": candidates, "stale": stale, "current": current}  # of equal values, the later kind counts
    kinds = {spelling: kind for kind, values in listed.items() for spelling in _spellings(values)}
    said = words(prediction)
    mentions = _mentions(said, kinds)
    asserted = {mention.kind for mention in _asserted(said, mentions)}
    if "current" not in asserted:
        return "stale" if "stale" in asserted else "wrong"
    return "ambiguous" if "stale" in asserted or any(m.kind == "other" for m in mentions) else "correct"


def only_states(prediction: str, current: Values, labels: Iterable[str] = ()) -> bool:
    """Whether a reply is one value amid harmless words and `labels`. No list of negations is whole, so RL needs this.

    >>> only_states("It is Denver.", "Denver"), only_states("Anywhere but Denver", "Denver")
    (True, False)
    """
    said = words(prediction)
    if not (mentions := _mentions(said, dict.fromkeys(_spellings(current), "current"))):
        return False
    others = {word.value for word in (*said[: mentions[0].start], *said[mentions[0].end :])}
    return others <= {*_FILLER.split(), *labels}


def _spellings(values: Values) -> Iterator[tuple[Any, ...]]:
    for value in [values] if isinstance(values, str | int | float) else values:
        if spelling := tuple(word.value for word in words(str(value))):
            yield spelling


def _mentions(said: Sequence[Word], kinds: Mapping[tuple[Any, ...], str]) -> list[_Mention]:
    """In order. Of two that overlap the longer stays, and the current value may not be part of a joined word."""
    found, taken = [], set[int]()
    for length in sorted(set(map(len, kinds)), reverse=True):
        for start, end in enumerate(range(length, len(said) + 1)):
            kind = kinds.get(tuple(word.value for word in said[start:end]))
            joined = any(0 < edge < len(said) and said[edge].before in _JOINS for edge in (start, end))
            if kind and taken.isdisjoint(range(start, end)) and not (joined and kind == "current"):
                found.append(_Mention(start, end, kind))
                taken.update(range(start, end))
    return sorted(found)


def _asserted(said: Sequence[Word], mentions: Sequence[_Mention]) -> Iterator[_Mention]:
    """Only the words between mentions are read, so a value such as "No Doubt" negates nothing."""
    negated, past = False, ""
    for before, mention in itertools.pairwise([_Mention(0, 0, ""), *mentions]):
        gap = said[before.end : mention.start]
        if [word.value for word in gap] not in (["and"], ["or"], ["then"]):
            past = ""
        previous: Any = ""
        for left, (value, between) in zip(itertools.count(len(gap), -1), [*gap, Word("", said[mention.start].before)]):
            if _CLAUSE_END.search(between) or value == "but":
                negated, past = False, past if previous in ("previously", "formerly") else ""
            negated = negated or _negates(value) or (value == "but" and str(previous).startswith("any"))
            if (previous, value) == ("used", "to") or (value in _PAST and (value != "from" or left <= _FROM_REACH)):
                past = str(value)
            elif value in _PRESENT or (value == "to" and past in ("from", "was", "were")):
                past = ""
            previous = value
        if not (negated or past or _is_denied(said[mention.end : mention.end + 2])):
            yield mention


def _negates(value: Any) -> bool:
    return value in _NEGATIONS or str(value).endswith("n't")


def _is_denied(after: Sequence[Word]) -> bool:
    """As in "Denver is not it"."""
    match [word.value for word in itertools.takewhile(lambda word: word.before == " ", after)]:
        case ["isn't" | "wasn't", *_] | ["is", "not" | "no" | "never" | "wrong" | "incorrect"] | ["no", "longer"]:
            return True
    return False
