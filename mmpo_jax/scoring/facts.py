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
# "from" marks a value as past only within this many words: "from Boston", but not "from my notes it seems Denver".
_FROM_REACH = 3


class _Mention(NamedTuple):
    """A span of a reply's words that names a known value."""

    start: int
    end: int
    kind: str  # "current", "stale" or "other"


def currency(
    prediction: str, current: Values, stale: Values = (), candidates: Values = ()
) -> Literal["correct", "stale", "ambiguous", "wrong"]:
    """Judges whether a reply gives a fact's current value or an outdated one.

    The rules are for English, and stricter than Supersede's released matcher, which takes "125" for "25".

    - Values match on whole words, without case or punctuation, and numbers by value: "four" is 4. Signs, decimals,
      times, `+` and `#` count. The current value does not match as part of a word joined by `-` or `/`.
    - Of overlapping matches the longest wins, and a stale value equal to the current one is dropped.
    - A mention asserts nothing from a negation to the next punctuation or "but", or just before "is not".
    - Nor does the first mention after "from", "was", "used to" or "previously". So "it was Denver" is not correct.
    - A candidate that is neither current nor stale makes a reply ambiguous, even if it is negated.

    No such rules are complete, and RL would find the gaps. So the `supersede` task adds one in training: an answer
    must hold nothing but the value, a topic's name and a few words such as "it is". Evaluation does without it, so
    that a model may answer in a sentence. On real data it therefore accepts a list that holds the gold answer.

    >>> currency("I moved from Boston to Denver.", "Denver", stale=["Boston"])
    'correct'
    >>> currency("Denver, not Austin", "Denver", candidates=["Austin", "Denver"])
    'ambiguous'

    Args:
        prediction: The model's reply, in English.
        current: The current value, or a list of its aliases. A value is a text or a number.
        stale: The fact's earlier values.
        candidates: Other values that the fact could have. It may include the current and stale ones.

    Returns:
        "correct" if the reply asserts the current value alone, and "ambiguous" if it also asserts a stale value or
        mentions another candidate. Without the current value, "stale" if it asserts a stale one, and else "wrong".
    """
    listed = {"other": candidates, "stale": stale, "current": current}  # a value listed twice gets the later kind
    kinds = {spelling: kind for kind, values in listed.items() for spelling in _spellings(values)}
    said = words(prediction)
    mentions = _mentions(said, kinds)
    asserted = {mention.kind for mention in _asserted(said, mentions)}
    if "current" not in asserted:
        return "stale" if "stale" in asserted else "wrong"
    if "stale" in asserted or any(mention.kind == "other" for mention in mentions):
        return "ambiguous"
    return "correct"


def only_states(prediction: str, current: Values, labels: Iterable[str] = ()) -> bool:
    """Whether a reply is the current value once, with nothing else but filler words and `labels`.

    Training adds this stricter check, because RL would exploit any negation that `currency` does not know.

    >>> only_states("It is Denver.", "Denver"), only_states("Anywhere but Denver", "Denver")
    (True, False)
    """
    said = words(prediction)
    mentions = _mentions(said, dict.fromkeys(_spellings(current), "current"))
    if not mentions:
        return False
    others = {word.value for word in (*said[: mentions[0].start], *said[mentions[0].end :])}
    return others <= {*_FILLER.split(), *labels}


def _spellings(values: Values) -> Iterator[tuple[Any, ...]]:
    """Each value as a tuple of normalised words."""
    if isinstance(values, str | int | float):
        values = [values]
    for value in values:
        spelling = tuple(word.value for word in words(str(value)))
        if spelling:
            yield spelling


def _mentions(said: Sequence[Word], kinds: Mapping[tuple[Any, ...], str]) -> list[_Mention]:
    """Finds the known values among a reply's words, in order.

    Of two overlapping matches the longer wins. The current value does not match inside a compound, as in "ex-Denver".
    """
    found = []
    taken: set[int] = set()
    for length in sorted(set(map(len, kinds)), reverse=True):
        for start in range(len(said) - length + 1):
            end = start + length
            kind = kinds.get(tuple(word.value for word in said[start:end]))
            joined = any(0 < edge < len(said) and said[edge].before in _JOINS for edge in (start, end))
            if kind and taken.isdisjoint(range(start, end)) and not (joined and kind == "current"):
                found.append(_Mention(start, end, kind))
                taken.update(range(start, end))
    return sorted(found)


def _asserted(said: Sequence[Word], mentions: Sequence[_Mention]) -> Iterator[_Mention]:
    """The mentions that are neither negated nor placed in the past.

    Only the words between mentions are read, so a value such as "No Doubt" negates nothing.
    """
    negated = False
    past = ""  # the word that put the clause in the past, if any
    for before, mention in itertools.pairwise([_Mention(0, 0, ""), *mentions]):
        gap = said[before.end : mention.start]
        if [word.value for word in gap] not in (["and"], ["or"], ["then"]):  # "was Boston and Austin" covers both
            past = ""
        previous: Any = ""
        # The empty last word carries the punctuation just before the mention.
        for index, (value, separator) in enumerate([*gap, Word("", said[mention.start].before)]):
            if _CLAUSE_END.search(separator) or value == "but":
                negated = False
                if previous not in ("previously", "formerly"):  # "Previously, Boston" stays in the past
                    past = ""
            if _negates(value) or (value == "but" and str(previous).startswith("any")):
                negated = True
            distant_from = value == "from" and len(gap) - index > _FROM_REACH
            if (previous, value) == ("used", "to") or (value in _PAST and not distant_from):
                past = str(value)
            elif value in _PRESENT or (value == "to" and past in ("from", "was", "were")):
                past = ""
            previous = value
        if not (negated or past or _is_denied(said[mention.end : mention.end + 2])):
            yield mention


def _negates(value: Any) -> bool:
    return value in _NEGATIONS or str(value).endswith("n't")


def _is_denied(after: Sequence[Word]) -> bool:
    """Whether the words after a mention deny it, as in "Denver is not it"."""
    match [word.value for word in itertools.takewhile(lambda word: word.before == " ", after)]:
        case ["isn't" | "wasn't", *_] | ["is", "not" | "no" | "never" | "wrong" | "incorrect"] | ["no", "longer"]:
            return True
    return False
