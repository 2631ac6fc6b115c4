"""METEOR and BERTScore, from their own packages."""

import re
from collections.abc import Callable, Sequence

from mmpo_jax.errors import UserError, import_extra

Scorer = Callable[[Sequence[str], Sequence[Sequence[str]]], list[float]]  # (replies, references of each) -> scores


def open_overlaps(meteor: bool, bertscore_model: str, bertscore_layers: int) -> dict[str, Scorer]:
    """The requested scorers by name. An empty `bertscore_model` leaves BERTScore out."""
    scorers = {}
    if meteor:
        scorers["meteor"] = _meteor()
    if bertscore_model:
        scorers["bertscore"] = _bertscore(bertscore_model, bertscore_layers)
    return scorers


def _meteor() -> Scorer:
    score = import_extra("nltk.translate.meteor_score", "overlap").meteor_score
    try:
        score([["one"]], ["two"])  # NLTK loads WordNet only on first use
    except LookupError:
        raise UserError("METEOR needs WordNet. Get it with: python -m nltk.downloader wordnet") from None
    words = re.compile(r"\w+|[^\w\s]").findall
    return lambda replies, references: [
        score(list(map(words, own)), words(reply)) for reply, own in zip(replies, references, strict=True)
    ]


def _bertscore(model: str, layers: int) -> Scorer:
    package = import_extra("bert_score", "overlap")
    try:
        scorer = package.BERTScorer(model_type=model, num_layers=layers or None)
    except KeyError:
        raise UserError(f"BERTScore knows no best layer of {model}. Set task.options.bertscore_layers.") from None
    except (OSError, ValueError, AssertionError) as error:
        raise UserError(f"BERTScore cannot use {model}: {error!s:.300}. Check its name and layers.") from error

    def score(replies: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
        scores = [0.0] * len(replies)  # an empty reply scores 0
        nonempty = [index for index, reply in enumerate(replies) if reply.strip()]
        if nonempty:
            _, _, f1 = scorer.score([replies[i] for i in nonempty], [list(references[i]) for i in nonempty])
            for index, value in zip(nonempty, f1.tolist(), strict=True):
                scores[index] = value
        return scores

    return score
