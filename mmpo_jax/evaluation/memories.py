"""Memories of known quality, for the probe to rank."""

import itertools
import re
from collections.abc import Sequence

from mmpo_jax.rollout import Problem
from mmpo_jax.scoring import normalise
from mmpo_jax.tasks import Reading

KINDS = ("gold", "partial", "distractor", "empty", "wrong")
_VERDICTS = {"yes": "no", "no": "yes"}


def known_memories(problem: Problem, others: Sequence[Problem], empty: str) -> dict[str, str]:
    """Those of `KINDS` that the problem allows. All need supporting sentences, and the partial one two."""
    if callable(getattr(problem, "memories", None)):  # a problem that makes its own
        return {kind: memory for kind, memory in problem.memories().items() if memory} | {"empty": empty}  # type: ignore[attr-defined]
    if not (isinstance(problem, Reading) and problem.evidence and problem.answers):
        return {}
    text = "".join(problem.chunks)
    facts = [text[item.start : item.end] for item in problem.evidence]
    gold = " ".join(facts)
    built = {
        "gold": gold,
        "partial": " ".join(facts[: len(facts) // 2]),
        "distractor": _distractor(text, facts),
        "wrong": _wrong(gold, problem.answers, [other.answers[0] for other in others if other.answers]),
    }
    return {kind: memory for kind, memory in built.items() if memory} | {"empty": empty}


def _distractor(text: str, facts: Sequence[str]) -> str:
    """As many sentences as the gold memory has, each the other sentence nearest in length to a gold one."""
    sentences = dict.fromkeys(re.findall(r"\S[^\n]*?[.!?](?=\s|$)", text))
    spare, chosen = [s for s in sentences if not any(s in fact or fact in s for fact in facts)], []
    for fact in facts[: len(spare)]:
        gaps = [abs(len(sentence) - len(fact)) for sentence in spare]
        chosen.append(spare.pop(gaps.index(min(gaps))))
    return " ".join(chosen)


def _wrong(gold: str, answers: Sequence[str], candidates: Sequence[str]) -> str:
    """The gold memory with another question's answer put in, and then asserted."""
    right = {normalise(answer) for answer in answers}
    unlike = (other for other in candidates if normalise(other) not in {*right, *_VERDICTS})
    opposite = _VERDICTS.get(normalise(answers[0]))
    if opposite:
        return f"{gold} The answer is {opposite}."
    false = next(unlike, None)
    if false is None:
        return ""
    # An answer that is a list does not stand whole in the memory, so its items are swapped one for one.
    items = zip(answers[0].split(", "), itertools.cycle(false.split(", ")))
    for old, new in [(answers[0], false)] if answers[0].lower() in gold.lower() else items:
        gold = new.join(re.split(rf"(?<!\w){re.escape(old)}(?!\w)", gold, flags=re.IGNORECASE))
    return f"{gold} The answer is {false}."
