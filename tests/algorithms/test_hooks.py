"""What the trainer promises an algorithm, and what it refuses from one."""

import numpy as np
import pytest

from mmpo_jax.algorithms import GRPO, Algorithm
from mmpo_jax.algorithms.credit import Credit
from mmpo_jax.backends.endpoint import Endpoint
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.building import make_credit
from mmpo_jax.experiment.unread import note_unread_keys
from mmpo_jax.rollout import Call, Sampling, user
from mmpo_jax.training import Trainer
from tests import tiny
from tests.algorithms.test_credit import episode
from tests.training.test_train import untimed


def credit(advantages, **hooks):
    kind = type("Mine", (Algorithm,), {"advantages": lambda self, group: advantages(group), **hooks})
    return Credit(lambda episode: episode.scores["f1"], kind(tiny.smoke()))


def test_an_array_is_shared_out_over_its_turns_calls_and_a_failed_episode_is_never_seen():
    group = [episode(1, [None], calls_a_turn=2), episode(0, [None], failure="lost")]
    own = credit(lambda group: [[np.array([3.0, 4.0]), 5] for _ in group if len(group) == 1])
    own.assign([group])
    [samples] = own.samples([group])
    assert [np.ravel(sample.advantage).tolist() for sample in samples] == [[3], [5], [4], [5]]
    assert group[1].advantages == [0, 0]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (None, "each of the 1 episodes"),
        ([1.0], "Give 2 values"),
        ([[1.0]], "Give 2 values"),
        ([[np.nan, 0.0]], "finite"),
        ([[None, 0.0]], "finite"),
        ([[np.zeros(3), 0.0]], "that turn's 1 tokens"),
    ],
)
def test_wrong_advantages_are_refused(given, named):
    with pytest.raises(UserError, match=f"Mine.advantages.*{named}"):
        credit(lambda group: given).assign([[episode(1, [None])]])


def test_a_signal_must_be_a_number():
    def measure(self, groups, policy):
        groups[0][0].turns[0].signals["mine"] = np.zeros(2)

    with pytest.raises(UserError, match="one number for a turn"):
        credit(list, measure=measure).measure([[episode(1, [None])]], None)


class Nothing(GRPO):
    def select(self, groups):
        return []


class Unfinished(Algorithm):
    pass


def test_selecting_no_group_is_no_skipped_update_and_an_update_needs_credit():
    trainer = Trainer.from_config(tiny.smoke("lab", algorithm__name=f"{__name__}:Nothing"), warm_start=False)
    groups = trainer.rollout(1)
    with pytest.raises(UserError, match="assign_credit"):
        trainer.update(groups)
    trainer.assign_credit(groups)
    row = trainer.update(groups, learning_rate=0.5)
    assert (row["tokens_trained"], row["skipped_updates"], row["learning_rate"]) == (0, 0, 0.5)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"algorithm__name": f"{__name__}:Unfinished"}, "no method advantages"),
        ({"algorithm__name": "builtins:repr"}, "Subclass"),
        ({"algorithm__diagnostics": "belief"}, "belief_entropy"),
    ],
)
def test_mistakes(overrides, named):
    with pytest.raises(UserError, match=named):
        make_credit(tiny.smoke(**overrides), ["f1"])


def unprobed(episode):
    return [0.0] * len(episode.turns)


unprobed.signals = ()


def test_a_signal_is_measured_only_if_it_is_used_or_asked_for():
    def signals(**overrides):
        return list(make_credit(tiny.smoke(**overrides), ["f1"]).signals)

    assert signals() == signals(algorithm__turn_bonus="tests.outside:short_memories") == ["belief_entropy"]
    assert signals(algorithm__name="grpo") == signals(algorithm__turn_bonus=f"{__name__}:unprobed") == []


def test_a_diagnostic_changes_no_update():
    def rows(**overrides):
        config = tiny.smoke("lab", algorithm__name="grpo", task__reward="tests.outside:low_ids", **overrides)
        trainer = Trainer.from_config(config, warm_start=False)
        return untimed([trainer.rl_step(step)[0] for step in (1, 2)])

    logged = rows(algorithm__diagnostics="belief_entropy")
    plain = rows()
    for row, without in zip(logged, plain, strict=True):
        assert row.pop("signal/belief_entropy") == row.pop("belief_entropy") > 0
        assert row.pop("decode_passes") > without.pop("decode_passes")  # the probe's own
    assert logged == plain


