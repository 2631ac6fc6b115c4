"""A reading's supporting text: how much has been read, and where it is if the question marks none."""

from mmpo_jax.segments import sentence_spans
from mmpo_jax.tasks.interface import Evidence, Reading

_MOST_SENTENCES = 2
_VERDICTS = (["yes"], ["no"])  # a sentence that holds such a word says nothing of the answer


def answer_sentences(reading: Reading) -> tuple[Evidence, ...]:
    """The sentences that hold a gold answer, in reading order. Of many, those with most of the question's words."""
    answers = _answers(reading)
    asked = set(reading.words(reading.question))
    text = "".join(reading.chunks)
    overlaps = {}
    for sentence in _sentences(text):
        words = reading.words(text[sentence.start : sentence.end])
        if words not in answers and _holds(words, answers):  # a title is none
            overlaps[sentence] = len(asked.intersection(words))
    best = sorted(overlaps, key=lambda sentence: -overlaps[sentence])[:_MOST_SENTENCES]
    return tuple(sorted(best, key=lambda sentence: sentence.start))


def evidence_read(reading: Reading, read: int) -> str:
    """The supporting text among the first `read` characters. It may stop in mid-sentence."""
    text = "".join(reading.chunks)
    return " ".join(text[item.start : min(item.end, read)] for item in reading.evidence if item.start < read)


def holds_answer(reading: Reading, text: str) -> bool:
    """Whether a gold answer stands in `text`, as whole words. No text holds a yes or a no."""
    return _holds(reading.words(text), _answers(reading))


def _answers(reading: Reading) -> list[list[str]]:
    return [words for words in map(reading.words, reading.answer_texts()) if words and words not in _VERDICTS]


def _holds(words: list[str], answers: list[list[str]]) -> bool:
    text = f" {' '.join(words)} "
    return any(f" {' '.join(answer)} " in text for answer in answers)


def _sentences(text: str) -> list[Evidence]:
    """With no white space at either end. A line's end also ends one."""
    sentences = []
    offset = 0
    for line in text.splitlines(keepends=True):
        for start, end in sentence_spans(line):
            piece = line[start:end]
            first = offset + end - len(piece.lstrip())
            if piece.strip():
                sentences.append(Evidence("", first, first + len(piece.strip())))
        offset += len(line)
    return sentences
