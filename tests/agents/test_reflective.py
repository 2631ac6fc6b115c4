import signal
import subprocess
import sys
import threading

import pytest

from mmpo_jax import chat
from mmpo_jax.agents import ReflectiveMemory
from mmpo_jax.banks import Bank
from mmpo_jax.errors import UserError
from mmpo_jax.methods.rmm.reflection import Reflecting, read_first_sentence, read_topics
from mmpo_jax.rollout import Reply
from tests import tiny
from tests.served import prompt_of, serve


@pytest.fixture
def bank(tmp_path):
    with Bank(tmp_path / "bank", "words") as bank:
        yield bank


def scripted(**replies):
    """A model that replies by the kind of request."""
    marks = {"extract": "List what is worth", "place": "Stored notes", "merge": "Join them", "cite": "Which memories"}
    return lambda messages: next(
        (replies[kind] for kind, mark in marks.items() if mark in messages[-1]["content"]), "Noted."
    )


def tell(bank, model, *texts, **settings):
    memory = ReflectiveMemory(bank, model, Reflecting(**settings))
    for text in texts:
        memory.note("user", text)
    memory.reflect()
    return [(entry.kind, entry.text, [turn["text"] for turn in entry.data["turns"]]) for entry in bank.list()]


def test_topics_are_added_then_merged_with_their_turns(bank):
    assert tell(bank, scripted(extract="The user lives in Oslo. [2]"), "Hello", "I live in Oslo") == [
        ("topic", "The user lives in Oslo.", ["I live in Oslo"]),
        hello := ("turn", "user: Hello", ["Hello"]),
    ]
    model = scripted(extract="- The user lives in Porto (turn 1)", place="1", merge="The user lives in Porto now.")
    merged = ("topic", "The user lives in Porto now.", ["I live in Oslo", "I live in Porto"])
    assert tell(bank, model, "I live in Porto") == [hello, merged]
    assert bank.search("Porto now", 1)[0].text == merged[1]


@pytest.mark.parametrize(("found_by", "first"), [("summary", "topic"), ("turns", "turn")])
def test_a_vague_summary_hides_the_evidence_unless_topics_are_found_by_their_turns(bank, found_by, first):
    model = scripted(extract="What the user likes is good soup. [1]")
    tell(bank, model, "Good soup", "Nobody here likes rain more than me", found_by=found_by)
    assert bank.search("What is it the user likes?", 1)[0].kind == first


def test_a_merged_topic_is_found_by_its_old_and_its_new_turns(bank):
    tell(bank, scripted(extract="The user lives in Oslo. [1]"), "I live in Oslo", found_by="turns")
    model = scripted(extract="The user lives in Porto. [1]", place="1", merge="The user lives in Porto now.")
    tell(bank, model, "I live in Porto", found_by="turns", merges=0.1)
    [topic] = bank.list()
    both = bank.embed(["user: I live in Oslo", "user: I live in Porto"]).sum(0)
    assert topic.vector == pytest.approx(both / (both @ both) ** 0.5, abs=1e-6)
    with pytest.raises(UserError, match=r"found_by cannot be 'turn'.*turns"):
        Reflecting(found_by="turn")


@pytest.mark.parametrize(
    "reply", ["", "none", "Sure! Here you go", "The user plays oboe [7]", "Zebras graze. [1]", "Tom: I play oboe [1]"]
)
def test_a_reply_that_cannot_be_read_or_says_something_else_loses_no_turn(bank, reply):
    assert tell(bank, scripted(extract=reply), "I play oboe") == [("turn", "user: I play oboe", ["I play oboe"])]


def test_a_topic_that_cites_the_wrong_number_still_gets_its_turn(bank):
    assert tell(bank, scripted(extract="Lives in Oslo. [1]"), "Hello", "Goodbye", "I live in Oslo") == [
        ("topic", "Lives in Oslo.", ["Hello", "I live in Oslo"]),
        ("turn", "user: Hello", ["Hello"]),
        ("turn", "user: Goodbye", ["Goodbye"]),
    ]


def test_the_request_for_topics_names_each_speaker_once_and_as_text(bank):
    requests = []
    settings = Reflecting(memory_prompt="{chunk}\nWhat is worth remembering about {speakers}. ")
    memory = ReflectiveMemory(bank, lambda messages: requests.append(messages[-1]["content"]) or "none", settings)
    for speaker in ("Ada", "{chunk}", "Ada"):
        memory.note(speaker, "Hello")
    memory.reflect()
    assert "remembering about Ada and {chunk}. " in requests[0]


