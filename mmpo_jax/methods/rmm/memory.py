"""RMM's agent: it turns finished sessions into topics, and learns from its own answers which to show.

These rules are ours, and not the paper's:

- A turn that no summary covers stays a memory of its own. A summary covers a turn that it cites and resembles. Small
  models miscount, so the most similar turn counts as cited.
- A summary that borrows a name from the prompt's example is dropped.
- A merge joins the turns and embeds the new summary. If that does not resemble its parts, their summaries are joined.
- With `agent.options.found_by=turns`, a topic is retrieved by the mean embedding of its turns, not by its summary's.
- With `agent.options.unnumbered=first_sentence`, a reply without turn numbers still gives a topic.
"""

import collections
import contextlib
import dataclasses
import datetime
import itertools
from collections.abc import Collection, Sequence
from typing import Annotated, NamedTuple, Self

import numpy as np

from mmpo_jax.backends import Policy
from mmpo_jax.backends.direct import Chat, FunctionBackend, replies
from mmpo_jax.backends.endpoint import raise_outages
from mmpo_jax.banks import Bank, Entry, Recall, Reranker, Reranking
from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.data.dialogues import Session, Utterance
from mmpo_jax.errors import UserError
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.methods.rmm.attribution import Exchange, likely_sources
from mmpo_jax.methods.rmm.reflection import (
    Asker,
    Reflecting,
    Said,
    Topic,
    echoes_example,
    read_first_sentence,
    read_place,
    read_topics,
)
from mmpo_jax.rollout import Call, Message, Reply
from mmpo_jax.rollout.requests import Backend, Sampling

# A turn is `open` until it has been reflected on. Then it is part of a `topic`, or stays as a `turn`.
_OPEN = "open"
_TURN = "turn"
_TOPIC = "topic"
_KINDS = (_OPEN, _TURN, _TOPIC)
_OFFERED = 3  # the most stored topics that a new one is offered to merge into
_RECENT_TURNS = 6  # how many turns of the current session stay in the prompt
_REFLECTING_OPTIONS = ("attribution", "margin", "found_by", "unnumbered")


class _Note(NamedTuple):
    """A topic that is about to be stored."""

    summary: str
    turns: Sequence[Entry]
    covered: Collection[int]  # the ids of the turns that the summary may stand for
    into: Entry | None = None  # the stored topic that it merges into

    def turns_vector(self) -> Annotated[HostArray, "D"]:
        """The mean embedding of the turns that it stands for. A stored topic counts once for each of its turns."""
        vectors = [turn.vector for turn in self.turns if turn.id in self.covered]
        if self.into:
            vectors += [self.into.vector] * len(self.into.data["turns"])
        return np.mean(vectors, axis=0)


def read_settings(config: Config) -> tuple[Reflecting, Reranking]:
    known = {**vars(Reranking()), "baseline": "mean"}
    known |= {name: getattr(Reflecting, name) for name in ("covers", "merges", *_REFLECTING_OPTIONS)}
    options = read_options("agent.options", config.agent.options, {key: (value,) for key, value in known.items()})
    reflecting = Reflecting.from_config(config, options.pop("covers"), options.pop("merges"))
    reflecting = dataclasses.replace(reflecting, **{name: options.pop(name) for name in _REFLECTING_OPTIONS})
    try:
        options["baseline"] = None if options["baseline"] == "mean" else float(options["baseline"])
    except ValueError:
        raise UserError(f"agent.options.baseline cannot be {options['baseline']!r}. Give a number, or mean.") from None
    if reflecting.attribution == "likelihood" and options["shown"] == 1:
        raise UserError("Attribution by likelihood compares the memories shown. Raise agent.options.shown above 1.")
    return reflecting, Reranking(**options)


def _scorer(backend: Backend, attribution: str) -> Policy | None:
    """The model whose likelihoods attribute an answer, or None if its citations do."""
    if attribution == "citations":
        return None
    if not (isinstance(backend, Policy) and backend.can_score):
        raise UserError("Attribution by likelihood needs a local model. Set attribution to citations.")
    return backend


def turns_of(session: Session) -> list[Said]:
    return [{**vars(turn), "date": f"{session.date:%Y-%m-%d}"} for turn in session.turns]


