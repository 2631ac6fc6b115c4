"""The scores of question answering."""

import collections
import re
import string
from collections.abc import Iterable

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_VERDICTS = {"yes", "no", "noanswer"}


def normalise(text: str) -> str:
    """HotpotQA's normal form: lower case, no ASCII punctuation, no articles, single spaces."""
    return " ".join(re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_PUNCTUATION)).split())


def qa_scores(prediction: str, answers: Iterable[str]) -> dict[str, float]:
    """Scores a prediction against gold answers, after HotpotQA's normalisation of both.

    Args:
        prediction: The model's answer. An empty one scores 0.
        answers: The accepted answers, or a single one as a string.

    Returns:
        `em` (exact match), `f1` (token F1) and `sub_em` (either string contains the other), each between 0 and 1 and
        the best over `answers`. A string that normalises to nothing, such as "the", gives no `f1` and no `sub_em`.
    """
    if isinstance(answers, str):
        answers = [answers]
    golds = [normalise(answer) for answer in answers] if prediction.strip() else []
    said = normalise(prediction)
    return {
        "em": float(said in golds),
        "f1": max((_f1(said, gold) for gold in golds), default=0.0),
        "sub_em": float(any(said and gold and (said in gold or gold in said) for gold in golds)),
    }


def last_boxed(text: str) -> str | None:
    r"""What the last closed `\boxed{...}` holds, without a `\text{...}` around it."""
    for opening in reversed(list(re.finditer(r"\\boxed\s*\{", text))):
        depth = 1
        for brace in re.compile("[{}]").finditer(text, opening.end()):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return re.sub(r"\\text\{([^{}]*)\}", r"\1", text[opening.end() : brace.start()]).strip()
    return None


def _f1(said: str, gold: str) -> float:
    if said != gold and {said, gold} & _VERDICTS:  # HotpotQA gives no partial credit on yes/no answers
        return 0.0
    said_words = collections.Counter(said.split())
    gold_words = collections.Counter(gold.split())
    common = (said_words & gold_words).total()
    return 2 * common / (said_words.total() + gold_words.total()) if common else 0.0
