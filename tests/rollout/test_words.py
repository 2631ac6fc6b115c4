"""Looking words up against the tokenizers library, which reads the whole text."""

import itertools
import json
import sys
import unicodedata

import numpy as np
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN

from mmpo_jax.rollout import words
from mmpo_jax.rollout.words import WordTokenizer

PIECES = [
    *" " * 8,
    *"\n\n\r\t\xa0\u2000\u3000\x1c\x85",
    *"ab.,'1猫é😀",
    "\u0301",
    "e\u0301",
    "the",
    "'s",
    "2024",
    "<s>",
]


def texts(count, seed):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(PIECES, rng.integers(60))) for _ in range(count)]


def bytes_after(pattern):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
KNOWN = {
    "gpt2": {"cutter": GPT2},
    "prefix space": {"cutter": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "smollm2": {"cutter": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2])},
    "qwen": {"cutter": bytes_after(QWEN), "normalizer": normalizers.NFC()},
    "llama3": {"cutter": bytes_after(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))},
    "lstrip": {"cutter": GPT2, "lstrip": True},
}
# With each of these, looking words up would give other ids.
UNKNOWN = {
    "rstrip": {"cutter": GPT2, "rstrip": True},
    "strip": {"cutter": GPT2, "normalizer": normalizers.Strip()},
    "metaspace": {"cutter": pre_tokenizers.Metaspace(split=False)},
    "lines": {"cutter": bytes_after(r"\n")},
    "no pattern": {"cutter": pre_tokenizers.ByteLevel(use_regex=False)},
    "nothing": {"cutter": None},
}


def trained(cutter, normalizer=None, **stripping):
    """Its merges are learnt with no cuts, so that a wrong cut changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator(texts(500, seed=0), trainer)
    backend.pre_tokenizer, backend.normalizer = cutter, normalizer
    backend.add_special_tokens([tokenizers.AddedToken("<s>", **stripping)])
    return backend, WordTokenizer(backend, json.loads(backend.to_str()))


def assert_same(backend, ours, text):
    expected = backend.encode(text)
    assert ours.ids(text).tolist() == expected.ids, repr(text)
    assert ours.count(text) == len(expected)
    for every in (1, 3, 10):
        assert ours.starts(text, every) == [start for start, _ in expected.offsets[every::every]], repr(text)


@pytest.mark.parametrize("kind", KNOWN | UNKNOWN)
def test_ids_counts_and_offsets_are_the_tokenizers_own(kind):
    backend, ours = trained(**(KNOWN | UNKNOWN)[kind])
    assert ours.by_words == (kind in KNOWN)
    for text in ["", " ", "a\0 b \0", "猫" * 99, *texts(400, seed=1)]:
        assert_same(backend, ours, text)


@pytest.mark.parametrize("kind", ["gpt2", "qwen"])
def test_the_tokenizer_cuts_wherever_we_do_whatever_blank_or_control_character_comes_before(kind):
    cutter = KNOWN[kind]["cutter"]
    for character in map(chr, range(1, sys.maxunicode + 1)):
        if unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cc", "Cf"):
            text = f"a{character}  b {character} c"
            ours = itertools.accumulate(map(len, words._words(text)))
            assert set(ours) <= {end for _, (_, end) in cutter.pre_tokenize_str(text)}, repr(character)


def test_a_full_cache_starts_again_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(words, "_CACHE_BYTES", 1000)
    backend, ours = trained(GPT2)
    assert_same(backend, ours, " ".join(texts(50, seed=2)))
    assert 0 < len(ours._cache) < 10
