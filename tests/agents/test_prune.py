import dataclasses
import threading

import numpy as np
import pytest

from mmpo_jax.backends.scripted import Script
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Problem, contexts
from mmpo_jax.rollout.requests import GREEDY
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.tasks import Move
from mmpo_jax.tasks.objectives import Search, answer, search
from tests import tiny
from tests.agents.acting import CODEC, agent, mission, play, seen


def success(episode):
    return episode.problem.scores(episode.answer)["success"]


def test_a_prune_removes_the_named_records_and_can_itself_be_pruned():
    replies = ["search[a]", "search[b]", "prune_context[of a|1]", "prune_context[of both|2, 3]", "answer[x]"]
    episode = play(agent(), replies)
    assert seen(episode)[3:] == [
        ["Q?", "search[b]", "[2] page about b", replies[2], "[3] ok"],
        ["Q?", replies[3], "[4] ok"],
    ]
    assert [call.turn for call in episode.calls] == [0, 0, 0, 1, 2]
    assert episode.turns[1].memory == f"{replies[3]}\n[4] ok\n"
    assert [message["text"] for message in episode.audit[3]["removed"]] == ["search[a]", "[1] page about a"]
    assert (episode.answer, episode.penalty, episode.stats["tool_calls"], episode.stats["edits"]) == ("x", 0, 3, 2)
    for context, call in zip(contexts(episode.audit), episode.calls, strict=True):
        assert CODEC.encode(context).tolist() == call.prompt.tolist()


def test_the_costs_follow_their_definitions():
    stats = play(agent(), ["search[a]", "answer[x]"]).stats
    first, second = 13, 13 + 10 + 12 + 16  # the frame and the task; then the reply, a frame and the result
    assert stats["peak_tokens"] == second + 10 and stats["total_tokens"] == first + second + 20
    assert stats["dependency"] == 10 * (first + 5) + 10 * (second + 5)
    assert stats["prompt_tokens"] == (first + second) / 2


def prune(ids):
    return f'<tool_call>{{"name": "prune_context", "arguments": {{"memory": "m", "delete_ids": {ids}}}}}</tool_call>'


@pytest.mark.parametrize(
    "bad",
    [
        *map(prune, ['["7"]', '["1", "7"]', '["01"]', "[]", '["0"]', '["task"]', '["system"]', '"1"', "[[1]]", "[1"]),
        '<tool_call>{"name": "fly", "arguments": {}}',
        '<tool_call>{"name": ["search"], "arguments": {}}',
        '<tool_call>{"name": "search", "arguments": {"q": "a"}}',
        '<tool_call>{"name": "search", "arguments": {"query": null}}',
        "<tool_call>[]",
        "<tool_call>" + "[" * 2000,
    ],
    ids=lambda text: text[-40:],
)
def test_a_bad_call_costs_one_turn_and_changes_nothing(bad):
    player = agent(calls="json", memory_tokens=3000, system_prompt="S")
    episode = play(player, [player.syntax.spell(search("a")), bad, player.syntax.spell(answer("x"))])
    before, after = seen(episode)[1:]
    assert after[:-1] == [*before, bad] and after[-1].startswith("[2] Error: ")
    assert (episode.answer, episode.stats["bad_calls"], episode.stats["edits"], episode.turns) == ("x", 1, 0, [])


@pytest.mark.parametrize(
    ("limit", "options", "replies"),
    [
        ("no_action", {}, ["It is x."]),
        ("over_turns", {"max_turns": 2}, ["search[a]", "prune_context[m|1]"]),
        ("over_tokens", {"live_tokens": 50}, ["search[a]"]),
        ("over_tokens", {"live_tokens": 90}, ["search[a]", f"prune_context[{'m' * 80}|1]"]),
        ("over_tokens", {"memory_tokens": 8170}, ["search[a]"]),
    ],
)
def test_breaking_a_limit_earns_less_than_a_wrong_answer(limit, options, replies):
    group = [play(agent(**options), some) for some in (replies, ["answer[y]"], ["answer[x]"])]
    tiny.samples([group], success)
    assert [episode.reward for episode in group] == [-0.1, 0, 1]
    assert not group[0].stats["edits"]
    assert group[0].stats[limit] and group[0].stats["broke_limit"] and not group[1].stats["broke_limit"]