class ReflectiveMemory:
    """RMM (Tan et al., arXiv 2503.08026): a chat agent with a long-term memory, around a frozen model.

    Call `respond` for each message, and `reflect` when a session ends. To use your own agent, call `recall`, `note`
    and `learn` in place of `respond`.

    Args:
        bank: where the user's memories are kept.
        model: a backend, or a function from chat messages to the reply's text.
        settings: the token budgets, thresholds and prompts. By default, `Reflecting()`.
        reranker: by default, `Reranker(bank)`.
        temperature: of the model's sampling. 0 is greedy.
        top_p: of the model's sampling.
        seed: for that sampling and the reranker's exploration. None is unseeded.
    """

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
        self.bank = bank
        self.reranker = reranker or Reranker(bank)
        backend = FunctionBackend(model) if callable(model) else model
        self.asker = Asker(backend, settings or Reflecting())
        self._scorer = _scorer(backend, self.asker.settings.attribution)
        self.counts: collections.Counter[str] = collections.Counter()
        self._sampling = Sampling(temperature, top_p)
        self._rng = np.random.default_rng(seed)
        self._session = 0  # the current session's number, or 0 between sessions
        self._recent: dict[int, Message] = {}  # its last turns, by their ids in the bank

    @classmethod
    def from_config(cls, config: Config, bank: Bank, model: Backend, seed: int | None = None) -> Self:
        """An agent on `bank` and `model`, with the config's `agent` settings and its `eval` sampling."""
        reflecting, reranking = read_settings(config)
        reranker = Reranker(bank, reranking)
        return cls(
            bank, model, reflecting, reranker, temperature=config.eval.temperature, top_p=config.eval.top_p, seed=seed
        )

    def respond(self, message: str) -> str:
        """Returns the reply to a user's `message`, after recalling memories for it and learning which it used.

        The message is stored before the model runs, so it is kept even if the model fails.
        """
        recall = self.recall(message, explore=True)
        recent = list(self._recent.values())
        self.note("user", message)
        shown = self.texts(recall)
        [reply] = self.ask([self.asker.answer(message, shown, recent)])
        if not isinstance(reply, Reply):
            raise UserError(f"The message is stored, but the model gave no reply: {reply}")
        answer = reply.text.strip()
        self.note("assistant", answer)
        with contextlib.suppress(UserError):  # a failure to attribute must not lose the answer
            [used] = self.attribute([message], [answer], [recall])
            self.learn(recall, used)
        return answer

    def recall(self, query: str, *, explore: bool = False) -> Recall:
        """Retrieves and reranks memories. The current session's last turns are left out, since the prompt has them.

        Args:
            query: the text to find memories for.
            explore: adds Gumbel noise to the ranking, as learning needs.

        Returns:
            A `Recall`, for `texts` and `learn`. Each memory shown keeps as many turns as fit its token budget.
        """
        [vector] = self.bank.embed([query], query=True)
        found = self.bank.search(vector, self.reranker.settings.candidates + len(self._recent), *_KINDS, "note")
        candidates = [entry for entry in found if entry.id not in self._recent]
        recall = self.reranker.rank(vector, candidates, self._rng if explore else None)
        return dataclasses.replace(recall, shown=[self.asker.fitted(entry, query) for entry in recall.shown])

    def texts(self, recall: Recall) -> list[str]:
        """The text to put in a prompt for each memory that `recall` shows."""
        return [self.asker.show(entry) for entry in recall.shown]

    def attribute(
        self, messages: Sequence[str], answers: Sequence[str], recalls: Sequence[Recall]
    ) -> list[set[int] | None]:
        """For each message and its answer, the ids of the shown memories that it used, or None if that is unknown."""
        exchanges = [
            Exchange(self.asker.cut(message), answer, self.texts(recall) if answer else [])
            for message, answer, recall in zip(messages, answers, recalls, strict=True)
        ]
        if self._scorer:
            sources = likely_sources(self._scorer, exchanges, self.asker.settings.margin)
            self.counts.update(llm_calls=sum(len(exchange.memories) for exchange in exchanges))
            return [
                None if places is None else {recall.shown[place].id for place in places}
                for places, recall in zip(sources, recalls, strict=True)
            ]
        calls = [self.asker.cite(*exchange) for exchange in exchanges]
        verdicts = iter(self.ask(list(itertools.chain(*calls))))
        return [
            self.asker.read_citations(list(itertools.islice(verdicts, len(own))), recall.shown)
            for own, recall in zip(calls, recalls, strict=True)
        ]

    def learn(self, recall: Recall, cited: Collection[int] | None) -> None:
        """Trains the reranker. `cited` has the ids of the shown memories that the reply used, or is None if unknown."""
        self.reranker.learn(recall, cited)

    def note(self, speaker: str, text: str) -> None:
        """Stores a turn of the current session at once, so that it can be recalled even if the process dies."""
        self._session = self._session or self._new_session()
        session = Session(datetime.datetime.now(), (Utterance("", speaker, text),))
        [id] = self._store(session, self._session)
        self._recent[id] = Message("assistant" if speaker == "assistant" else "user", self.asker.cut(text))
        self._recent = dict(list(self._recent.items())[-_RECENT_TURNS:])

    def note_session(self, session: Session) -> None:
        """Stores a whole past session. Its turns can be recalled at once, and `reflect` turns them into topics."""
        self._store(session, self._new_session())

    def reflect(self) -> None:
        """Ends the session, and summarises as topics the turns not yet reflected on. No turn is ever dropped."""
        self._session = 0
        self._recent = {}
        turns = sorted(self.bank.list(_OPEN), key=lambda turn: turn.data["session"])
        sessions = itertools.groupby(turns, lambda turn: turn.data["session"])
        windows = [window for _, own in sessions for window in self.asker.windows(list(own))]
        extracted = self.ask(list(map(self.asker.extract, windows)))
        for window, reply in zip(windows, extracted, strict=True):
            topics = read_topics(reply, len(window))
            if topics is None and self.asker.settings.unnumbered == "first_sentence":
                topics = read_first_sentence(reply)
            self.counts.update(windows=1, unread_windows=topics is None)
            topics = [topic for topic in topics or () if not echoes_example(topic.summary, window)]
            self._file(window, self._merged(self._placed(window, topics)))

    def ask(self, calls: Sequence[Call]) -> list[Reply | str]:
        """For each call, its `Reply` or the reason why it was refused. A server's outage raises an error instead."""
        seed = (int(self._rng.integers(2**32)),)
        got = replies(calls, self.asker.backend, self._sampling, seed)
        raise_outages(got)
        self.counts.update(llm_calls=len(got), failed_calls=sum(not isinstance(reply, Reply) for reply in got))
        return got

    def _new_session(self) -> int:
        with self.bank.transaction():
            number = self.bank.state("sessions", 0) + 1
            self.bank.set_state("sessions", number)
        return number

    def _store(self, session: Session, number: int) -> list[int]:
        texts = list(map(str, session.turns))
        rows = list(zip(texts, turns_of(session), self.bank.embed(texts), strict=True))
        with self.bank.transaction():
            return [
                self.bank.add(text, {"session": number, "turns": [said]}, kind=_OPEN, vector=vector)
                for text, said, vector in rows
            ]

    def _placed(self, window: Sequence[Entry], topics: Sequence[Topic]) -> list[_Note]:
        """A note for each topic that resembles a turn. The model picks a stored topic to merge it into."""
        settings = self.asker.settings
        notes = []
        offers = []  # for each note, the stored topics that are similar enough to merge with
        for topic, vector in zip(topics, self.bank.embed([topic.summary for topic in topics]), strict=True):
            # A small model often cites the wrong numbers, so the most similar turn counts as cited too.
            nearest = int(np.argmax([turn.vector @ vector for turn in window]))
            turns = [window[place] for place in sorted({*topic.turns, nearest})]
            covered = {turn.id for turn in turns if turn.vector @ vector >= settings.covers}
            if covered:
                notes.append(_Note(topic.summary, turns, covered))
                similar = self.bank.search(vector, _OFFERED, _TOPIC)
                offers.append([entry for entry in similar if (entry.similarity or 0) >= settings.merges])
        asked = [number for number, offered in enumerate(offers) if offered]
        calls = [self.asker.place(notes[number].summary, offers[number]) for number in asked]
        for number, reply in zip(asked, self.ask(calls), strict=True):
            place = read_place(reply, len(offers[number]))
            if place is not None:
                notes[number] = notes[number]._replace(into=offers[number][place])
        return notes

    def _merged(self, notes: Sequence[_Note]) -> list[_Note]:
        """Combines the notes that merge into the same stored topic.

        The model writes their joint summary. If it is unusable, or unlike one of its parts, the parts are concatenated.
        """
        groups = collections.defaultdict(list)
        for note in notes:
            groups[note.into.id if note.into else None].append(note)
        merged = groups.pop(None, [])
        summaries = [[own[0].into.text, *(note.summary for note in own)] for own in groups.values() if own[0].into]
        written = self.ask(list(map(self.asker.merge, summaries)))
        for own, parts, reply in zip(groups.values(), summaries, written, strict=True):
            summary = reply.text.strip() if isinstance(reply, Reply) and not reply.truncated else ""
            joint, *apart = self.bank.embed([summary, *parts])
            faithful = min(joint @ one for one in apart) >= self.asker.settings.covers
            if not (summary and faithful):
                summary = " ".join(dict.fromkeys(parts))
            by_id = {turn.id: turn for note in own for turn in note.turns}
            turns = [by_id[id] for id in sorted(by_id)]
            covered = {id for note in own for id in note.covered}
            merged.append(_Note(summary, turns, covered, own[0].into))
        return merged

    def _file(self, window: Sequence[Entry], notes: Sequence[_Note]) -> None:
        """Replaces the window's open turns by the notes' topics. A turn that no note covers stays as its own memory."""
        if self.asker.settings.found_by == "turns":
            vectors = [note.turns_vector() for note in notes]
        else:
            vectors = list(self.bank.embed([note.summary for note in notes]))
        replaced = [note.into for note in notes if note.into]
        with self.bank.transaction():
            if not all(self.bank.get(entry.id) for entry in (*window, *replaced)):
                return  # another process changed them; turns that are still open wait for the next reflection
            self.bank.delete(entry.id for entry in (*window, *replaced))
            for note, vector in zip(notes, vectors, strict=True):
                sources = [note.into, *note.turns] if note.into else note.turns
                turns: list[Said] = [said for entry in sources for said in entry.data["turns"]]
                self.bank.add(note.summary, {"turns": turns}, kind=_TOPIC, vector=vector)
            for turn in window:
                if not any(turn.id in note.covered for note in notes):
                    self.bank.add(turn.text, turn.data, kind=_TURN, vector=turn.vector)
        self.counts.update(added=len(notes) - len(replaced), merged=len(replaced))
