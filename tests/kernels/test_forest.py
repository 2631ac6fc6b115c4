import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmpo_jax import kernels
from mmpo_jax.kernels.packing import Dealer
from tests.kernels import plain


@pytest.mark.parametrize("seed", range(10))
def test_each_token_sees_exactly_its_own_prefix(seed):
    sequences = [*plain.random_sequences(np.random.default_rng(seed), 12), []]
    forest = kernels.fold(sequences)
    mask = np.asarray(kernels.segment_mask(forest.subtree_end))
    assert len(forest.tokens) == len({tuple(s[: i + 1]) for s in sequences for i in range(len(s))})
    for sequence, slots in zip(sequences, forest.slots, strict=True):
        assert forest.tokens[slots].tolist() == sequence
        assert forest.positions[slots].tolist() == list(range(len(sequence)))
        for index, slot in enumerate(slots):
            assert np.flatnonzero(mask[slot]).tolist() == slots[: index + 1].tolist()


@pytest.mark.parametrize("seed", range(10))
def test_pack_gives_every_reply_token_one_entry_under_its_own_context(seed):
    rng = np.random.default_rng(seed)
    sequences = plain.random_sequences(rng, 25)
    cuts = [rng.integers(1, len(sequence) + 1) for sequence in sequences]
    prompts, replies = zip(*[(s[:cut], s[cut:]) for s, cut in zip(sequences, cuts, strict=True)], strict=True)
    length = max(map(len, sequences)) + seed
    old = [np.arange(len(reply)) for reply in replies]
    rows = kernels.pack(prompts, replies, length, advantages=range(25), old_logprobs=old)
    found = []
    for row, entry in np.argwhere(rows.mask):
        seen = np.asarray(kernels.segment_mask(rows.subtree_end[row]))[rows.slot[row, entry]]
        context = [*rows.tokens[row, seen].tolist(), rows.target[row, entry]]
        found.append((rows.sequence[row, entry], rows.advantage[row, entry], rows.old_logprob[row, entry], context))
    expected = [(s, s, i, sequences[s][: cuts[s] + i + 1]) for s in range(25) for i in range(len(replies[s]))]
    assert sorted(found) == expected
    for row, used in enumerate(rows.length):
        assert rows.subtree_end[row, used:].tolist() == list(range(used + 1, length + 1))


@pytest.mark.parametrize("seed", range(10))
def test_one_dealer_finds_the_cheapest_cut_of_the_sorted_sequences_at_every_length(seed):
    sequences = plain.random_sequences(np.random.default_rng(seed), 9)
    dealer, ordered = Dealer([np.array(s, np.int32) for s in sequences]), sorted(sequences)

    def cost(rows, length):
        sizes = [len({tuple(s[: i + 1]) for s in row for i in range(len(s))}) for row in rows]
        return sum(sizes) + len(rows) * (length // 4 + 1) if max(sizes) <= length else np.inf

    cuts = [cut for count in range(9) for cut in itertools.combinations(range(1, 9), count)]
    ways = [[ordered[start:end] for start, end in itertools.pairwise([0, *cut, 9])] for cut in cuts]
    for spare in (30, 0, 11, 3):
        length = max(map(len, sequences)) + spare
        rows = [[sequences[index] for index in row] for row in dealer.deal(length)]
        assert rows in ways and cost(rows, length) == min(cost(way, length) for way in ways)


def test_trees_that_fit_are_not_split():
    prompts = [[tree] * 50 for tree in range(3) for _ in range(4)]
    replies = [[branch] * 6 for _ in range(3) for branch in range(4)]
    assert kernels.pack(prompts, replies, 128).length.tolist() == [70, 70, 70]
    assert kernels.pack(prompts, replies, 210).length.tolist() == [210]
    assert kernels.pack(prompts, replies, 60).length.tolist() == [60] * 6
    with pytest.raises(ValueError, match="55 tokens does not fit"):
        kernels.pack(prompts, replies, 54)


@pytest.mark.parametrize(
    ("seed", "heads", "kv_heads", "block"), [(0, 4, 2, 8), (1, 3, 3, 5), (2, 6, 1, 128), (3, 2, 1, 1)]
)
def test_attention_and_its_gradient_equal_each_sequence_alone(seed, heads, kv_heads, block):
    rng = np.random.default_rng(seed)
    forest = kernels.fold(plain.random_sequences(rng, 14))
    point = [np.float32(rng.normal(size=(len(forest.tokens), count, 8))) for count in (heads, kv_heads, kv_heads)]
    weights, direction = rng.normal(size=point[0].shape), [rng.normal(size=x.shape) for x in point]

    def ours(q, k, v):
        return kernels.forest_attention(q, k, v, forest.subtree_end, block_size=block)

    np.testing.assert_allclose(ours(*point), plain.forest_attention(*point, forest.slots), atol=1e-5)
    gradients = jax.grad(lambda *x: (ours(*x) * weights).sum(), (0, 1, 2))(*point)
    expected = plain.slope(lambda *x: (plain.forest_attention(*x, forest.slots) * weights).sum(), point, direction)
    assert sum(map(np.vdot, gradients, direction)) == pytest.approx(expected, rel=1e-4)


def test_empty_blocks_are_never_read():
    ends = np.repeat([8, 16], 8)
    v = jnp.ones((16, 1, 4)).at[:8].set(jnp.nan)
    assert np.isfinite(kernels.forest_attention(v, v, v, ends, block_size=8)[8:]).all()


def test_attention_memory_is_linear():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((length, 2, 16), jnp.float32)
        gradient = jax.grad(lambda q, k, v, ends: kernels.forest_attention(q, k, v, ends).sum(), (0, 1, 2))
        compiled = jax.jit(gradient).lower(x, x, x, jax.ShapeDtypeStruct((length,), jnp.int32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(20_480) < 11 * temporary_bytes(2_048)
