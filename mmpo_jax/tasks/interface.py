"""The task interface."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.rollout import Demonstration, Episode, Problem


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Where a supporting sentence stands in a reading's chunks, joined."""

    title: str
    start: int
    end: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(Problem):
    """A question about a text that is read one chunk at a time."""

    chunks: tuple[str, ...]
    evidence: tuple[Evidence, ...] = ()
    demonstration: Demonstration | None = None  # for the warm start, in place of the one made from `evidence`
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)  # the record's other columns


class Task(abc.ABC):
    """A source of problems for the splits `train` and `eval`, and their scores.

    `task.name=module:name` calls `name(config, codec)` to make one; `codec.split(text, tokens)` cuts chunks.
    """

    generated: bool = False  # whether every output must be labelled as coming from generated data
    has_lengths: bool = True  # False if held-out problems are used as given, whatever `eval.lengths` says
    notes: Sequence[str] = ()  # shown when a run starts
    state: Any = None  # JSON data that `problem` depends on, such as a difficulty; it is checkpointed

    @abc.abstractmethod
    def size(self, split: str) -> int:
        """The number of problems."""

    @abc.abstractmethod
    def problem(self, split: str, index: int, rng: np.random.Generator) -> Problem:
        """One problem, as a function of the arguments and `state` alone. A group's rollouts share it."""

    @abc.abstractmethod
    def score(self, episode: Episode) -> Mapping[str, float]:
        """The same named scores for every episode, also for one with an empty answer and no stats."""

    def observe(self, episodes: Sequence[Episode]) -> None:  # noqa: B027 (optional)
        """Sees each training step's scored episodes, and may change `state`."""

    def describe(self, split: str) -> Mapping[str, Any]:
        """What run.json records of the data. A run resumes only if `fingerprint` is unchanged."""
        return {"source": type(self).__name__, "examples": self.size(split), "fingerprint": str(self.size(split))}

    @staticmethod
    def evaluation_needs_train_data(config: Config) -> bool:
        """If not, a command that trains nothing reads only `task.eval_data`, where that is set."""
        return True

    def result_files(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        """Further JSON-lines files, by name, that `evaluate` writes from one method's results at one length."""
        return {}

    def longest(self, split: str) -> Sequence[int]:
        """The indices of the problems most likely to overflow the context. They are tried before anything compiles."""
        return ()
