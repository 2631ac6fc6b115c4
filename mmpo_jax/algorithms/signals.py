"""What can be measured of a memory. Each function sets one name in the `signals` of the turns that allow it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from mmpo_jax.algorithms.base import Group
from mmpo_jax.backends import Policy
from mmpo_jax.rollout import Episode, Problem, Turn
from mmpo_jax.rollout.prompts import Content
from mmpo_jax.scoring import normalise
from mmpo_jax.tasks import Reading
from mmpo_jax.tasks.evidence import evidence_read


class Kind(NamedTuple):
    """How to read a signal."""

    value: Callable[[float], float] = float  # maps it into 0 to 1, with more for a better memory
    sign: int = 1  # -1 if a lower one is better
    needs: str = ""  # the label that it needs, if any


KINDS = {
    "belief_entropy": Kind(lambda entropy: float(scipy.special.expit(-entropy)), sign=-1),
    "answer_likelihood": Kind(math.exp, needs="gold answers"),
    "answer_recall": Kind(needs="gold answers"),
    "evidence_recall": Kind(needs="supporting sentences"),
}


def signal_value(turn: Turn, name: str) -> float:
    """A signal from 0 to 1, with more for a better memory. It is 0 where the problem lacks what the signal needs."""
    if name not in turn.signals:
        return 0.0
    return KINDS.get(name, Kind()).value(turn.signals[name])


def signal_sign(name: str) -> int:
    """-1 for a signal that is lower for a better memory, as belief entropy is, and otherwise 1."""
    return KINDS.get(name, Kind()).sign


def has_label(name: str, problem: Problem) -> bool:
    """Whether a problem has what a built-in signal needs."""
    if name == "evidence_recall":
        return isinstance(problem, Reading) and bool(problem.evidence)
    return not KINDS[name].needs or bool(problem.answers)


@dataclasses.dataclass(frozen=True)
class AnswerLikelihood:
    """The mean log-probability of the first gold answer's tokens, under the agent's answer prompt with a memory.

    Attributes:
        agent: has `answer(reading, memory)`, and `answer_lead` if its reply says something before the answer.
    """

    agent: Any

    def __call__(self, groups: Sequence[Group], policy: Policy) -> None:
        prompts = []
        replies = []
        scored = []
        for problem, memory, turns in _distinct_memories(groups):
            lead = getattr(problem, "answer_lead", None)
            if lead is None:
                lead = getattr(self.agent, "answer_lead", "")
            reply = lead + problem.answers[0]
            ids = policy.codec.encode_reply(reply)
            # A token that joins the lead's end to the answer's start counts as the answer's.
            first = _common_prefix(ids[:-1].tolist(), policy.codec.encode_reply(lead)[:-1].tolist())
            messages = next(self.agent.answer(problem, memory)).messages
            if first < len(ids) - 1 and len(policy.codec.encode(messages)) + len(ids) <= policy.context:
                prompts.append(messages)
                replies.append(reply)
                scored.append((turns, first))
        for (turns, first), logprobs in zip(scored, policy.logprobs(prompts, replies), strict=True):
            likelihood = float(logprobs[first:-1].mean())  # without the stop token
            for turn in turns:
                turn.signals["answer_likelihood"] = likelihood


def answer_recall(groups: Sequence[Group], policy: Policy) -> None:
    """The share of a gold answer's words that each memory holds, for the answer that it holds best."""
    for episode in _finished(groups, "answer_recall"):
        problem = episode.problem
        answers = problem.answer_texts() if isinstance(problem, Reading) else problem.answers
        wanted = [_words(problem, answer) for answer in answers]
        for turn in episode.turns:
            held = _words(problem, turn.memory)
            turn.signals["answer_recall"] = max(_share(words, held) for words in wanted)


def evidence_recall(groups: Sequence[Group], policy: Policy) -> None:
    """The share of the words of the supporting text read so far that each memory holds. It is 0 before any is read."""
    for episode in _finished(groups, "evidence_recall"):
        reading = episode.problem
        assert isinstance(reading, Reading)
        for turn, read in zip(episode.turns, characters_read(episode), strict=True):
            seen = evidence_read(reading, read)
            turn.signals["evidence_recall"] = _share(reading.words(seen), reading.words(turn.memory))


def grounded_shares(episode: Episode) -> list[float]:
    """For each memory, the share of its pairs of neighbouring words that stand so in the text read by then.

    It needs no label, and a memory that invents facts has a low one. A memory with no pair has 1.
    """
    reading = episode.problem
    assert isinstance(reading, Reading)
    text = "".join(reading.chunks)
    shares = []
    for turn, read in zip(episode.turns, characters_read(episode), strict=True):
        pairs = list(itertools.pairwise(reading.words(turn.memory)))
        source = list(itertools.pairwise(reading.words(text[:read])))
        shares.append(_share(pairs, source) if pairs else 1.0)
    return shares


def characters_read(episode: Episode) -> list[int]:
    """How much of the text each turn has seen. All of it, unless there is one turn for each chunk."""
    assert isinstance(episode.problem, Reading)
    sizes = [len(chunk) for chunk in episode.problem.chunks]
    if len(sizes) == len(episode.turns):
        return np.cumsum(sizes).tolist()
    return [sum(sizes)] * len(episode.turns)


def _finished(groups: Sequence[Group], name: str) -> Iterator[Episode]:
    for episode in itertools.chain(*groups):
        if episode.failure is None and has_label(name, episode.problem):
            yield episode


def _distinct_memories(groups: Sequence[Group]) -> list[tuple[Problem, Content, list[Turn]]]:
    """Each problem's different memories, with the turns that wrote them."""
    distinct: dict[tuple[int, str], tuple[Problem, Content, list[Turn]]] = {}
    for episode in _finished(groups, "answer_likelihood"):
        for turn in episode.turns:
            key = id(episode.problem), turn.memory
            distinct.setdefault(key, (episode.problem, turn.content, []))[2].append(turn)
    return list(distinct.values())


def _words(problem: Problem, text: str) -> list[str]:
    return problem.words(text) if isinstance(problem, Reading) else normalise(text, "unicode").split()


def _share(wanted: Sequence[object], held: Sequence[object]) -> float:
    distinct = set(wanted)
    return len(distinct.intersection(held)) / len(distinct) if distinct else 0.0


def _common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    equal = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return len(list(equal))