def test_a_long_topic_shows_the_turns_that_the_question_is_about(bank):
    turns = ["The dog is called Biscuit", *(f"The dog barks {n} " + "and barks " * 20 for n in range(7))]
    tell(bank, scripted(extract="The dog is called Biscuit and barks. [1-8]"), *turns)
    memory = ReflectiveMemory(bank, scripted())
    [shown] = memory.texts(memory.recall("What is it called?"))
    assert ": The dog is called Biscuit" in shown and "barks 6" in shown and "barks 0" not in shown


@pytest.mark.parametrize(
    ("unnumbered", "reply", "topics"),
    [
        ("skip", "The user lives in Oslo. It is cold.", []),
        ("first_sentence", "The user lives in Oslo. It is cold.", ["The user lives in Oslo."]),
        ("first_sentence", "The user lives in Oslo. [7]", ["The user lives in Oslo."]),
        ("first_sentence", "Hello, user.\nThe user lives in Oslo. [2]", ["The user lives in Oslo."]),
        ("first_sentence", "Nothing comes to mind.", []),
        ("first_sentence", "none", []),
    ],
)
def test_a_reply_without_turn_numbers_gives_a_topic_on_request_if_it_resembles_a_turn(bank, unnumbered, reply, topics):
    stored = tell(bank, scripted(extract=reply), "Hello", "I live in Oslo", unnumbered=unnumbered)
    assert [(text, turns) for kind, text, turns in stored if kind == "topic"] == [
        (topic, ["I live in Oslo"]) for topic in topics
    ]
    assert sorted(turn for _, _, turns in stored for turn in turns) == ["Hello", "I live in Oslo"]


def test_a_first_sentence_is_whole():
    assert read_first_sentence(Reply("Dr. Lee is kind. She", (), truncated=True)) == [("Dr. Lee is kind.", ())]
    assert read_first_sentence(Reply("Lee is kind\nShe", (), truncated=True)) == [("Lee is kind", ())]
    for reply in (Reply("Dr. Lee is", (), truncated=True), Reply("", ()), Reply("...", ()), "the prompt is too long"):
        assert read_first_sentence(reply) is None


def test_turn_numbers_in_their_usual_spellings():
    reply = Reply("1) Cats [1-3, 5].\nchatter\n* Dogs (turns: 4)\nBirds [0]\n2.5 mg [2]", ())
    assert read_topics(reply, 5) == [("Cats", [0, 1, 2, 4]), ("Dogs", [3]), ("2.5 mg", [1])]


@pytest.mark.parametrize(("reply", "known"), [("[1]", True), ("None.", True), ("Hard to say", False), ("9", False)])
def test_citations_that_cannot_be_read_teach_nothing(bank, reply, known):
    tell(bank, scripted(extract="none"), "I play oboe")
    assert ReflectiveMemory(bank, scripted(cite=reply)).respond("What do I play?") == "Noted."
    assert (bank.state("reranker/feedback") is not None) == known


def test_the_local_engine_cites_by_closed_choices(bank):
    tell(bank, scripted(extract="none"), "I play oboe", "I live in Oslo")
    memory = ReflectiveMemory(bank, tiny.engine())
    recall = memory.recall("oboe")
    replies = memory.ask(memory.asker.cite("What do I play?", "Oboe", memory.texts(recall)))
    assert len(replies) == 2 and {reply.text for reply in replies} <= {"Yes", "No"}
    assert memory.asker.read_citations(replies, recall.shown) is not None


def test_chat_recalls_in_a_new_process_after_a_kill_in_mid_reply(tmp_path, monkeypatch, capsys):
    asked, released = threading.Event(), threading.Event()

    def respond(body):
        if "Porto" in prompt_of(body) and not asked.is_set():
            asked.set()
            released.wait(60)
        return prompt_of(body)

    with serve(respond) as server:
        flags = [f"--bank={tmp_path / 'bank'}", "--config.bank.encoder=words", f"--config.endpoint.url={server.url}"]
        with subprocess.Popen([sys.executable, "-m", "mmpo_jax.chat", *flags], stdin=subprocess.PIPE) as first:
            first.stdin.write(b"My cat is called Miso.\nI moved to Porto.\n")
            first.stdin.flush()
            assert asked.wait(120)
            first.send_signal(signal.SIGKILL)
        released.set()
        monkeypatch.setattr(chat, "_messages", lambda: ["What do you know of me?"])
        chat.main(flags)
        said = capsys.readouterr().out
        assert "Miso" in said and "Porto" in said
        chat.main([*flags, "--user=another"])
        assert "Miso" not in capsys.readouterr().out
    chat.main([flags[0], "--list"])
    assert "user: I moved to Porto." in capsys.readouterr().out
    chat.main([flags[0], "--delete-user"])
    assert b"Miso" not in (tmp_path / "bank").read_bytes()
