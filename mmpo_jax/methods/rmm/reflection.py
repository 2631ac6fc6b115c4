"""What RMM asks of its model, and how the replies are read. A reply that cannot be read gives None."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mmpo_jax.banks import Entry
from mmpo_jax.config import Config
from mmpo_jax.errors import UserError, suggest
from mmpo_jax.rollout import Call, Message, Reply, Template, assistant, system, user
from mmpo_jax.rollout.requests import Backend
from mmpo_jax.segments import sentence_spans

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
_INVENTED = re.compile(r"\b(?:ines|tom|porto|oboe)\b")  # the words that give the example away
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
# A line such as "- Tom is learning the oboe. [4]". The groups are the summary and the numbers of its turns.
_TOPIC = re.compile(
    r"(?:(?:[-*•]|\d+[.)])\s+)?(.*\w.*?)\s*[\[(](?:turns?:?\s*)?(\d[\d,\s\u2013-]*)[\])][.\s]*", re.IGNORECASE
)
_WORD = re.compile(r"\w+")
_LONGEST_LINE = 2000
_CHOICES = {
    "attribution": ("citations", "likelihood"),
    "found_by": ("summary", "turns"),
    "unnumbered": ("skip", "first_sentence"),
}


class Topic(NamedTuple):
    summary: str
    turns: Sequence[int]  # indices into the window, from 0


@dataclasses.dataclass(frozen=True)
class Reflecting:
    """The settings of `ReflectiveMemory`.

    Attributes:
        window_tokens: the most tokens of turns that one call extracts topics from.
        topics_tokens: the most tokens in that call's reply.
        shown_tokens: the most tokens of each memory in a prompt.
        answer_tokens: the most tokens in an answer.
        covers: the least similarity at which a summary may stand for a turn.
        merges: the least similarity at which a stored topic is offered for merging.
        system_prompt: of the call that answers.
        memory_prompt: asks for topics. It has the placeholder `{chunk}`, and may have `{speakers}`.
            Unless it names the speakers, SmolLM2-135M repeats the example that comes before it.
        answer_prompt: asks for the answer. It has the placeholders `{memory}` and `{question}`.
        attribution: how the memories that an answer used are found. `citations` asks the model, and `likelihood`
            scores the exchange after each memory, which needs a local model. A small model cites at chance.
        margin: for `likelihood`, the nats by which a used memory beats the median of those shown. In pilots,
            6 suited SmolLM2-360M and 10 SmolLM2-135M.
        found_by: what retrieval compares a message with: a topic's `summary`, or the mean of the `turns` that it
            stands for. A small model's summaries are so vague that they resemble any question about their speaker.
            With `turns`, `merges` too compares a new summary with a stored topic's turns, which are less like it.
        unnumbered: what becomes of a reply that gives no topic with valid turn numbers, as a small model's often do.
            `skip` takes no topic from it. `first_sentence` takes that as a topic of the turn that it resembles most.
    """

    window_tokens: int = 1024
    topics_tokens: int = 256
    shown_tokens: int = 256
    answer_tokens: int = 256
    covers: float = 0.3
    merges: float = 0.5
    system_prompt: str = "You are a helpful assistant with a memory of earlier conversations."
    memory_prompt: str = _EXTRACT
    answer_prompt: str = _ANSWER
    attribution: str = "citations"
    margin: float = 6.0
    found_by: str = "summary"
    unnumbered: str = "skip"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            chosen = getattr(self, name)
            if chosen not in choices:
                raise UserError(f"{name} cannot be {chosen!r}. {suggest(chosen, choices)}")
        if not self.margin >= 0:
            raise UserError(f"The margin of attribution is {self.margin}. Make it 0 or more.")
        Template(self.memory_prompt).check("agent.memory_prompt", ["chunk"], ["speakers"])
        Template(self.answer_prompt).check("agent.answer_prompt", ["memory", "question"])

    @classmethod
    def from_config(cls, config: Config, covers: float, merges: float) -> "Reflecting":
        """The config's token budgets and prompts, with these two thresholds. An empty prompt keeps its default."""
        agent = config.agent
        prompts = {key: agent[key] for key in ("system_prompt", "memory_prompt", "answer_prompt") if agent[key]}
        return cls(
            window_tokens=config.task.chunk_tokens,
            topics_tokens=agent.memory_tokens,
            shown_tokens=agent.observation_tokens,
            answer_tokens=agent.answer_tokens,
            covers=covers,
            merges=merges,
            **prompts,
        )


