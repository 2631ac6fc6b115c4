"""Rewrites the records of SQuAD, FlashRAG and MemAgent into the plain form."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mmpo_jax.data.fields import Malformed, as_list, as_rows, as_structure, as_text, named_fields, plain_key

Record = dict[str, Any]

_NUMBERED = re.compile(r"(?:\A\s*|\n\n)Document (\d+):\n")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z\"])")


def plain_records(record: Mapping[str, Any], pool: Callable[[], Sequence[str]]) -> Iterator[Record]:
    """Yields a plain record for each question in `record`.

    `pool()` loads the paragraphs that MemAgent's longest files refer to by index.
    """
    fields = {plain_key(key): value for key, value in record.items() if value is not None}
    if fields.get("qas") == []:
        return
    # SQuAD nests questions in paragraphs, and those in articles.
    inner = next((key for key in ("data", "qas", "paragraphs") if fields.get(key)), None)
    if inner and "question" not in fields:
        shared = {key: fields[key] for key in ("title", "context") if key in fields}
        for number, part in enumerate(as_rows(fields[inner]), 1):
            try:
                if not isinstance(part, dict):
                    raise Malformed(f"{part!r:.40} is not an object")
                yield from plain_records(shared | part, pool)
            except Malformed as error:
                raise Malformed(f"item {number} of {inner}: {error}") from None
        return

    # MemAgent has the question under `prompt` or `input`, and may have the answers under `reward_model`.
    if "question" not in fields and "prompt" in fields:
        messages = [_object(one) or {"content": one} for one in as_list(as_structure(fields["prompt"]))]
        asked = [one.get("content") for one in messages if str(one.get("role", "user")).lower() == "user"]
        record = _rewrite(record, "prompt", question=asked[-1] if asked else None)
    elif "question" not in fields and "input" in fields:
        record = _rewrite(record, "input", question=fields["input"])
    grading = _object(fields.get("reward_model"))
    if "ground_truth" in grading:
        record = _rewrite(record, "reward_model", golden_answers=grading["ground_truth"])

    # FlashRAG has the documents under `metadata`.
    if "context" not in fields:
        metadata = _object(fields.get("metadata"))
        if "context" in metadata:
            lifted = {key: metadata.pop(key) for key in ("context", "supporting_facts") if key in metadata}
            record = _rewrite(record, metadata=metadata, **lifted)

    # A context may be MemAgent's paragraph indices, MemAgent's numbered documents, or SQuAD's paragraph.
    context = fields.get("context")
    if "num_docs" in fields and isinstance(context, list) and context and all(type(n) is int for n in context):
        if not all(0 <= number < len(pool()) for number in context):
            raise Malformed(f"its context points beyond the {len(pool())} paragraphs of the file that was named")
        record = _rewrite(record, context=[_titled(pool()[number]) for number in context])
    elif isinstance(context, str):
        documents = _numbered(context)
        if documents:
            record = _rewrite(record, context=documents)
        elif "title" in fields or _starts(fields):
            record = _rewrite(record, "title", **_squad(fields.get("title", ""), context, _starts(fields)))
    yield dict(record)


def _rewrite(record: Mapping[str, Any], *dropped: str, **added: Any) -> Record:
    """A copy without the `dropped` keys and with the `added` ones, which replace any other spelling of them."""
    kept = {key: value for key, value in record.items() if plain_key(key) not in (*dropped, *added)}
    return kept | added


def _object(value: Any) -> Record:
    value = as_structure(value)
    return named_fields(value, ()) if isinstance(value, dict) else {}


def _titled(text: str) -> Record:
    title, _, body = text.partition("\n")
    return {"title": title, "text": body} if body else {"text": title}


def _numbered(context: str) -> list[Record]:
    """The documents of a context that opens with `Document 1:`. A heading out of sequence is ordinary text."""
    if not _NUMBERED.match(context):
        return []
    headings: list[re.Match[str]] = []
    for found in _NUMBERED.finditer(context):
        if found[1] == str(len(headings) + 1):
            headings.append(found)
    if not headings or headings[0].start():
        return []
    ends = [*(found.start() for found in headings[1:]), len(context)]
    return [_titled(context[found.end() : end]) for found, end in zip(headings, ends, strict=True)]


def _starts(fields: Mapping[str, Any]) -> list[int]:
    """The character offsets of SQuAD's answers in their context."""
    answers = as_rows(as_structure(fields.get("answers", [])))
    starts: list[Any] = [_object(answer).get("answer_start") for answer in answers]
    return [start for start in starts if type(start) is int]


def _squad(title: Any, context: str, starts: Sequence[int]) -> Record:
    """SQuAD's paragraph in HotpotQA's format. The supporting fact is the sentence in which the first answer starts."""
    title = as_text(title, "the title")
    ends = [found.start() for found in _SENTENCE_END.finditer(context)]
    sentences = [context[start:end] for start, end in zip([0, *ends], [*ends, len(context)], strict=True)]
    record: Record = {"context": [[title, sentences]]}
    if starts and starts[0] >= 0:
        index = sum(end <= starts[0] for end in ends)
        record["supporting_facts"] = [[title, index]]
    return record
