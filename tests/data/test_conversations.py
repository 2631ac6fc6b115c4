import datetime
import json

import pytest

from mmpo_jax.data import read_conversations
from mmpo_jax.data.dates import read_date
from mmpo_jax.errors import UserError

MAY = datetime.datetime(2023, 5, 8, 13, 56)


@pytest.fixture
def read(tmp_path):
    def from_records(*records):
        path = tmp_path / "records.txt"
        path.write_text("\n".join(map(json.dumps, records)))
        return read_conversations(path)

    return from_records


def texts(conversation):
    return [[turn.text for turn in session.turns] for session in conversation.sessions]


def say(text, **more):
    return {"role": "user", "content": text, **more}


@pytest.mark.parametrize(
    "written", ["1:56 pm on 8 May, 2023", "2023/05/08 (Mon) 13:56", "2023-05-08T15:56+02:00", 1683554160, 1683554160000]
)
def test_dates(written):
    assert read_date(written) == MAY
    assert [read_date(f"12:05 {half} on 1 June, 2023").hour for half in ("am", "pm")] == [0, 12]


def test_longmemeval_is_sorted_stably_and_its_ids_leak_nothing(read):
    record = {
        "question_id": "q",
        "question": "How long?",
        "answer": "25 minutes (or 25:00)",
        "haystack_dates": ["2023/05/09 (Tue) 01:00", *["2023/05/08 (Mon) 13:56"] * 2],
        "haystack_session_ids": ["answer_1", "twice", "twice"],
        "haystack_sessions": [[say("c"), say("d")], [say("a")], []],
        "answer_session_ids": ["answer_1"],
    }
    marked = record | {"haystack_sessions": [[say("c"), say("d", has_answer=True)], [], []], "answer": 3}
    plain, marked, absent = read(record, marked, record | {"question_id": "q_abs"})
    assert texts(plain) == [["a"], [], ["c", "d"]] and "answer_1" not in repr(plain)
    assert (plain.questions[0].answers, plain.questions[0].evidence) == (("25 minutes", "25:00"), ("D1:1", "D1:2"))
    assert (marked.questions[0].answers, marked.questions[0].evidence) == (("3",), ("D1:2",))
    assert absent.questions[0].answers == ()


def test_msc_is_dated_by_its_pauses(read):
    earlier = [
        {"dialog": [{"text": "a"}, {"text": "b"}], "time_num": n, "time_unit": u} for n, u in ((5, "hours"), (1, "day"))
    ]
    [conversation] = read({"dialog": [{"text": "c"}], "personas": [], "previous_dialogs": earlier})
    assert texts(conversation) == [["a", "b"], ["a", "b"], ["c"]]
    assert [turn.speaker for turn in conversation.sessions[0].turns] == ["Speaker 1", "Speaker 2"]
    assert [(session.date.day, session.date.hour) for session in conversation.sessions] == [(1, 0), (1, 5), (2, 5)]


def test_plain_messages_form_sessions_by_name_or_by_day(read):
    ours, theirs = read(
        say("c", date="2024-01-02 09:00"),
        say([{"type": "text", "text": "d"}, {"type": "image_url"}]),
        say("x", conversation_id=7, session=1),
        say("a", timestamp="2024-01-01T10:00Z"),
        say("y", conversation_id=7, session=2),
        {"messages": [say("b")], "date": "2024-01-01 11:00"},
        {"question": "Last?", "answer": "d"},
    )
    assert texts(ours) == [["a"], ["b"], ["c", "d"]] and ours.questions[0].answers == ("d",)
    assert (theirs.id, texts(theirs)) == ("7", [["x"], ["y"]])


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"content": "who said it?"}, "lacks a role"),
        (say("a", date="05/06/07"), "the date '05/06/07'"),
        ({"haystack_sessions": [[]], "haystack_dates": []}, "differ in length"),
        ({"conversation": {"session_1": []}}, "the date None"),
        ({"conversation": {"speaker_a": "Ann"}}, "no sessions"),
        ({"dialog": ["hello"]}, "where an object belongs"),
        ({"dialog": [], "previous_dialogs": [{"time_num": 2, "time_unit": "moons"}]}, "2 moons"),
    ],
)
def test_a_bad_record_is_named(read, record, named):
    with pytest.raises(UserError, match=f"record 2: .*{named}"):
        read(say("fine"), record)


def test_the_real_locomo(real_data):
    conversations = read_conversations(real_data / "locomo/locomo10.json")
    questions = [question for conversation in conversations for question in conversation.questions]
    assert (len(conversations), len(questions), sum(not question.answers for question in questions)) == (10, 1986, 444)
    assert sum(len(turns) for conversation in conversations for turns in texts(conversation)) == 5882
    assert conversations[0].sessions[0].date == MAY and "[photo: a photo of a dog" in texts(conversations[0])[0][4]
    assert ("D8:6", "D9:17") in [question.evidence for question in conversations[0].questions]
    for conversation in conversations:
        ids = [turn.id for session in conversation.sessions for turn in session.turns]
        assert len(set(ids)) == len(ids) and all(set(q.evidence) <= set(ids) for q in conversation.questions)


def test_the_real_longmemeval(real_data):
    conversations = read_conversations(real_data / "longmemeval/s_5.json")
    assert [len(conversation.sessions) for conversation in conversations] == [54, 45, 41, 51, 55]
    assert [len(conversation.questions[0].evidence) for conversation in conversations] == [2, 3, 2, 2, 12]
    assert conversations[2].questions[0].answers == ("25 minutes and 50 seconds", "25:50")
