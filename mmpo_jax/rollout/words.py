"""Tokenises by looking words up, which gives the tokenizer's own ids several times faster.

The tokenizers of GPT-2, SmolLM2, Qwen and Llama 3 first cut text with a regular expression, and no token crosses a cut.
Each of them cuts before every space that follows a visible character, whatever stands further away. So the ids of a
text are those of its words, joined, where a word is what lies between two such cuts.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import tokenizers

from mmpo_jax.kernels.arrays import HostArray

_KNOWN_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Qwen's, and Llama 3's
}
_CUT = "\0"
_CUT_AFTER_WHITE_SPACE = re.compile(r"\0(?<=\s\0)")  # the cut comes first, so that the search is quick
_LONGEST_MEAN_WORD = 32  # characters; text with fewer spaces, such as Chinese, has no words that recur
_CACHE_BYTES = 1 << 27
_ENTRY_BYTES = 150  # what Python needs for an entry, apart from its text and ids
_ID_BYTES = 4


class WordTokenizer:
    """Gives what `backend` would. With a kind of tokenizer that it does not know, it simply asks `backend`."""

    def __init__(self, backend: tokenizers.Tokenizer, state: Mapping[str, Any]) -> None:
        """`state` is the content of tokenizer.json. No added token of `backend` may hold a space."""
        self.by_words = _cuts_before_spaces(state)
        self._backend = backend
        self._cache = _Cache(backend)

    def ids(self, text: str) -> Annotated[HostArray, "L"]:
        if not self._has_words(text):
            return np.asarray(self._backend.encode(text).ids, np.int32)
        return np.frombuffer(b"".join(self._look_up(_words(text))), np.int32)

    def count(self, text: str) -> int:
        if not self._has_words(text):
            return len(self._backend.encode(text))
        return sum(map(len, self._look_up(_words(text)))) // _ID_BYTES

    def starts(self, text: str, every: int) -> list[int]:
        """The characters at which the tokens numbered `every`, `2 * every`, ... start."""
        if not self._has_words(text):
            return [start for start, _ in self._backend.encode(text).offsets[every::every]]
        words = _words(text)
        # How many characters and tokens come before each word. The last entries are the text's totals.
        characters = np.cumsum([0, *map(len, words)])
        tokens = np.cumsum([0, *map(len, self._look_up(words))]) // _ID_BYTES
        # The words that hold the wanted tokens. Only they are tokenised again, for their offsets.
        holders = np.searchsorted(tokens, np.arange(every, tokens[-1], every), side="right") - 1
        starts = []
        for holder in np.unique(holders).tolist():
            offsets = self._backend.encode(words[holder]).offsets
            first = -tokens[holder] % every if tokens[holder] else every
            starts += [int(characters[holder]) + start for start, _ in offsets[first::every]]
        return starts

    def _has_words(self, text: str) -> bool:
        return self.by_words and _CUT not in text and len(text) <= _LONGEST_MEAN_WORD * (text.count(" ") + 1)

    def _look_up(self, words: list[str]) -> Iterator[bytes]:
        return map(self._cache.__getitem__, words)


class _Cache(dict[str, bytes]):
    """Each word's ids, as the bytes of int32s. It is emptied when it is full."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._bytes = 0

    def __missing__(self, word: str) -> bytes:
        if self._bytes > _CACHE_BYTES:
            self.clear()
            self._bytes = 0
        ids = np.array(self._backend.encode(word).ids, np.int32).tobytes()
        self[word] = ids
        self._bytes += _ENTRY_BYTES + len(word) + len(ids)
        return ids


def _words(text: str) -> list[str]:
    """Cuts before each space that does not follow white space."""
    marked = text.replace(" ", _CUT + " ")
    return _CUT_AFTER_WHITE_SPACE.sub("", marked).split(_CUT)


def _cuts_before_spaces(state: Mapping[str, Any]) -> bool:
    """Whether a word is sure to get the same ids alone as in any text."""
    if state["normalizer"] not in (None, {"type": "NFC"}) or state["model"].get("dropout"):
        return False
    if any(token["rstrip"] for token in state["added_tokens"]):  # such a token swallows the next word's space
        return False
    pre_tokenizer = state["pre_tokenizer"] or {}
    match pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [{"type": "Digits"}, {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            return pattern in _KNOWN_PATTERNS
    return False
