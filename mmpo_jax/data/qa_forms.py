"""Rewrites the records of SQuAD, FlashRAG and MemAgent into the plain form."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mmpo_jax.data.fields import Malformed, as_list, as_rows, as_structure, as_text, named_fields, plain_key

Record = dict[str, Any]

_NUMBERED = re.compile(r"(?:\A\s*|\n\n)Document (\d+):\n")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z\"])")


def plain_records(record: Mapping[str, Any], pool: Callable[[], Sequence[str]]) -> Iterator[Record]:
    """`pool` gives the paragraphs that MemAgent's longest contexts point at."""
    keys = {plain_key(key): key for key, value in record.items() if value is not None}
    fields = {key: record[spelt] for key, spelt in keys.items()}

    def rewritten(*taken: str, **given: Any) -> Record:
        return {key: value for key, value in record.items() if plain_key(key) not in (*taken, *given)} | given

    if fields.get("qas") == []:
        return
    if "question" not in fields and (
        inner := next((key for key in ("data", "qas", "paragraphs") if fields.get(key)), "")
    ):
        # SQuAD nests questions in paragraphs, and those in articles.
        shared = {key: fields[key] for key in ("title", "context") if key in fields}
        for number, part in enumerate(as_rows(fields[inner]), 1):
            try:
                if not isinstance(part, dict):
                    raise Malformed(f"{part!r:.40} is not an object")
                yield from plain_records(shared | part, pool)
            except Malformed as error:
                raise Malformed(f"item {number} of {inner}: {error}") from None
        return
    if "question" not in fields and "prompt" in fields:
        said = [_object(one) or {"content": one} for one in as_list(as_structure(fields["prompt"]))]
        asked = [one.get("content") for one in said if str(one.get("role", "user")).lower() == "user"]
        record = rewritten("prompt", question=asked[-1] if asked else None)
    elif "question" not in fields and "input" in fields:
        record = rewritten("input", question=fields["input"])
    if "ground_truth" in (grading := _object(fields.get("reward_model"))):
        record = rewritten("reward_model", golden_answers=grading["ground_truth"])
    if "context" not in fields and "context" in (metadata := _object(fields.get("metadata"))):
        lifted = {key: metadata.pop(key) for key in ("context", "supporting_facts") if key in metadata}
        record = rewritten(metadata=metadata, **lifted)
    context = fields.get("context")
    if "num_docs" in fields and isinstance(context, list) and context and all(type(n) is int for n in context):
        if not all(0 <= number < len(pool()) for number in context):
            raise Malformed(f"its context points beyond the {len(pool())} paragraphs of the file that was named")
        record = rewritten(context=[_titled(pool()[number]) for number in context])
    elif isinstance(context, str) and (documents := _numbered(context)):
        record = rewritten(context=documents)
    elif isinstance(context, str) and ("title" in fields or _starts(fields)):
        record = rewritten("title", **_squad(fields.get("title", ""), context, _starts(fields)))
    yield dict(record)


def _object(value: Any) -> Record:
    return named_fields(value, ()) if isinstance(value := as_structure(value), dict) else {}


def _titled(text: str) -> Record:
    title, _, body = text.partition("\n")
    return {"title": title, "text": body} if body else {"text": title}


def _numbered(context: str) -> list[Record]:
    """The documents of a context that opens with `Document 1:`. A heading out of turn is part of the text."""
    headings: list[re.Match[str]] = []
    for found in _NUMBERED.finditer(context) if _NUMBERED.match(context) else ():
        headings += [found] * (found[1] == str(len(headings) + 1))
    if not headings or headings[0].start():
        return []
    ends = [*(found.start() for found in headings[1:]), len(context)]
    return [_titled(context[found.end() : end]) for found, end in zip(headings, ends, strict=True)]


def _starts(fields: Mapping[str, Any]) -> list[int]:
    answers = as_rows(as_structure(fields.get("answers", [])))
    return [start for answer in answers if type(start := _object(answer).get("answer_start")) is int]


def _squad(title: Any, context: str, starts: Sequence[int]) -> Record:
    """The sentence in which the first answer starts supports it."""
    title, ends = as_text(title, "the title"), [found.start() for found in _SENTENCE_END.finditer(context)]
    sentences = [context[start:end] for start, end in zip([0, *ends], [*ends, len(context)], strict=True)]
    facts = [[title, sum(end <= start for end in ends)] for start in starts[:1] if start >= 0]
    return {"context": [[title, sentences]], **({"supporting_facts": facts} if facts else {})}
