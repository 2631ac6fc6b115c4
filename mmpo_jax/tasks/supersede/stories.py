"""Generates a conversation in which several facts about the user change, and a question about one of them."""

import dataclasses
import datetime
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mmpo_jax.data.dialogues import Session, Utterance
from mmpo_jax.tasks.supersede.wording import FRAMES, SPLITS, TOPICS, part

_Item = TypeVar("_Item")

NONE = "none"  # the value of a fact that was retracted
VALUES = (NONE, *(value for topic in TOPICS.values() for split in SPLITS for value in part(topic.values, split)))

# What happens to a fact after its first statement, and how often.
PLOTS = {
    "kept": ((), 1),
    "update": (("update",), 3),
    "implicit": (("hint",), 2),
    "chain": (("update", "update"), 2),
    "long_chain": (("update", "hint", "update"), 1),
    "reversion": (("update", "reversion"), 1),
    "retraction": (("retraction",), 1),
}
_IN_LAST_SESSION = 0.1  # how often the answer may stand there, so that keeping only the last session does badly


@dataclasses.dataclass(frozen=True)
class Difficulty:
    sessions: int
    facts: int
    plots: Sequence[str] = tuple(PLOTS)
    asides: Sequence[str] = ("chat", "others", "wish")
    asides_each: int = 1  # in a session


class Story(NamedTuple):
    sessions: list[Session]
    truths: list[dict[str, str]]  # the user's facts after each session, in the order of their first mention
    topic: str  # that is asked about
    question: str
    plot: str
    current: str
    stale: tuple[str, ...]


class _Event(NamedTuple):
    topic: str
    value: str
    sentence: str


def tell(difficulty: Difficulty, split: str, rng: np.random.Generator) -> Story:
    count, topics = difficulty.sessions, [list(TOPICS)[i] for i in rng.permutation(len(TOPICS))]
    asked, tracked = topics[0], topics[: difficulty.facts]
    by_session: list[list[_Event]] = [[] for _ in range(count)]
    unused = {topic: rng.permutation(part(TOPICS[topic].values, split)).tolist() for topic in TOPICS}
    plots = dict[str, str]()
    for topic in tracked:
        # With two sessions, an update can only be in the last.
        early = topic == asked and count > 1 and rng.random() >= (_IN_LAST_SESSION if count > 2 else 0.5)
        plots[topic] = _plot(difficulty.plots, count - early, rng)
        events = list(_events(topic, PLOTS[plots[topic]][0], unused[topic], split, rng))
        for session, event in zip(np.sort(rng.permutation(count - early)[: len(events)]), events, strict=True):
            by_session[session].append(event)

    date, sessions, truths = datetime.datetime(2024, 1, 1), [], [dict[str, str]()]
    for number, events in enumerate(by_session, 1):
        events = [events[i] for i in rng.permutation(len(events))]
        sentences = [event.sentence for event in events]
        for _ in range(difficulty.asides_each):
            topic = _pick(tracked, rng)
            aside = _pick(part(FRAMES[_pick(difficulty.asides, rng)], split), rng)
            phrase = _phrase(topic, _pick(unused[topic], rng), split, rng)
            sentences.insert(rng.integers(len(sentences) + 1), aside.format(new=phrase))
        date += datetime.timedelta(days=int(rng.integers(1, 40)))
        sessions.append(Session(date, (Utterance(f"D{number}:1", "user", " ".join(sentences)),)))
        truths.append(truths[-1] | {event.topic: event.value for event in events})

    current = truths[-1][asked]
    stale = tuple(dict.fromkeys(truth[asked] for truth in truths if truth.get(asked, current) != current))
    question = _pick(part(TOPICS[asked].questions, split), rng)
    return Story(sessions, truths[1:], asked, question, plots[asked], current, stale)


def _plot(allowed: Sequence[str], sessions: int, rng: np.random.Generator) -> str:
    fitting = [name for name in allowed if len(PLOTS[name][0]) < sessions]
    return _pick([name for name in fitting for _ in range(PLOTS[name][1])], rng)


def _events(
    topic: str, changes: Sequence[str], unused: list[str], split: str, rng: np.random.Generator
) -> Iterator[_Event]:
    """Takes the values that it gives out of `unused`."""
    values: list[str] = []
    for kind in ("statement", *changes):
        values.append(NONE if kind == "retraction" else values[0] if kind == "reversion" else unused.pop())
        if kind == "hint":
            sentence = _pick(part(TOPICS[topic].hints, split), rng).format(values[-1])
        else:
            old, new = (_phrase(topic, value, split, rng) for value in (values[-2:][0], values[-1]))
            sentence = _pick(part(FRAMES[kind], split), rng).format(old=old, new=new)
        yield _Event(topic, values[-1], sentence)


def _phrase(topic: str, value: str, split: str, rng: np.random.Generator) -> str:
    return _pick(part(TOPICS[topic].phrases, split), rng).format(value)


def _pick(items: Sequence[_Item], rng: np.random.Generator) -> _Item:
    return items[int(rng.integers(len(items)))]
