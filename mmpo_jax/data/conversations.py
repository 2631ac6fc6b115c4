"""Reads dated sessions with their questions: LongMemEval, LoCoMo, MSC, or plain chat messages."""

import datetime
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmpo_jax.data.dates import EPOCH, read_date
from mmpo_jax.data.dialogues import Conversation, Question, Session, Utterance
from mmpo_jax.data.fields import Malformed, as_list, as_structure, as_text, named_fields, placed, read_answers
from mmpo_jax.data.records import read_records

Fields = Mapping[str, Any]

_SPEAKER, _TEXT, _DATE = (
    ("speaker", "role"),
    ("text", "content"),
    ("date", "datetime", "timestamp", "time", "created_at", "create_time"),
)
_HAYSTACK = ("haystack_sessions", "haystack_dates", "haystack_session_ids")
_HOURS = {"hour": 1, "day": 24, "week": 168}


def read_conversations(path: str | os.PathLike[str]) -> Sequence[Conversation]:
    """Every conversation of a file, or a `UserError` that names the first record that cannot be read."""
    forms = {"haystack_sessions": _longmemeval, "conversation": _locomo, "dialog": _msc}
    conversations, chats = list[Conversation](), dict[str, list[tuple[Fields, str]]]()
    for number, (place, record) in enumerate(read_records(path, (*_SPEAKER, *_TEXT, "messages"))):
        with placed(place):
            fields = _fields(record)
            if form := next((read for key, read in forms.items() if isinstance(fields.get(key), list | dict)), None):
                conversations.append(form(fields, str(number)))
            else:
                name = as_text(
                    _first(fields, ("conversation_id", "conversation", "chat_id", "user_id"), "0"),
                    "the conversation's id",
                )
                chats.setdefault(name, []).append((fields, place))
    return conversations + [_chat(name, records) for name, records in chats.items()]


def _longmemeval(fields: Fields, default_id: str) -> Conversation:
    """Its session ids tell which sessions hold the answer, and may repeat, so turns are numbered afresh."""
    listed, dates, names = (as_list(fields.get(key, [])) for key in _HAYSTACK)
    if len(dates) != len(listed) or len(names) not in (0, len(listed)):
        raise Malformed(f"the lists {', '.join(_HAYSTACK)} differ in length")
    sessions = [_session(date, turns, n) for n, (date, turns) in enumerate(zip(dates, listed, strict=True), 1)]
    marked = [
        turn.id
        for session, turns in zip(sessions, listed, strict=True)
        for turn, raw in zip(session.turns, as_list(turns), strict=True)
        if str(_fields(raw).get("has_answer")).lower() in ("true", "1", "yes")
    ]
    answering = as_list(fields.get("answer_session_ids", []))
    whole = [turn.id for name, own in zip(names, sessions, strict=False) if name in answering for turn in own.turns]
    name = as_text(fields.get("question_id", default_id), "the id")
    return _sorted(name, sessions, [_question(fields, name, marked or whole, answerable=not name.endswith("_abs"))])


def _locomo(fields: Fields, default_id: str) -> Conversation:
    parts, name = _fields(fields["conversation"]), as_text(fields.get("sample_id", default_id), "the id")
    numbers = sorted(int(found[1]) for key in parts if (found := re.fullmatch(r"session_([1-9]\d*)", key)))
    sessions = [_session(parts.get(f"session_{n}_date_time"), parts[f"session_{n}"], n) for n in numbers]
    known, questions = {turn.id for session in sessions for turn in session.turns}, []
    for number, asked in enumerate(map(_fields, as_list(fields.get("qa", [])))):
        cited = re.findall(r"D:?(\d+):(\d+)", " ".join(map(str, as_list(asked.get("evidence", [])))))
        ids = (f"D{int(session)}:{int(turn)}" for session, turn in cited)
        questions.append(_question(asked, f"{name}-{number}", filter(known.__contains__, ids)))
    return _sorted(name, sessions, questions)


def _msc(fields: Fields, default_id: str) -> Conversation:
    """It has only the pause after each earlier session, so the first is dated at the epoch."""
    date, sessions = EPOCH, []
    for number, part in enumerate([*map(_fields, as_list(fields.get("previous_dialogs", []))), fields], 1):
        turns = zip(itertools.cycle(("Speaker 1", "Speaker 2")), map(_fields, as_list(part.get("dialog", []))))
        sessions.append(_session(date, [{"speaker": speaker, **turn} for speaker, turn in turns], number))
        count, unit = as_text(part.get("time_num", 0), "time_num").strip(), str(part.get("time_unit", "hours"))
        if not (re.fullmatch(r"\d{1,4}", count) and (hours := _HOURS.get(unit.strip().lower().removesuffix("s")))):
            raise Malformed(f"the pause {count} {unit} is not a number of hours, days or weeks")
        date += datetime.timedelta(hours=int(count) * hours)
    return _sorted(default_id, sessions, [])