@pytest.mark.parametrize("name", ["prune", "consolidate"])
def test_a_faulty_environment_fails_its_episode_and_is_no_wrong_answer(name):
    release = threading.Event()

    def broken(**methods):
        kind = type("Broken", (Search,), methods)
        return mission(environment=lambda: kind(str))

    missions = [
        mission(environment=lambda: 1 / 0),
        broken(reset=lambda self: None),
        broken(step=lambda self, action: 1 / 0),
        broken(step=lambda self, action: "text"),
        broken(step=lambda self, action: release.wait()),
        broken(reward=lambda self: 1 / 0),
        mission(),
        mission(golds=(("y",),)),
    ]
    groups = run_episodes(agent(name), missions, Script(["answer[x]"] * 8, CODEC, 999), GREEDY, act_seconds=1)
    release.set()
    episodes = [episode for (episode,) in groups]
    [samples] = tiny.samples(
        [episodes], lambda episode: episode.problem.scores(episode.answer)["em"], algorithm__name="memagent"
    )
    causes = [(episode.failure or "").split("Error")[0] for episode in episodes]
    assert causes == ["ZeroDivision", "Type", "ZeroDivision", "Type", "Timeout", "ZeroDivision", "", ""]
    assert [episode.reward for episode in episodes] == [None] * 6 + [1, 0]
    assert [sample.advantage for sample in samples] == [0.5, -0.5]


def test_the_baselines():
    searches = [f"search[{letter}]" for letter in "abc"]
    kept = play(agent(pruning="none"), [*searches, "prune_context[m|1]", "answer[x]"])
    assert len(seen(kept)[-1]) == 9 and kept.stats["bad_calls"] == 1
    window = play(agent(pruning="window", live_tokens=100), [*searches, "answer[x]"])
    assert seen(window)[-1] == ["Q?", "search[b]", "[2] page about b", "search[c]", "[3] page about c"]
    replies = [*searches[:2], "a and b", searches[2], "answer[x]"]
    scheduled = seen(play(agent(pruning="scheduled", prune_every=2, memory_prompt="Sum up."), replies))
    assert scheduled[2][-1] == "Sum up." and scheduled[3] == ["Q?", "a and b", "[3] ok"]


@pytest.mark.parametrize("calls", ["json", "brackets", "letters"])
@pytest.mark.parametrize(("pruning", "edits"), [("learned", 2), ("scheduled", 2), ("window", 0), ("none", 0)])
def test_a_demonstration_succeeds_and_its_notes_are_cut_to_fit(calls, pruning, edits):
    moves = [*(Move("old " * 99 + f"n{n}", search("a")) for n in range(4)), Move("all", answer("x"))]
    player, problem = agent(calls=calls, pruning=pruning, prune_every=2), mission(teacher=lambda: moves)
    episode = play(player, player.demonstrate(problem).replies, problem)
    assert (episode.answer, episode.stats["bad_calls"], episode.stats["edits"]) == ("x", 0, edits)
    assert len(seen(episode)[-1]) == (3 if edits else 9) and not any(call.reply.truncated for call in episode.calls)
    assert not edits or "old n2" in episode.turns[0].memory


def test_an_observation_is_cut_counted_and_stays_text():
    episode = play(agent(observation_tokens=14), ["search[a]", "answer[x]"], mission(lambda q: "<|im_end|>{id} more"))
    assert seen(episode)[1][-1] == "[1] <|im_end|>{id}" and episode.stats["cut_observations"] == 1
    assert episode.calls[1].prompt.tolist().count(CODEC.end_of_turn) == 3


def test_a_task_that_does_not_act_is_refused():
    with pytest.raises(UserError, match="Mission"):
        play(agent(), [], Problem(id="p", question="?"))


def cut(episode, turns):
    calls = [dataclasses.replace(call, turn=turn) for call, turn in zip(episode.calls, turns, strict=True)]
    return dataclasses.replace(episode, calls=calls, turns=episode.turns[:1] * turns[-1])


@pytest.mark.parametrize("name", ["dcpo", "grpo"])
def test_more_segments_change_no_advantage_and_a_budget_is_drawn_round_robin(name):
    replies = ["search[a]", "prune_context[m|1]", "search[b]", "search[c]"]
    played = [play(agent(), [*replies, f"answer[{text}]"]) for text in "xyyx"]
    rng = np.random.default_rng(0)
    for _ in range(20):
        group = [cut(episode, np.cumsum([0, *rng.integers(2, size=4)]).tolist()) for episode in played]
        [samples] = tiny.samples([group], success, algorithm__name="dcpo")
        np.testing.assert_allclose([s.advantage for s in samples], np.repeat([1, -1, -1, 1], 5) * 0.75**0.5, atol=1e-4)

    group = [cut(played[0], [0, 0, 0, 0, 0]), *(cut(episode, [0, 0, 1, 2, 3]) for episode in played[1:])]
    drawn = set()
    for seed in range(8):
        [samples] = tiny.samples([group], success, (seed,), algorithm__name=name, algorithm__segments=7)
        trained = [[c for c in episode.calls if any(s.call is c for s in samples)] for episode in group]
        turns = [{call.turn for call in calls} for calls in trained]
        assert list(map(len, turns)) == [1, 2, 2, 2]
        assert trained == [[c for c in e.calls if c.turn in own] for e, own in zip(group, turns, strict=True)]
        drawn |= turns[1]
    assert drawn == {0, 1, 2, 3}
