"""Lessons from past tasks, retrieved by similarity and by how well things went when they were shown."""

import dataclasses
import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import jax
import numpy as np

from mmpo_jax import kernels
from mmpo_jax.banks.bank import Bank, Entry
from mmpo_jax.errors import UserError, suggest
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.kernels.slots import EMPTY, SLOTS

_KIND = "task"
# An entry's data. With RoMeRL, `lessons` has one item for each slot, and an empty slot's is None.
Stored = dict[str, Any]

EXPERIENCE_METHODS = ("romerl", "memrl", "rag", "no_memory")


@dataclasses.dataclass(frozen=True)
class Lesson:
    entry: int  # the id of its task in the bank
    task: str
    episode: int  # counts all episodes that the bank has learnt from
    text: str
    success: bool
    q: float
    updates: int  # since it was admitted


@dataclasses.dataclass(frozen=True)
class ExperienceMemory:
    """`romerl` keeps four slots a task, `memrl` every episode, and `rag` every episode but no values."""

    bank: Bank
    method: str = "romerl"
    _: dataclasses.KW_ONLY
    threshold: float = 0.0  # the least similarity of a task whose lessons are shown
    neighbours: int = 10
    shown: int = 5
    rate: float = 0.3
    initial_q: float = 0.5
    slots: Collection[str] = SLOTS

    def __post_init__(self) -> None:
        if self.method not in EXPERIENCE_METHODS:
            raise UserError(f"There is no method {self.method!r}. {suggest(self.method, EXPERIENCE_METHODS)}")
        for slot in set(self.slots) - set(SLOTS):
            raise UserError(f"There is no slot {slot!r}. {suggest(str(slot), SLOTS)}")
        if not (min(self.neighbours, self.shown) >= 1 and 0 < self.rate <= 1 and math.isfinite(self.initial_q)):
            raise UserError("Make `neighbours` and `shown` at least 1, `rate` above 0 and at most 1, and Q finite.")
        if (made_by := self._counts()["method"]) != self.method:
            raise UserError(f"This bank's lessons were kept by {made_by}. Use that method, or another user or bank.")

    def recall(self, task: str) -> list[Lesson]:
        """The best first, and of equals the latest."""
        found = self.bank.search(self._vector(task), self.neighbours, _KIND)
        pairs = [(e.similarity, own) for e in found if (e.similarity or 0) >= self.threshold for own in _lessons(e)]
        if not pairs:
            return []
        pairs.sort(key=lambda pair: -pair[1].episode)
        terms = np.array([(similarity, lesson.q) for similarity, lesson in pairs])
        if self.method == "memrl":
            terms = (terms - terms.mean(0)) / np.maximum(terms.std(0), 1e-6)
        return [pairs[index][1] for index in np.argsort(-terms.mean(1), kind="stable")[: self.shown]]

    def would_keep(self, task: str, success: bool, steps: int = 1) -> bool:
        """Whether such an episode's lesson would be stored, and so is worth an LLM call."""
        if self.method != "romerl":
            return self.method != "no_memory"
        slots = self._slots(self._stored(self.bank.get(_name(task))))
        return bool((kernels.admit_to_slots(slots, 0, success, steps, self._enabled).episode == 0).any())

    def learn(
        self,
        task: str,
        shown: Sequence[Lesson],
        success: bool,
        lesson: str | None,
        *,
        steps: int = 1,
        reward: float | None = None,
    ) -> None:
        """Moves the Q of what was `shown` towards `reward` (1 or 0 by default), then offers `lesson` to the store."""
        if success not in (True, False) or not all(isinstance(own, Lesson) for own in shown):
            raise UserError(
                "Give `shown` as `recall` gave it, and `success` as True or False. A score goes in `reward`."
            )
        if not math.isfinite(reward := float(success if reward is None else reward)):
            raise UserError(f"The reward is {reward}. Give a finite number.")
        if self.method == "no_memory":
            return
        with self.bank.transaction():
            counts = self._counts()
            for id in dict.fromkeys(own.entry for own in shown if self.method != "rag"):
                counts["updates"] += self._reward(id, {own.episode for own in shown}, reward)
            counts["episodes"] += 1
            new = {"episode": counts["episodes"], "text": lesson, "success": bool(success)}
            stored = self._admit(self._stored(entry := self.bank.get(_name(task))), new, steps)
            if entry:
                self.bank.update(entry.id, stored)
            else:
                self.bank.add(task, stored, kind=_KIND, name=_name(task))
            self.bank.set_state("experience", counts)

    def lessons(self) -> list[Lesson]:
        return [lesson for entry in self.bank.list(_KIND) for lesson in _lessons(entry)]

    def stats(self) -> dict[str, float]:
        if not (lessons := self.lessons()):
            return {"store_size": 0} | dict.fromkeys(("cold_q_ratio", "feedback_density", "q_mean", "q_std"), math.nan)
        return {
            "store_size": len(lessons),
            "cold_q_ratio": sum(not lesson.updates for lesson in lessons) / len(lessons),
            "feedback_density": self._counts()["updates"] / len(lessons),
            "q_mean": float(np.mean([lesson.q for lesson in lessons])),
            "q_std": float(np.std([lesson.q for lesson in lessons])),
        }

    def _reward(self, id: int, episodes: Collection[int], reward: float) -> int:
        """Gives the number of lessons updated. One that was replaced or deleted since it was shown is not."""
        if not (entry := self.bank.get(id)):
            return 0
        stored = entry.data
        shown = np.array([bool(own) and own["episode"] in episodes for own in stored["lessons"]], bool)
        count = len({stored["lessons"][index]["episode"] for index in np.flatnonzero(shown)})
        if self.method == "romerl":
            slots = kernels.reward_slots(self._slots(stored), shown, reward, self.rate, self.initial_q, self._enabled)
            stored = _from_slots(slots, stored["lessons"])
        else:
            for index in np.flatnonzero(shown):
                stored["q"][index] = float(kernels.update_q(np.float32(stored["q"][index]), True, reward, self.rate))
                stored["updates"][index] += 1
        self.bank.update(id, stored)
        return count

    def _admit(self, stored: Stored, new: Mapping[str, Any], steps: int) -> Stored:
        if new["text"] is None:
            return stored | {"has_failed": stored["has_failed"] or not new["success"]}
        if self.method == "romerl":
            slots = kernels.admit_to_slots(self._slots(stored), new["episode"], new["success"], steps, self._enabled)
            return _from_slots(slots, [*stored["lessons"], new])
        added = {"lessons": new, "q": self.initial_q, "updates": 0}
        return stored | {key: [*stored[key], item] for key, item in added.items()}

    def _stored(self, entry: Entry | None) -> Stored:
        size = len(SLOTS) * (self.method == "romerl")
        empty = {"lessons": [None] * size, "q": [self.initial_q] * size, "updates": [0] * size}
        return entry.data if entry else empty | {"fewest_steps": 0, "has_failed": False}

    @staticmethod
    def _slots(stored: Stored) -> kernels.Slots:
        episodes = [own["episode"] if own else EMPTY for own in stored["lessons"]]
        return kernels.Slots._make(map(np.array, [episodes, *(stored[key] for key in kernels.Slots._fields[1:])]))

    @property
    def _enabled(self) -> tuple[bool, ...]:
        return tuple(slot in self.slots for slot in SLOTS)

    def _counts(self) -> dict[str, Any]:
        return self.bank.state("experience", {"method": self.method, "episodes": 0, "updates": 0})

    def _vector(self, task: str) -> Annotated[HostArray, "D"]:
        return entry.vector if (entry := self.bank.get(_name(task))) else self.bank.embed([task])[0]


def similarity_threshold(vectors: Annotated[HostArray, "N D"], percentile: float = 80) -> float:
    """That percentile of the similarities between tasks, but low enough that a task finds itself despite rounding."""
    pairs = (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]
    return min(float(np.percentile(pairs, percentile)), 0.999) if len(pairs) else 0.0


def _name(task: str) -> str:
    return "task " + hashlib.sha256(task.encode(errors="replace")).hexdigest()[:32]


def _from_slots(slots: kernels.Slots, lessons: Sequence[Mapping[str, Any] | None]) -> Stored:
    stored = {key: value.tolist() for key, value in jax.device_get(slots)._asdict().items()}
    by_episode = {own["episode"]: own for own in lessons if own}
    return {"lessons": [by_episode.get(episode) for episode in stored.pop("episode")], **stored}


def _lessons(entry: Entry) -> list[Lesson]:
    """An episode in two slots is one lesson, with the higher Q."""
    held = zip(entry.data["q"], entry.data["updates"], entry.data["lessons"], strict=True)
    rising = sorted((item for item in held if item[2]), key=lambda item: item[:2])
    return list({own["episode"]: Lesson(entry.id, entry.text, q=q, updates=n, **own) for q, n, own in rising}.values())