def _chat(name: str, records: Sequence[tuple[Fields, str]]) -> Conversation:
    """A record is a session, a question or a message. Messages that name no session form one for each day."""
    date, questions = EPOCH, list[Question]()
    by_session: dict[str, tuple[int, datetime.datetime, list[tuple[datetime.datetime, Utterance]]]] = {}
    for fields, place in records:
        with placed(place):
            if "question" in fields:
                cited = (as_text(item, "the evidence") for item in as_list(as_structure(fields.get("evidence", []))))
                questions.append(_question(fields, f"{name}-{len(questions)}", cited))
                if not ("messages" in fields or (fields.keys() & _SPEAKER and fields.keys() & _TEXT)):
                    continue
            messages = list(map(_fields, as_list(as_structure(fields.get("messages", dict(fields))))))
            date = said_at = read_date(_first(fields, _DATE, _first(messages[0], _DATE, date) if messages else date))
            named = _first(fields, ("session_id", "session"), place if "messages" in fields else date.date())
            number, _, turns = by_session.setdefault(str(named), (len(by_session) + 1, date, []))
            for message in messages:
                said_at = read_date(_first(message, _DATE, said_at))
                turns.append((said_at, _utterance(message, f"D{number}:{len(turns) + 1}")))
    sessions = [
        Session(min([date, *(at for at, _ in turns)]), tuple(turn for _, turn in sorted(turns, key=lambda t: t[0])))
        for _, date, turns in by_session.values()
    ]
    with placed(records[0][1]):
        return _sorted(name, sessions, questions)


def _sorted(name: str, sessions: Sequence[Session], questions: Sequence[Question]) -> Conversation:
    if not sessions:
        raise Malformed(f"the conversation {name} has no sessions")
    return Conversation(name, tuple(sorted(sessions, key=lambda session: session.date)), tuple(questions))


def _session(date: Any, turns: Any, number: int) -> Session:
    said = (_utterance(turn, f"D{number}:{place}") for place, turn in enumerate(as_list(turns), 1))
    return Session(read_date(date), tuple(said))


def _utterance(turn: Any, default_id: str) -> Utterance:
    fields = _fields(turn)
    speaker, text = _first(fields, _SPEAKER, None), _first(fields, _TEXT, "" if "tool_calls" in fields else None)
    if speaker is None or text is None:
        raise Malformed(f"the message {turn!r:.60} lacks a role (or speaker) or a content (or text)")
    parts = _text_parts(text)
    parts += [f"[photo: {fields['blip_caption']}]"] if fields.get("blip_caption") else []
    text = " ".join(filter(None, (as_text(part, "a message").strip() for part in parts)))
    return Utterance(str(fields.get("dia_id", default_id)).strip(), as_text(speaker, "a speaker").strip(), text)


def _text_parts(content: Any) -> list[Any]:
    """A part with no text, such as an image, gives none."""
    inner = (
        _first(_fields(part), (*_TEXT, "parts"), []) if isinstance(part, dict) else None for part in as_list(content)
    )
    return [
        text
        for part, own in zip(as_list(content), inner, strict=True)
        for text in ([part] if own is None else _text_parts(own))
    ]


def _question(fields: Fields, name: str, evidence: Iterable[str], *, answerable: bool = True) -> Question:
    if not (question := as_text(fields.get("question", ""), "the question").strip()):
        raise Malformed(f"the question {name} has no text")
    golds, date = read_answers(fields), _first(fields, ("question_date", *_DATE), None)
    aliases = (alias.strip() for gold in golds for alias in re.split(r"\(or (.*)\)\.?$", gold))
    kept = ("adversarial_answer",) if answerable else ("answer",)
    return Question(
        id=as_text(fields.get("question_id", name), "the id"),
        question=question,
        answers=tuple(dict.fromkeys(filter(None, aliases))) if answerable else (),
        evidence=tuple(dict.fromkeys(evidence)),
        kind=as_text(_first(fields, ("question_type", "category"), ""), "the question's type"),
        date=None if date is None else read_date(date),
        extra={key: fields[key] for key in kept if key in fields},
    )


def _fields(value: Any) -> Fields:
    if not isinstance(value, dict):
        raise Malformed(f"{value!r:.40} stands where an object belongs")
    return named_fields(value, {*_SPEAKER, *_TEXT, *_DATE, *_HAYSTACK, "question", "answer", "messages"})


def _first(fields: Fields, keys: Sequence[str], default: Any) -> Any:
    return next((fields[key] for key in keys if key in fields), default)
