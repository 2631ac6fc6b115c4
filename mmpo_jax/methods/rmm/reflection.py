"""What RMM asks of its model, and how the replies are read. A reply that cannot be read gives None."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mmpo_jax.banks import Entry
from mmpo_jax.config import Config
from mmpo_jax.rollout import Call, Message, Reply, Template, assistant, system, user
from mmpo_jax.rollout.requests import Backend

Said = Mapping[str, str]  # a turn: its id, speaker, text and date

_EXTRACT = (
    "{chunk}\n\nList what is worth remembering about the speakers. Write one line for each topic: a short sentence, "
    "then the numbers of its turns in brackets. If there is nothing, write: none"
)
_EXAMPLE = (
    "1. Ines: I moved to Porto in March.\n2. Tom: Do you like it?\n3. Ines: I love the river there.\n"
    "4. Tom: I have started to learn the oboe.",
    "Ines moved to Porto in March and loves its river. [1, 3]\nTom is learning the oboe. [4]",
)
_INVENTED = re.compile(r"\b(?:ines|tom|porto|oboe)\b")
_PLACE = Template(
    "Stored notes:\n{notes}\n\nNew note: {note}\n\n"
    "If a stored note is about the same topic as the new one, reply with its number. Otherwise reply: new"
)
_MERGE = Template("Notes, the oldest first:\n{notes}\n\nJoin them in one short sentence. Later facts replace earlier.")
_ANSWER = "From earlier conversations:\n{memory}\n\n{question}"
_EXCHANGE = "Message: {question}\nReply: {answer}\n\n"
_USED = Template(_EXCHANGE + "Memory: {memory}\n\nDoes the reply use information from this memory? Say yes or no.")
_WHICH = Template(
    _EXCHANGE + "Memories:\n{memory}\n\nWhich memories does the reply use? Give only their numbers, or: none"
)
_TOPIC = re.compile(
    r"(?:(?:[-*•]|\d+[.)])\s+)?(.*\w.*?)\s*[\[(](?:turns?:?\s*)?(\d[\d,\s\u2013-]*)[\])][.\s]*", re.IGNORECASE
)
_WORD = re.compile(r"\w+")
_LONGEST_LINE = 2000


class Topic(NamedTuple):
    summary: str
    turns: Sequence[int]  # places in the window, from 0


@dataclasses.dataclass(frozen=True)
class Reflecting:
    window_tokens: int = 1024  # of the turns that one call extracts topics from
    topics_tokens: int = 256  # of that call's reply
    shown_tokens: int = 256  # of each memory in a prompt
    answer_tokens: int = 256
    covers: float = 0.3  # the least similarity at which a summary may stand for a turn
    merges: float = 0.5  # the least similarity at which a stored topic is offered for merging
    system_prompt: str = "You are a helpful assistant with a memory of earlier conversations."
    memory_prompt: str = _EXTRACT
    answer_prompt: str = _ANSWER

    def __post_init__(self) -> None:
        Template(self.memory_prompt).check("agent.memory_prompt", ["chunk"])
        Template(self.answer_prompt).check("agent.answer_prompt", ["memory", "question"])

    @classmethod
    def from_config(cls, config: Config, covers: float, merges: float) -> "Reflecting":
        agent = config.agent
        prompts = {key: agent[key] for key in ("system_prompt", "memory_prompt", "answer_prompt") if agent[key]}
        sizes = config.task.chunk_tokens, agent.memory_tokens, agent.observation_tokens, agent.answer_tokens
        return cls(*sizes, covers, merges, **prompts)


@dataclasses.dataclass(frozen=True)
class Asker:
    """Where the backend can score choices, add-or-merge and citations are closed ones."""

    backend: Backend
    settings: Reflecting

    def windows(self, turns: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
        window, room = list[Entry](), self.settings.window_tokens
        for turn in turns:
            if (size := self.backend.codec.count(turn.text)) > room and window:
                yield window
                window, room = [], self.settings.window_tokens
            window, room = [*window, turn], room - size
        yield window

    def extract(self, window: Sequence[Entry]) -> Call:
        prompt, lines = Template(self.settings.memory_prompt), [self.cut(turn.text, "window") for turn in window]
        example = [user(prompt.fill(chunk=_EXAMPLE[0])), assistant(_EXAMPLE[1])]
        return Call([*example, user(prompt.fill(chunk=_numbered(lines)))], self.settings.topics_tokens)

    def place(self, summary: str, similar: Sequence[Entry]) -> Call:
        prompt = _PLACE.fill(notes=_numbered([self.cut(entry.text) for entry in similar]), note=summary)
        choices = ["new", *map(str, range(1, len(similar) + 1))]
        return Call([user(prompt)], 8, choices=choices * self.backend.can_score)

    def merge(self, summaries: Sequence[str]) -> Call:
        return Call(
            [user(_MERGE.fill(notes=_numbered(list(map(self.cut, summaries)))))], self.settings.topics_tokens, ["\n"]
        )

    def answer(self, question: str, memories: Sequence[str], recent: Sequence[Message] = ()) -> Call:
        prompt = Template(self.settings.answer_prompt).fill(
            memory="\n".join(memories) or "(nothing)", question=question
        )
        return Call([system(Template(self.settings.system_prompt)), *recent, user(prompt)], self.settings.answer_tokens)

    def cite(self, question: str, answer: str, memories: Sequence[str]) -> list[Call]:
        exchange = {"question": self.cut(question), "answer": answer}
        if self.backend.can_score:
            return [Call([user(_USED.fill(**exchange, memory=one))], choices=("No", "Yes")) for one in memories]
        return [Call([user(_WHICH.fill(**exchange, memory=_numbered(memories)))], 32)] if memories else []

    def read_citations(self, replies: Sequence[Reply | str], shown: Sequence[Entry]) -> set[int] | None:
        """The ids of the memories used."""
        texts = [reply.text for reply in replies if isinstance(reply, Reply) and not reply.truncated]
        if not texts or len(texts) < len(replies):
            return None
        if self.backend.can_score:
            return {entry.id for entry, text in zip(shown, texts, strict=True) if text == "Yes"}
        places = [] if _is_none(texts[0]) else _places(texts[0], len(shown))
        return None if places is None else {shown[place].id for place in places}

    def fitted(self, entry: Entry, query: str) -> Entry:
        """With as many of its turns as fit: those that share most words with `query`, and of equals the latest."""
        turns, asked = [] if entry.kind == "note" else entry.data["turns"], set(_WORD.findall(query.lower()))
        shared = [len(asked.intersection(_WORD.findall(turn["text"].lower()))) for turn in turns]
        order = sorted(range(len(turns)), key=shared.__getitem__)
        room = self.settings.shown_tokens - self.backend.codec.count(entry.text) * (entry.kind == "topic")
        count = max(1, len(self.latest([spoken(turns[place]) for place in order], room)))
        return dataclasses.replace(entry, data={"turns": [turns[place] for place in sorted(order[-count:])]})

    def show(self, entry: Entry) -> str:
        head = [entry.text] * (entry.kind in ("topic", "note"))
        return self.cut("\n".join([*head, *map(spoken, entry.data["turns"])]))

    def latest(self, lines: Sequence[str], tokens: int) -> Sequence[str]:
        for count, line in enumerate(reversed(lines)):
            if (tokens := tokens - self.backend.codec.count(line) - 1) < 0:
                return lines[len(lines) - count :]
        return lines

    def cut(self, text: str, budget: str = "shown") -> str:
        return next(iter(self.backend.codec.split(text, getattr(self.settings, f"{budget}_tokens"))), "")


def spoken(turn: Said) -> str:
    return f"({turn['date']}) {turn['speaker']}: {turn['text']}"


def read_topics(reply: Reply | str, turns: int) -> list[Topic] | None:
    if not isinstance(reply, Reply):
        return None
    matches = (_TOPIC.fullmatch(line.strip()) for line in reply.text.splitlines() if len(line) < _LONGEST_LINE)
    topics = {found[1]: places for found in matches if found and (places := _places(found[2], turns))}
    return [Topic(*item) for item in topics.items()] if topics or _is_none(reply.text) else None


def echoes_example(summary: str, window: Sequence[Entry]) -> bool:
    """Small models mix the prompt's example into their summaries, which would make a false memory."""
    said = " ".join(turn.text for turn in window)
    return not set(_INVENTED.findall(summary.lower())) <= set(_INVENTED.findall(said.lower()))


def read_place(reply: Reply | str, offered: int) -> int | None:
    """Which stored topic to merge into. None adds a new one."""
    places = _places(reply.text, offered) if isinstance(reply, Reply) else None
    return places[0] if places and len(places) == 1 else None


def _places(text: str, count: int) -> list[int] | None:
    """From a text of nothing but numbers from 1 to `count`, and ranges of them."""
    listed = re.sub(r"(?i)\b(?:and|memory|memories|note)\b|[\[\](){}*#:.;,]", " ", text)
    places = set[int]()
    for item in re.sub(r"\s*[\u2013-]\s*", "-", listed).split():
        if not (found := re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", item)):
            return None
        if not 1 <= (first := int(found[1])) <= (last := int(found[2] or first)) <= count:
            return None
        places.update(range(first - 1, last))
    return sorted(places) or None


def _is_none(text: str) -> bool:
    return bool(re.fullmatch(r"\W*none\W*", text, re.IGNORECASE))


def _numbered(lines: Sequence[str]) -> str:
    """One line each, so that no text can pass for another item."""
    return "\n".join(f"{number}. {' '.join(line.split())}" for number, line in enumerate(lines, 1))