@dataclasses.dataclass(frozen=True)
class Asker:
    """Builds RMM's calls. If the backend can score choices, add-or-merge and citations are multiple choice."""

    backend: Backend
    settings: Reflecting

    def windows(self, turns: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
        """Cuts turns into consecutive groups of at most `window_tokens`. A longer turn is a group of its own."""
        window: list[Entry] = []
        room = self.settings.window_tokens
        for turn in turns:
            size = self.backend.codec.count(turn.text)
            if size > room and window:
                yield window
                window = []
                room = self.settings.window_tokens
            window.append(turn)
            room -= size
        yield window

    def extract(self, window: Sequence[Entry]) -> Call:
        prompt = Template(self.settings.memory_prompt)
        lines = [self.cut(turn.text, "window") for turn in window]
        speakers = dict.fromkeys(said["speaker"] for turn in window for said in turn.data["turns"])
        request = prompt.fill(chunk=_numbered(lines), speakers=self.cut(" and ".join(speakers)))
        example = [user(prompt.fill(chunk=_EXAMPLE[0], speakers="Ines and Tom")), assistant(_EXAMPLE[1])]
        return Call([*example, user(request)], self.settings.topics_tokens)

    def place(self, summary: str, similar: Sequence[Entry]) -> Call:
        """Asks which of the `similar` stored topics a new summary belongs to, if any."""
        prompt = _PLACE.fill(notes=_numbered([self.cut(entry.text) for entry in similar]), note=summary)
        choices = []
        if self.backend.can_score:
            choices = ["new", *map(str, range(1, len(similar) + 1))]
        return Call([user(prompt)], 8, choices=choices)

    def merge(self, summaries: Sequence[str]) -> Call:
        prompt = _MERGE.fill(notes=_numbered([self.cut(summary) for summary in summaries]))
        return Call([user(prompt)], self.settings.topics_tokens, stop=["\n"])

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
        """The entry with as many turns as fit: those that share most words with `query`, and in a tie the latest."""
        turns = [] if entry.kind == "note" else entry.data["turns"]
        asked = set(_WORD.findall(query.lower()))
        shared = [len(asked.intersection(_WORD.findall(turn["text"].lower()))) for turn in turns]
        best_last = sorted(range(len(turns)), key=lambda index: shared[index])
        room = self.settings.shown_tokens
        if entry.kind == "topic":
            room -= self.backend.codec.count(entry.text)
        count = max(1, len(self.latest([spoken(turns[index]) for index in best_last], room)))
        return dataclasses.replace(entry, data={"turns": [turns[index] for index in sorted(best_last[-count:])]})

    def show(self, entry: Entry) -> str:
        lines = [spoken(turn) for turn in entry.data["turns"]]
        if entry.kind in ("topic", "note"):
            lines.insert(0, entry.text)
        return self.cut("\n".join(lines))

    def latest(self, lines: Sequence[str], tokens: int) -> Sequence[str]:
        """The last lines that fit in `tokens`, with a newline each."""
        for count, line in enumerate(reversed(lines)):
            tokens -= self.backend.codec.count(line) + 1
            if tokens < 0:
                return lines[len(lines) - count :]
        return lines

    def cut(self, text: str, budget: str = "shown") -> str:
        """The text, truncated to the setting `shown_tokens`, or to `window_tokens` if `budget` is `window`."""
        chunks = self.backend.codec.split(text, getattr(self.settings, f"{budget}_tokens"))
        return chunks[0] if chunks else ""


def spoken(turn: Said) -> str:
    return f"({turn['date']}) {turn['speaker']}: {turn['text']}"


def read_topics(reply: Reply | str, turns: int) -> list[Topic] | None:
    if not isinstance(reply, Reply):
        return None
    topics = {}
    for line in reply.text.splitlines():
        if len(line) >= _LONGEST_LINE:
            continue
        found = _TOPIC.fullmatch(line.strip())
        if not found:
            continue
        places = _places(found[2], turns)
        if places:
            topics[found[1]] = places
    if not topics and not _is_none(reply.text):
        return None
    return [Topic(summary, places) for summary, places in topics.items()]


def read_first_sentence(reply: Reply | str) -> list[Topic] | None:
    """The reply's first sentence as a topic that cites no turn. None if there is none, or it was cut off."""
    if not isinstance(reply, Reply):
        return None
    text = reply.text.strip()
    line = re.split(r"[\n\[]", text)[0]  # turn numbers that are out of range are no part of the sentence
    if not _WORD.search(line):
        return None
    _, end = sentence_spans(line)[0]
    if reply.truncated and end == len(text):
        return None
    return [Topic(line[:end].strip(), ())]


def echoes_example(summary: str, window: Sequence[Entry]) -> bool:
    """Small models mix the prompt's example into their summaries, which would make a false memory."""
    said = " ".join(turn.text for turn in window)
    return not set(_INVENTED.findall(summary.lower())) <= set(_INVENTED.findall(said.lower()))


def read_place(reply: Reply | str, offered: int) -> int | None:
    """Which stored topic to merge into. None adds a new one."""
    places = _places(reply.text, offered) if isinstance(reply, Reply) else None
    return places[0] if places and len(places) == 1 else None


def _places(text: str, count: int) -> list[int] | None:
    """The indices, from 0, in a text such as "1, 3-4". None unless it lists only numbers from 1 to `count`."""
    listed = re.sub(r"(?i)\b(?:and|memory|memories|note)\b|[\[\](){}*#:.;,]", " ", text)
    places: set[int] = set()
    for item in re.sub(r"\s*[\u2013-]\s*", "-", listed).split():
        found = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", item)
        if not found:
            return None
        first = int(found[1])
        last = int(found[2] or first)
        if not 1 <= first <= last <= count:
            return None
        places.update(range(first - 1, last))
    return sorted(places) or None


def _is_none(text: str) -> bool:
    return bool(re.fullmatch(r"\W*none\W*", text, re.IGNORECASE))


def _numbered(lines: Sequence[str]) -> str:
    """One line each, so that no text can pass for another item."""
    return "\n".join(f"{number}. {' '.join(line.split())}" for number, line in enumerate(lines, 1))
