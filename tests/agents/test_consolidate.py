import pytest

from tests.agents.acting import agent, mission, play, seen


def test_each_call_sees_the_task_and_the_last_turn_alone():
    replies = ["search[a]", "Did search[a]; got A.\nsearch[b]", "A and B\nanswer[x]"]
    episode = play(agent("consolidate", max_turns=4), replies)
    assert seen(episode)[2] == ["Q?", replies[1], "page about b\n\nTurns left: 2"]
    assert [turn.memory for turn in episode.turns] == ["", "Did search[a]; got A.", "A and B"]
    assert [call.turn for call in episode.calls] == [0, 1, 2] and episode.answer == "x"


@pytest.mark.parametrize(
    ("reply", "limit", "bad"),
    [
        ("no call", "no_action", 0),
        ("fly[a]", "no_action", 1),
        ("search[a", "no_action", 1),
        ("search[]", "over_turns", 1),
    ],
)
def test_an_invalid_action_or_the_last_turn_ends_the_episode(reply, limit, bad):
    episode = play(agent("consolidate"), [reply], mission(turns=1))
    assert (episode.answer, episode.failure, episode.penalty) == ("", None, 0)
    assert episode.stats[limit] and episode.stats["bad_calls"] == bad
