"""People's own material: each question's files, read in order and with nothing added."""

import functools
import hashlib
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.data import Document, Example
from mmpo_jax.data.fields import Malformed, as_list, as_structure, named_fields, placed
from mmpo_jax.data.shards import find_files, find_shards
from mmpo_jax.errors import UserError
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.tasks.hotpot import Hotpot
from mmpo_jax.tasks.interface import Reading
from mmpo_jax.text import TextFile

_POINTERS = ("files", "file", "paths", "path", "folder", "document")
_LONGEST_PATH = 250
_HEADING_TOKENS = 300  # more than a number and a title take


class Documents(Hotpot):
    reads = ("task.source", "task.fallback", "task.first_answer_only", "task.corpus", "task.options")
    has_lengths = needs_documents = False

    def __init__(self, config: Config, codec: Codec) -> None:
        task = config.task
        options = read_options("task.options", task.options, {"max_chunks": (64,), "root": ("",)})
        if not task.train_data:
            raise UserError("The documents task reads your questions. Name their file in task.train_data.")
        super().__init__(config, codec)
        self._most, paths = options["max_chunks"], {"train": task.train_data, "eval": task.eval_data or task.train_data}
        self._roots = {split: _root(options["root"], path) for split, path in paths.items()}
        self._questions = {file.resolve() for path in paths.values() if ":" not in path for file in find_shards(path)}
        self._measure = functools.cache(self._measured)
        self._digests, self._sizes = dict[str, str](), dict[str, list[int]]()
        for split in paths:
            self._check(split)

    def problem(self, split: str, index: int, rng: np.random.Generator) -> Reading:
        example = self._splits[split].examples[index]
        files = [
            Document(self._title(split, path), TextFile(path).read().strip()) for path in self._files(split, example)
        ]
        return self.reading(example, [*example.documents, *files])

    def describe(self, split: str) -> Mapping[str, Any]:
        return {**super().describe(split), "fingerprint": self._digests[split]}

    def longest(self, split: str) -> Sequence[int]:
        return [*super().longest(split)[:1], int(np.argmax(self._sizes[split]))]

    def _check(self, split: str) -> None:
        """Every file is read once before anything trains, so that a fault in one shows at the start."""
        digest, self._sizes[split] = hashlib.sha256(self._splits[split].fingerprint.encode()), []
        for index, example in enumerate(self._splits[split].examples):
            with placed(f"{self._splits[split].source}, record {index + 1}"):
                measured = list(map(self._measure, self._files(split, example)))
                tokens = [*(self._codec.count(own.text) for own in example.documents), *(n for n, _ in measured)]
                if not any(tokens):
                    raise Malformed(f"it has no text to read under context or {_POINTERS[0]}")
                least, most = (
                    sum(tokens) / self._chunk_tokens,
                    (sum(tokens) + _HEADING_TOKENS * len(tokens)) / self._chunk_tokens,
                )
                # Headings add a little, so near the cap the chunks are made and counted.
                if least > self._most or (
                    most > self._most and len(self.problem(split, index, np.random.default_rng(0)).chunks) > self._most
                ):
                    raise Malformed(
                        f"its documents take more than task.options.max_chunks={self._most} chunks of "
                        f"task.chunk_tokens={self._chunk_tokens} (they have {sum(tokens):,} tokens). Raise either"
                    )
            digest.update("".join(own for _, own in measured).encode())
            self._sizes[split].append(sum(tokens))
        self._digests[split] = digest.hexdigest()[:16]

    def _files(self, split: str, example: Example) -> list[pathlib.Path]:
        fields, root, files = named_fields(example.extra, _POINTERS), self._roots[split], []
        for name in (name for key in _POINTERS for name in as_list(as_structure(fields.get(key, [])))):
            if len(name := str(name).strip().replace("\\", "/")) > _LONGEST_PATH or "\n" in name or "\0" in name:
                raise Malformed(f"{name!r:.40} is not a path. Text goes in a column named context")
            try:
                _inside(root / os.path.expanduser(name), root)
                files += [_inside(file, root) for file in find_files(name, root)] if name else []
            except UserError as error:
                raise Malformed(str(error).rstrip(".")) from None
        return [file for file in files if file not in self._questions]  # they hold the answers

    def _measured(self, path: pathlib.Path) -> tuple[int, str]:
        """Its tokens, and a hash of its text."""
        try:
            text = TextFile(path).read().strip()
        except UserError as error:
            raise Malformed(str(error).rstrip(".")) from None
        return self._codec.count(text), hashlib.sha256(text.encode()).hexdigest()

    def _title(self, split: str, path: pathlib.Path) -> str:
        return path.relative_to(self._roots[split]).as_posix()


def _root(given: str, questions: str) -> pathlib.Path:
    path = pathlib.Path(given or questions).expanduser().resolve()
    return path if given or path.is_dir() else path.parent


def _inside(path: pathlib.Path, root: pathlib.Path) -> pathlib.Path:
    """A file of questions may come from anyone, and what it points at goes into prompts and run folders."""
    if not (resolved := path.resolve()).is_relative_to(root):
        raise Malformed(f"{path} lies outside {root}. Set task.options.root to a folder that holds every document")
    return resolved
