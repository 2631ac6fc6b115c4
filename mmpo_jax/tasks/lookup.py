"""A search task for a tiny model, whose pages fill a context that is never pruned.

Each key (a-t) has a code (0-7), drawn anew for each problem. The question `cfa?` asks for the codes of three keys, as
in `3;5;1`. Searching for a key gives a page of dots, among which stand its fact, such as `c3`, and one other.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Episode
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.tasks.environment import Move
from mmpo_jax.tasks.interface import Task
from mmpo_jax.tasks.objectives import Objectives, Search, answer, count_objectives, search

KEYS, CODES = "abcdefghijklmnopqrst", "01234567"
_SIZES = {"train": 100_000, "eval": 10_000}
_OPTIONS: dict[str, Sequence[Any]] = {"held_out": ("validation", "test"), "care": (0.3,)}


class Lookup(Task):
    generated = True

    def __init__(self, config: Config, codec: Codec) -> None:
        self._options = read_options("task.options", config.task.options, _OPTIONS)
        self._count, self._page_tokens = count_objectives(config, len(KEYS) - 1), config.task.chunk_tokens
        if config.task.train_data or config.task.eval_data:
            raise UserError(
                "The lookup task reads no files. Unset task.train_data and task.eval_data, or use multi_qa."
            )
        if self._page_tokens < 4 or not 0 <= self._options["care"] <= 1:
            raise UserError("The lookup task needs a task.chunk_tokens of at least 4, and a care from 0 to 1.")

    def size(self, split: str) -> int:
        return _SIZES[split]

    def problem(self, split: str, index: int, rng: np.random.Generator) -> Objectives:
        name = self._name(split)
        rng = np.random.default_rng([*name.encode(), rng.integers(2**63)])
        facts = [KEYS[key] + CODES[rng.integers(len(CODES))] for key in rng.permutation(len(KEYS))]
        asked, unasked = facts[: self._count], facts[self._count :]
        pages = {fact[0]: self._page([fact, unasked[rng.integers(len(unasked))]], rng) for fact in asked}
        careful = (rng.random(self._count) < self._options["care"]).tolist()
        return Objectives(
            id=f"{name}-{index}",
            question="".join(pages) + "?",
            answers=(";".join(code for _, code in map(tuple, asked)),),
            golds=tuple((fact[1],) for fact in asked),
            environment=functools.partial(Search, lambda key: pages.get(key, "." * self._page_tokens)),
            turns=self._count + 1,
            teacher=lambda: list(_teach(pages, careful)),
        )

    def score(self, episode: Episode) -> Mapping[str, float]:
        assert isinstance(episode.problem, Objectives)
        return episode.problem.scores(episode.answer)

    def describe(self, split: str) -> Mapping[str, Any]:
        return {**super().describe(split), "source": f"generated lookups, {self._name(split)}"}

    def _name(self, split: str) -> str:
        return split if split == "train" else self._options["held_out"]

    def _page(self, facts: Sequence[str], rng: np.random.Generator) -> str:
        pieces = [*facts, *"." * (self._page_tokens - 2 * len(facts))]
        return "".join(pieces[place] for place in rng.permutation(len(pieces)))


def _teach(pages: Mapping[str, str], careful: Sequence[bool]) -> Iterator[Move]:
    """The imperfect habit: mostly note the code that a page shows last, whichever key it belongs to."""
    notes = ""
    for (key, page), care in zip(pages.items(), careful, strict=True):
        yield Move(notes, search(key))
        notes += key + (page[page.index(key) + 1] if care else page.rstrip(".")[-1])
    yield Move(notes, answer(";".join(notes[1::2])))
