"""What turns a bank's texts into unit vectors."""

import dataclasses
import functools
import os
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np

from mmpo_jax.config import resolve
from mmpo_jax.config.schema import ENCODER
from mmpo_jax.errors import UserError
from mmpo_jax.kernels.arrays import HostArray

Encoder: TypeAlias = str | os.PathLike[str] | Callable[[list[str]], Any]

# Part of the bank's format: a bank recognises its encoder by the embedding of this text, and not by its name.
_WITNESS = "Every bank embeds this one sentence, about 7 herons on the River Wye, to know its encoder again."


@dataclasses.dataclass(frozen=True)
class Embedding:
    name: str
    function: Callable[[list[str]], Any]

    def __call__(self, texts: Sequence[str]) -> Annotated[HostArray, "N D"]:
        vectors = np.asarray(self.function(list(texts)), np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
            raise UserError(f"The encoder {self.name} must give one finite vector for each text of a list. Mend it.")
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))

    @functools.cached_property
    def witness(self) -> Annotated[HostArray, "D"]:
        return self([_WITNESS])[0]


def open_embedding(encoder: Encoder = ENCODER) -> Embedding:
    """From a function, `module:function`, `words`, or a sentence-transformers checkpoint."""
    if isinstance(encoder, Embedding):
        return encoder
    if callable(encoder):
        return Embedding(getattr(encoder, "name", getattr(encoder, "__qualname__", type(encoder).__name__)), encoder)
    name = os.fspath(encoder)
    if name == "words" or (":" in name and not os.path.isdir(name)):
        return Embedding(name, resolve("bank.encoder", name, {"words": _words}, "texts"))
    from mmpo_jax.models.sentences import SentenceEncoder

    return Embedding(name, SentenceEncoder(name))


def _words(texts: list[str]) -> Annotated[HostArray, "N 256"]:
    """A hashed bag of words, which needs no download and matches only identical words."""
    vectors = np.zeros((len(texts), 256), np.float32)
    for row, text in enumerate(texts):
        vectors[row, [zlib.crc32(word.encode()) % 256 for word in re.findall(r"\w+", text.lower())]] = 1
    return vectors
