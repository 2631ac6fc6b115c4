"""RMM's agent: it turns finished sessions into topics, and learns from its own citations which to show."""

import collections
import contextlib
import dataclasses
import datetime
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np

from mmpo_jax.backends.direct import Chat, FunctionBackend, replies
from mmpo_jax.backends.endpoint import raise_outages
from mmpo_jax.banks import Bank, Entry, Recall, Reranker, Reranking
from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.data.dialogues import Session, Utterance
from mmpo_jax.errors import UserError
from mmpo_jax.methods.rmm.reflection import Asker, Reflecting, Said, Topic, echoes_example, read_place, read_topics
from mmpo_jax.rollout import Call, Message, Reply
from mmpo_jax.rollout.requests import Backend, Sampling

# A turn is `open` until it has been reflected on. Then it is part of a `topic`, or stays as a `turn`.
_OPEN, _TURN, _TOPIC = _KINDS = ("open", "turn", "topic")
_OFFERED, _RECENT_TURNS = 3, 6


class _Note(NamedTuple):
    summary: str
    turns: Sequence[Entry]
    covered: Collection[int]  # the ids of the turns that the summary may stand for
    into: Entry | None = None


def read_settings(config: Config) -> tuple[Reflecting, Reranking]:
    known = {**vars(Reranking()), "baseline": "mean", "covers": Reflecting.covers, "merges": Reflecting.merges}
    options = read_options("agent.options", config.agent.options, {key: (value,) for key, value in known.items()})
    reflecting = Reflecting.from_config(config, options.pop("covers"), options.pop("merges"))
    try:
        options["baseline"] = None if options["baseline"] == "mean" else float(options["baseline"])
    except ValueError:
        raise UserError(f"agent.options.baseline cannot be {options['baseline']!r}. Give a number, or mean.") from None
    return reflecting, Reranking(**options)


def turns_of(session: Session) -> list[Said]:
    return [{**vars(turn), "date": f"{session.date:%Y-%m-%d}"} for turn in session.turns]


