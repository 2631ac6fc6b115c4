"""A generated search task, whose pages fill a context that is never pruned.

Each key (a-t) has a code (0-7), drawn anew for each problem. The question `cfa?` asks for the codes of three keys, as
in `3;5;1`. Searching for a key gives a page of `task.chunk_tokens` dots, among which stands its fact, such as `c3`.
The scores are those of `multi_qa`.

Keys under `task.options`:

- `wording`: `letters` as above, for a tiny model, or `words` for a pretrained one. Then the keys are things, each code
  is another person's name, and a fact reads `The old drum is with Anna Rose.`
- `misses`: for up to so many keys, the first search gives a page with no fact, and the second finds it.
- `short_pages`: up to so many of a problem's pages are as short as a fact. Which ones is drawn anew.
- `fewest`: a training problem has from so many to `task.objectives` keys; 0 for always the latter.
- `care`: the probability that the teacher notes a page's code. Otherwise it notes a dash.
- `held_out`: `validation` or `test`.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Episode
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.tasks import lookup_words
from mmpo_jax.tasks.environment import Move
from mmpo_jax.tasks.interface import Task
from mmpo_jax.tasks.objectives import Objectives, Search, answer, count_objectives, search

KEYS = "abcdefghijklmnopqrst"
CODES = "01234567"
_LAST_WORD = "please"
_SIZES = {"train": 100_000, "eval": 10_000}
_OPTIONS: dict[str, Sequence[Any]] = {
    "held_out": ("validation", "test"),
    "care": (0.5,),
    "wording": ("letters", "words"),
    "misses": (0,),
    "short_pages": (0,),
    "fewest": (0,),
}


class _Wording(NamedTuple):
    keys: Sequence[str]
    draw_codes: Callable[[list[str], np.random.Generator], dict[str, str]]  # it may also reword the keys
    question: str
    fact: str
    notes: str  # from the facts noted, or from their codes alone and the keys that are left
    comma: str  # between keys
    semicolon: str  # between the codes of an answer


def _digits(keys: list[str], rng: np.random.Generator) -> dict[str, str]:
    return {key: CODES[int(rng.integers(len(CODES)))] for key in keys}


_WORDINGS = {
    "letters": _Wording(KEYS, _digits, question="{}?", fact="{}{}", notes="{facts}", comma="", semicolon=";"),
    "words": _Wording(
        lookup_words.THINGS,
        lookup_words.owners,
        question=f"Who has each of these: {{}}, {_LAST_WORD}?",
        fact="The {} is with {}.",
        # Both lists can be copied from the last notes, so the model never has to find its place in the question.
        notes="Found: {codes}. Left: {left}",
        comma=", ",
        semicolon="; ",
    ),
}


class Lookup(Task):
    reads = ("task.objectives", "task.options")
    generated = True

    def __init__(self, config: Config, codec: Codec) -> None:
        self._options = read_options("task.options", config.task.options, _OPTIONS)
        self._wording = _WORDINGS[self._options["wording"]]
        self._count = count_objectives(config, len(self._wording.keys))
        self._page_tokens = config.task.chunk_tokens
        if config.task.train_data or config.task.eval_data:
            raise UserError(
                "The lookup task reads no files. Unset task.train_data and task.eval_data, or use multi_qa."
            )
        if self._page_tokens < 2 or not 0 <= self._options["care"] <= 1:
            raise UserError("The lookup task needs a task.chunk_tokens of at least 2, and a care from 0 to 1.")
        for name in ("misses", "short_pages", "fewest"):
            if self._options[name] < 0:
                raise UserError(f"task.options.{name} is {self._options[name]}. Make it 0 or more.")

    def size(self, split: str) -> int:
        return _SIZES[split]

    def problem(self, split: str, index: int, rng: np.random.Generator) -> Objectives:
        name = self._name(split)
        rng = np.random.default_rng([*name.encode(), rng.integers(2**63)])
        count = self._count
        if split == "train" and 0 < self._options["fewest"] < count:
            count = int(rng.integers(self._options["fewest"], count + 1))
        codes = self._codes(count, rng)
        facts = {key: self._wording.fact.format(key, code) for key, code in codes.items()}
        pages = {key: [self._page(fact, rng)] for key, fact in facts.items()}
        careful = rng.random(count) < self._options["care"]
        noted = {key: code if care else "-" for (key, code), care in zip(codes.items(), careful, strict=True)}
        self._make_uneven(pages, facts, rng)
        return Objectives(
            id=f"{name}-{index}",
            question=self._wording.question.format(self._wording.comma.join(codes)),
            answers=(self._wording.semicolon.join(codes.values()),),
            golds=tuple((code,) for code in codes.values()),
            environment=functools.partial(_library, pages, "." * self._page_tokens),
            turns=sum(map(len, pages.values())) + 1,
            teacher=lambda: list(_teach(noted, pages, self._wording)),
        )

    def score(self, episode: Episode) -> Mapping[str, float]:
        assert isinstance(episode.problem, Objectives)
        return episode.problem.scores(episode.answer)

    def describe(self, split: str) -> Mapping[str, Any]:
        return {**super().describe(split), "source": f"generated lookups, {self._name(split)}"}

    def _name(self, split: str) -> str:
        return split if split == "train" else self._options["held_out"]

    def _codes(self, count: int, rng: np.random.Generator) -> dict[str, str]:
        known = self._wording.keys
        keys = [known[key] for key in rng.permutation(len(known))[:count]]
        return self._wording.draw_codes(keys, rng)

    def _page(self, fact: str, rng: np.random.Generator) -> str:
        dots = max(0, self._page_tokens - len(fact))
        return ("." * int(rng.integers(dots + 1)) + fact).ljust(self._page_tokens, ".")

    def _make_uneven(self, pages: dict[str, list[str]], facts: Mapping[str, str], rng: np.random.Generator) -> None:
        """Puts an empty page before some keys' own, and then shortens some pages of either kind."""
        for key in rng.permutation(list(pages))[: self._options["misses"]]:
            pages[key].insert(0, "." * self._page_tokens)
        places = [(key, number) for key, own in pages.items() for number in range(len(own))]
        for place in rng.permutation(len(places))[: self._options["short_pages"]]:
            key, number = places[place]
            own = pages[key]
            found = number == len(own) - 1
            own[number] = facts[key] if found else ".."


def _library(pages: Mapping[str, Sequence[str]], empty_page: str) -> Search:
    """One episode's search. A key gives its pages in turn, and from then on its last."""
    searches: collections.Counter[str] = collections.Counter()

    def find(key: str) -> str:
        own = pages.get(key, [empty_page])
        page = own[min(searches[key], len(own) - 1)]
        searches[key] += 1
        return page

    return Search(find)


def _teach(noted: Mapping[str, str], pages: Mapping[str, Sequence[str]], wording: _Wording) -> Iterator[Move]:
    """Searches until it finds each key, and answers with what it `noted`, which may be a dash for a code."""
    keys = list(noted)

    def notes(found: int) -> str:
        return wording.notes.format(
            facts="".join(wording.fact.format(key, noted[key]) for key in keys[:found]),
            codes=wording.semicolon.join(noted[key] for key in keys[:found]),
            left=wording.comma.join([*keys[found:], _LAST_WORD]),
        )

    for found, key in enumerate(keys):
        for _ in pages[key]:
            yield Move(notes(found), search(key))
    yield Move(notes(len(keys)), answer(wording.semicolon.join(noted.values())))
