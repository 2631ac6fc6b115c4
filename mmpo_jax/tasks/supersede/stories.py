"""Generates a conversation in which several facts about the user change, and a question about one of them.

There are 8 topics, such as city and job. A fact is kept, updated in so many words or by a hint ("The movers carried my
boxes to Oslo"), updated up to three times, changed back, or retracted. A distractor is small talk, a wish, or someone
else's fact on a tracked topic. With more than two sessions, the last holds the answer in under a tenth of
conversations.
"""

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

# For each plot: the changes to a fact after its first statement, and the plot's sampling weight.
PLOTS = {
    "kept": ((), 1),
    "update": (("update",), 3),
    "implicit": (("hint",), 2),
    "chain": (("update", "update"), 2),
    "long_chain": (("update", "hint", "update"), 1),
    "reversion": (("update", "reversion"), 1),
    "retraction": (("retraction",), 1),
}
# The chance that the answer may be in the last session. It is low, so that remembering only that session does badly.
_IN_LAST_SESSION = 0.1


@dataclasses.dataclass(frozen=True)
class Difficulty:
    sessions: int
    facts: int
    plots: Sequence[str] = tuple(PLOTS)
    asides: Sequence[str] = ("chat", "others", "wish")
    asides_each: int = 1  # in a session
    even_plots: bool = False  # whether all plots are equally likely, whatever their weights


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
    """Draws a story, in the wording of `split`: first each fact's changes, then the sessions that tell them."""
    count = difficulty.sessions
    topics = [list(TOPICS)[i] for i in rng.permutation(len(TOPICS))]
    asked = topics[0]
    tracked = topics[: difficulty.facts]
    by_session: list[list[_Event]] = [[] for _ in range(count)]
    unused = {topic: rng.permutation(part(TOPICS[topic].values, split)).tolist() for topic in TOPICS}
    plots: dict[str, str] = {}
    for topic in tracked:
        # The fact asked about usually settles before the last session. With two sessions that rules out any update,
        # so it is then done only half the time.
        early = topic == asked and count > 1 and rng.random() >= (_IN_LAST_SESSION if count > 2 else 0.5)
        available = count - 1 if early else count
        plots[topic] = _plot(difficulty, available, rng)
        changes, _ = PLOTS[plots[topic]]
        events = list(_events(topic, changes, unused[topic], split, rng))
        chosen = np.sort(rng.permutation(available)[: len(events)])
        for session, event in zip(chosen, events, strict=True):
            by_session[session].append(event)

    date = datetime.datetime(2024, 1, 1)
    sessions = []
    truths: list[dict[str, str]] = [{}]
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


def _plot(difficulty: Difficulty, sessions: int, rng: np.random.Generator) -> str:
    """Draws, by weight, one of the allowed plots that fit in this many sessions."""
    weighted = []
    for name in difficulty.plots:
        changes, weight = PLOTS[name]
        if difficulty.even_plots:
            weight = 1
        if len(changes) < sessions:
            weighted += [name] * weight
    return _pick(weighted, rng)


def _events(
    topic: str, changes: Sequence[str], unused: list[str], split: str, rng: np.random.Generator
) -> Iterator[_Event]:
    """A fact's first statement, then each of its changes. New values are popped from `unused`."""
    values: list[str] = []
    for kind in ("statement", *changes):
        if kind == "retraction":
            value = NONE
        elif kind == "reversion":
            value = values[0]
        else:
            value = unused.pop()
        if kind == "hint":
            sentence = _pick(part(TOPICS[topic].hints, split), rng).format(value)
        else:
            old = _phrase(topic, values[-1] if values else value, split, rng)
            new = _phrase(topic, value, split, rng)
            sentence = _pick(part(FRAMES[kind], split), rng).format(old=old, new=new)
        values.append(value)
        yield _Event(topic, value, sentence)


def _phrase(topic: str, value: str, split: str, rng: np.random.Generator) -> str:
    return _pick(part(TOPICS[topic].phrases, split), rng).format(value)


def _pick(items: Sequence[_Item], rng: np.random.Generator) -> _Item:
    return items[int(rng.integers(len(items)))]