class ReflectiveMemory:
    """`model` is a backend, or a function from chat messages to the reply's text."""

    def __init__(
        self,
        bank: Bank,
        model: Backend | Chat,
        settings: Reflecting | None = None,
        reranker: Reranker | None = None,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> None:
        self.bank, self.reranker = bank, reranker or Reranker(bank)
        self.asker = Asker(FunctionBackend(model) if callable(model) else model, settings or Reflecting())
        self.counts = collections.Counter[str]()
        self._sampling, self._rng = Sampling(temperature, top_p), np.random.default_rng(seed)
        self._session, self._recent = 0, dict[int, Message]()

    @classmethod
    def from_config(cls, config: Config, bank: Bank, model: Backend, seed: int | None = None) -> Self:
        (reflecting, reranking), sampled = read_settings(config), config.eval
        reranker = Reranker(bank, reranking)
        return cls(bank, model, reflecting, reranker, temperature=sampled.temperature, top_p=sampled.top_p, seed=seed)

    def respond(self, message: str) -> str:
        """One whole turn: recall, reply, and learn from the citations. `message` is stored before the model runs."""
        recall, recent = self.recall(message, explore=True), list(self._recent.values())
        self.note("user", message)
        shown = self.texts(recall)
        [reply] = self.ask([self.asker.answer(message, shown, recent)])
        if not isinstance(reply, Reply):
            raise UserError(f"The message is stored, but the model gave no reply: {reply}")
        self.note("assistant", answer := reply.text.strip())
        with contextlib.suppress(UserError):  # the answer is worth more than its citations
            verdicts = self.ask(self.asker.cite(message, answer, shown))
            self.learn(recall, self.asker.read_citations(verdicts, recall.shown))
        return answer

    def recall(self, query: str, *, explore: bool = False) -> Recall:
        """Leaves out the last few turns of the conversation under way, which an agent still sees."""
        [vector] = self.bank.embed([query])
        found = self.bank.search(vector, self.reranker.settings.candidates + len(self._recent), *_KINDS, "note")
        candidates = [entry for entry in found if entry.id not in self._recent]
        recall = self.reranker.rank(vector, candidates, self._rng if explore else None)
        return dataclasses.replace(recall, shown=[self.asker.fitted(entry, query) for entry in recall.shown])

    def texts(self, recall: Recall) -> list[str]:
        return [self.asker.show(entry) for entry in recall.shown]

    def learn(self, recall: Recall, cited: Collection[int] | None) -> None:
        self.reranker.learn(recall, cited)

    def note(self, speaker: str, text: str) -> None:
        """Stores a turn of the current session at once, so that it can be recalled even if the process dies."""
        self._session = self._session or self._new_session()
        [id] = self._store(Session(datetime.datetime.now(), (Utterance("", speaker, text),)), self._session)
        self._recent[id] = Message("assistant" if speaker == "assistant" else "user", self.asker.cut(text))
        self._recent = dict(list(self._recent.items())[-_RECENT_TURNS:])

    def note_session(self, session: Session) -> None:
        self._store(session, self._new_session())

    def reflect(self) -> None:
        """Ends the session, and extracts topics from all that are not yet reflected on. No turn is ever dropped."""
        self._session, self._recent = 0, {}
        turns = sorted(self.bank.list(_OPEN), key=lambda turn: turn.data["session"])
        sessions = itertools.groupby(turns, lambda turn: turn.data["session"])
        windows = [window for _, own in sessions for window in self.asker.windows(list(own))]
        extracted = self.ask(list(map(self.asker.extract, windows)))
        for window, reply in zip(windows, extracted, strict=True):
            topics = read_topics(reply, len(window))
            self.counts.update(windows=1, unread_windows=topics is None)
            topics = [topic for topic in topics or () if not echoes_example(topic.summary, window)]
            self._file(window, self._merged(self._placed(window, topics)))

    def ask(self, calls: Sequence[Call]) -> list[Reply | str]:
        """Each call's reply, or why it was refused. A server's outage is an error, and leaves open turns open."""
        got = replies(calls, self.asker.backend, self._sampling, (int(self._rng.integers(2**32)),))
        raise_outages(got)
        self.counts.update(llm_calls=len(got), failed_calls=sum(not isinstance(reply, Reply) for reply in got))
        return got

    def _new_session(self) -> int:
        with self.bank.transaction():
            self.bank.set_state("sessions", number := self.bank.state("sessions", 0) + 1)
        return number

    def _store(self, session: Session, number: int) -> list[int]:
        texts = list(map(str, session.turns))
        rows = list(zip(texts, turns_of(session), self.bank.embed(texts), strict=True))
        with self.bank.transaction():
            return [self.bank.add(t, {"session": number, "turns": [said]}, kind=_OPEN, vector=v) for t, said, v in rows]

    def _placed(self, window: Sequence[Entry], topics: Sequence[Topic]) -> list[_Note]:
        """Each topic that resembles a turn it cites, with the stored one that it goes into, if any."""
        notes, offers, settings = [], [], self.asker.settings
        for topic, vector in zip(topics, self.bank.embed([topic.summary for topic in topics]), strict=True):
            turns = [window[place] for place in topic.turns]
            if covered := {turn.id for turn in turns if turn.vector @ vector >= settings.covers}:
                notes.append(_Note(topic.summary, turns, covered))
                similar = self.bank.search(vector, _OFFERED, _TOPIC)
                offers.append([entry for entry in similar if (entry.similarity or 0) >= settings.merges])
        asked = [number for number, offered in enumerate(offers) if offered]
        for n, reply in zip(
            asked, self.ask([self.asker.place(notes[n].summary, offers[n]) for n in asked]), strict=True
        ):
            if (place := read_place(reply, len(offers[n]))) is not None:
                notes[n] = notes[n]._replace(into=offers[n][place])
        return notes

    def _merged(self, notes: Sequence[_Note]) -> list[_Note]:
        """One note for each topic that is merged into. If no summary of them can be read, theirs are joined."""
        groups = collections.defaultdict(list)
        for note in notes:
            groups[note.into.id if note.into else None].append(note)
        merged = groups.pop(None, [])
        summaries = [[own[0].into.text, *(note.summary for note in own)] for own in groups.values() if own[0].into]
        written = self.ask(list(map(self.asker.merge, summaries)))
        for own, parts, reply in zip(groups.values(), summaries, written, strict=True):
            summary = reply.text.strip() if isinstance(reply, Reply) and not reply.truncated else ""
            joint, *apart = self.bank.embed([summary, *parts])
            summary = summary if min(joint @ one for one in apart) >= self.asker.settings.covers and summary else ""
            turns = sorted({turn.id: turn for note in own for turn in note.turns}.values(), key=lambda turn: turn.id)
            covered = {id for note in own for id in note.covered}
            merged.append(_Note(summary or " ".join(dict.fromkeys(parts)), turns, covered, own[0].into))
        return merged

    def _file(self, window: Sequence[Entry], notes: Sequence[_Note]) -> None:
        vectors, replaced = self.bank.embed([note.summary for note in notes]), [n.into for n in notes if n.into]
        with self.bank.transaction():
            if not all(self.bank.get(entry.id) for entry in (*window, *replaced)):
                return  # another process came first, and what is still open waits for the next reflection
            self.bank.delete(entry.id for entry in (*window, *replaced))
            for note, vector in zip(notes, vectors, strict=True):
                turns: list[Said] = [said for e in filter(None, (note.into, *note.turns)) for said in e.data["turns"]]
                self.bank.add(note.summary, {"turns": turns}, kind=_TOPIC, vector=vector)
            for turn in window:
                if not any(turn.id in note.covered for note in notes):
                    self.bank.add(turn.text, turn.data, kind=_TURN, vector=turn.vector)
        self.counts.update(added=len(notes) - len(replaced), merged=len(replaced))
