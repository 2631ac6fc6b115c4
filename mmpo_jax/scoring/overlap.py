"""METEOR and BERTScore, from their own packages."""

import re
from collections.abc import Callable, Sequence

from mmpo_jax.errors import UserError, import_extra

Scorer = Callable[[Sequence[str], Sequence[Sequence[str]]], list[float]]  # from replies, and the references of each


def open_overlaps(meteor: bool, bertscore_model: str, bertscore_layers: int) -> dict[str, Scorer]:
    scorers = {"meteor": _meteor()} if meteor else {}
    return scorers | ({"bertscore": _bertscore(bertscore_model, bertscore_layers)} if bertscore_model else {})


def _meteor() -> Scorer:
    score = import_extra("nltk.translate.meteor_score", "overlap").meteor_score
    try:
        score([["one"]], ["two"])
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
        said = [number for number, reply in enumerate(replies) if reply.strip()]
        f1 = scorer.score([replies[n] for n in said], [list(references[n]) for n in said])[2].tolist() if said else []
        by_number = dict(zip(said, f1, strict=True))
        return [by_number.get(number, 0.0) for number in range(len(replies))]

    return score