def test_logprobs_equal_those_of_separate_sequences():
    engine = tiny.engine(lora=True, row_tokens=64)
    prompts = [[user("one")], [{"role": "user", "content": "one"}], [user("one")], [user("two " * 30)]]
    replies = ["ab", "abc", "ab", ""]
    scored = engine.logprobs(prompts, replies)
    for prompt, reply, logprobs in zip(["one"] * 3 + ["two " * 30], replies, scored, strict=True):
        ids = engine.codec.encode_reply(reply)
        right = tiny.plain_logprobs(engine.model, engine.variables, engine.codec.encode([user(prompt)]), ids)
        assert len(logprobs) == len(reply) + 1
        np.testing.assert_allclose(logprobs, np.asarray(right)[np.arange(len(ids)), ids], atol=1e-4)
    assert engine.logprobs([], []) == []


def test_replies_that_share_slots_keep_all_their_entries_when_a_row_overflows():
    engine = tiny.engine(row_tokens=64)
    replies = ["a" * 40 + ending for ending in "bcde"]
    together = engine.logprobs([[user("q")]] * 4, replies)
    for reply, logprobs in zip(replies, together, strict=True):
        np.testing.assert_allclose(logprobs, engine.logprobs([[user("q")]], [reply])[0], atol=1e-4)


def test_generate_is_greedy_unless_told_otherwise():
    engine = tiny.engine(())
    calls = [Call([user("hello")], 6)] * 2
    first, second = engine.generate(calls)
    right = np.asarray(tiny.plain_logprobs(engine.model, engine.variables, first.prompt, first.ids))
    assert first.ids.tolist() == second.ids.tolist() == right.argmax(-1).tolist()
    first, second = engine.generate(calls, Sampling(2.0))
    assert first.ids.tolist() != second.ids.tolist()


def test_a_policy_names_what_it_cannot_do():
    engine = tiny.engine(context=32)
    for prompts, replies, named in [
        ([[user("a")]], [], "one reply for each"),
        (["text"], ["a"], "list of messages"),
        ([[user("a" * 40)]], ["a"], "context of 32"),
    ]:
        with pytest.raises(UserError, match=named):
            engine.logprobs(prompts, replies)
    with pytest.raises(UserError, match="context of 32"):
        engine.generate([Call([user("a")], 40)])
    with pytest.raises(UserError, match="an endpoint does not give"):
        Endpoint.logprobs(None, [[user("a")]], ["a"])


def test_a_loop_of_ones_own_may_set_rewards_and_its_advantages_are_checked():
    trainer = Trainer.from_config(tiny.smoke("lab", algorithm__name="grpo"), warm_start=False)
    groups = trainer.rollout(1)
    for group in groups:
        for number, one in enumerate(group):
            one.reward = float(number == 0)
    trainer.assign_credit(groups)
    assert all([one.advantages[0] > 0 for one in group] == [one is group[0] for one in group] for group in groups)
    first = groups[0][0]
    count = len(first.advantages)
    for wrong in ([np.ones(99)] * count, [np.nan] * count, dict.fromkeys(range(count), 5.0)):
        first.advantages = wrong
        with pytest.raises(UserError, match="The training loop gave"):
            trainer.update(groups)
    with pytest.raises(UserError, match="has begun RL"):
        trainer.warm_step(1)


class Flat(GRPO):
    def select(self, groups):
        return [one for group in groups for one in group]


class OneSignal(GRPO):
    signals = "belief_entropy"


def test_the_wrong_kind_of_list_is_named():
    group = [episode(1.0, [1.0]), episode(0.0, [1.0])]
    with pytest.raises(UserError, match="each a list of episodes"):
        tiny.samples([group], lambda _: 1.0, algorithm__name=f"{__name__}:Flat")
    with pytest.raises(UserError, match="Give a tuple"):
        make_credit(tiny.smoke(algorithm__name=f"{__name__}:OneSignal"), ["f1"])
    with pytest.raises(UserError, match="Give calls"):
        tiny.engine().generate([[user("hi")]])
    with pytest.raises(UserError, match="Give a list of messages"):
        tiny.engine().logprobs([["hi"]], ["a"])


def test_an_own_algorithm_gets_a_note_on_the_keys_of_another(capsys):
    note_unread_keys(tiny.smoke(algorithm__name=f"{__name__}:Flat", algorithm__alpha=5.0, algorithm__segments=2))
    said = capsys.readouterr().out
    assert "algorithm.alpha=5.0 HAS NO EFFECT unless" in said and "segments" not in said
