import numpy as np
import pytest

from mmpo_jax.algorithms import mmpo
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.building import make_credit
from mmpo_jax.rollout import CallRecord, Episode, Problem, Reply, Turn
from mmpo_jax.training import batches
from tests import tiny
from tests.kernels import plain


def episode(f1, entropies, calls_a_turn=1, failure=None):
    one = np.ones(1, np.int32)
    calls = [CallRecord(one, one, one, 0.0, Reply("", ()), turn=t) for t in range(len(entropies) + 1)] * calls_a_turn
    turns = [Turn("m" * (1 + index), entropy) for index, entropy in enumerate(entropies)]
    return Episode(Problem(id="p", question="q"), calls, turns, scores={"f1": f1}, failure=failure)


def assign(group, seed=(), **overrides):
    credit = make_credit(tiny.smoke(**overrides), ["f1"])
    credit.begin_step(seed)
    credit.assign([group])
    [samples] = credit.samples([group])
    return [sample.advantage for sample in samples]


def test_mmpo_credits_turns_by_entropy_and_the_answer_by_the_outcome_alone():
    outcomes, entropies = np.array([1, 0, 0.5]), np.array([[2, 1], [0.5, 3], [1, 0]])
    turns, answer = plain.mmpo(entropies, outcomes, np.array([2, 2, 1]), 0.5), plain.standardise(outcomes)
    actual = assign([episode(1, [2, 1]), episode(0, [0.5, 3]), episode(0.5, [1])], algorithm__alpha=0.5)
    np.testing.assert_allclose(actual, [*turns[0], answer[0], *turns[1], answer[1], turns[2, 0], answer[2]], atol=1e-5)


@pytest.mark.parametrize(("name", "size"), [("grpo", 0.5**0.5), ("memagent", 0.5)])
def test_outcome_only_algorithms(name, size):
    actual = assign([episode(1, [None]), episode(0, [None])], algorithm__name=name)
    np.testing.assert_allclose(actual, [size, size, -size, -size], atol=1e-5)


def test_episodes_of_up_to_32_turns_share_one_compiled_shape(monkeypatch):
    shapes, compiled = set(), mmpo._turn_advantages

    def noting(bonus, *others, **options):
        shapes.add(bonus.shape)
        return compiled(bonus, *others, **options)

    monkeypatch.setattr(mmpo, "_turn_advantages", noting)
    for turns in (1, 3, 7, 20, 32):
        assign([episode(1, [1] * turns), episode(0, [2])])
    assert shapes == {(4, 32)}  # the config's group size


def test_the_gated_bonus_ranks_successes_by_entropy_and_failures_alike():
    group = [episode(1, [0]), episode(1, [2]), episode(0, [0]), episode(0, [2])]
    expected = plain.standardise(np.array([1.5, 1 + 1 / (1 + np.e**2), 0, 0]))
    np.testing.assert_allclose(assign(group, algorithm__turn_bonus="gated_entropy")[::2], expected, atol=1e-5)


def test_an_episode_counts_once_however_many_calls_it_has():
    few, many = ([episode(1, [1], calls), episode(0, [2]), episode(0.3, [3])] for calls in (1, 5))
    assert assign(few)[-4:] == assign(many)[-4:]


def test_a_failed_episode_is_no_wrong_answer():
    pair = [episode(1, [1]), episode(0.5, [2])]
    assert assign([*pair, episode(0, [None], failure="timeout")]) == pytest.approx(assign(pair), abs=1e-6)


def test_a_wrong_bonus_or_reward_is_refused():
    with pytest.raises(UserError, match="each of its 1 turns"):
        assign([episode(1, [1]), episode(0, [1])], algorithm__turn_bonus="tests.outside:low_ids")
    with pytest.raises(UserError, match="Return a number"):
        assign([episode(1, [1]), episode(0, [1])], task__reward="tests.outside:short_memories")


def test_batches_run_through_whole_epochs_in_fresh_orders():
    seen = [index for step in range(1, 8) for index in batches.indices(7, 3, (0,), step)]
    epochs = [seen[:7], seen[7:14], seen[14:]]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3
    dealt = batches.mini_batches(range(7), 3, seed=0, step=1)
    assert sorted(np.concatenate(dealt)) == list(range(7)) and dealt != batches.mini_batches(range(7), 3, 0, 2)


def test_the_shuffled_control_deals_the_same_bonuses_to_other_rollouts():
    def first_turns(seed, shuffle):
        group = [episode(0, [entropy]) for entropy in range(6)] + [episode(0, [9], failure="lost")]
        assign(group, (seed,), algorithm__shuffle_bonus=shuffle)
        return [member.advantages[0] for member in group[:6]]

    assert first_turns(1, False) != first_turns(1, True) == first_turns(1, True) != first_turns(2, True)
    np.testing.assert_allclose(sorted(first_turns(1, True)), sorted(first_turns(1, False)), atol=1e-6)
