"""RMM's reranker: it learns from citations which of the retrieved memories to show."""

import dataclasses
import functools
import io
import math
from collections.abc import Collection, Sequence
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmpo_jax.banks.bank import Bank, Entry
from mmpo_jax.errors import UserError
from mmpo_jax.kernels import rerank_loss, rerank_scores
from mmpo_jax.kernels.arrays import AnyArray, Array, HostArray


@dataclasses.dataclass(frozen=True)
class Reranking:
    """The paper's settings are `Reranking(scale=1, baseline=0.5, rate=1e-3, decay=0)`."""

    candidates: int = 20
    shown: int = 5
    scale: float = 20.0  # of the scores, which Gumbel noise would otherwise swamp
    temperature: float = 0.5
    baseline: float | None = None  # None is the mean reward of the memories shown
    rate: float = 3e-3
    decay: float = 3e-3  # the share of the weights that each update takes away; without it, it overfits
    batch: int = 4

    def __post_init__(self) -> None:
        if not (1 <= self.shown <= self.candidates and self.batch >= 1):
            raise UserError(f"{self} needs a batch, and from 1 to `candidates` memories shown. Change them.")
        if not (all(0 < x < math.inf for x in (self.scale, self.temperature, self.rate)) and 0 <= self.decay < 1):
            raise UserError(f"{self} needs a scale, temperature and rate above 0, and a decay below 1. Change them.")


class Feedback(NamedTuple):
    query: Annotated[AnyArray, "... D"]
    memories: Annotated[AnyArray, "... K D"]
    noise: Annotated[AnyArray, "... K"]  # -inf where there is no memory
    rewards: Annotated[AnyArray, "... K"]  # +1 cited, -1 not cited, 0 not shown or not known


@dataclasses.dataclass(frozen=True)
class Recall:
    shown: Sequence[Entry]  # the best first
    candidates: Sequence[Entry] = dataclasses.field(default=(), repr=False)
    feedback: Feedback | None = dataclasses.field(default=None, repr=False, compare=False)  # without its rewards


@functools.partial(jax.jit, static_argnums=0)
def noisy_scores(settings: Reranking, weights: Annotated[Array, "2 D D"], drawn: Feedback) -> Annotated[Array, "... K"]:
    return settings.scale * rerank_scores(weights, drawn.query, drawn.memories) + drawn.noise


@functools.partial(jax.jit, static_argnums=0)
def reinforce(settings: Reranking, weights: Annotated[Array, "2 D D"], batch: Feedback) -> Annotated[Array, "2 D D"]:
    known = batch.rewards != 0
    mean = batch.rewards.sum(-1, keepdims=True) / jnp.maximum(known.sum(-1, keepdims=True), 1)
    advantages = known * (batch.rewards - (mean if settings.baseline is None else settings.baseline))

    def loss(weights: Annotated[Array, "2 D D"]) -> Annotated[Array, ""]:
        scores = noisy_scores(settings, weights, batch)
        return rerank_loss(scores, advantages, jnp.isfinite(batch.noise), settings.temperature).mean()

    return (1 - settings.decay) * weights - settings.rate * jax.grad(loss)(weights)


class Reranker:
    """Its weights, and the feedback that has not yet filled a batch, are kept in `bank` for its user."""

    def __init__(self, bank: Bank, settings: Reranking | None = None) -> None:
        self.bank, self.settings = bank, settings or Reranking()

    def rank(
        self, query: Annotated[HostArray, "D"], candidates: Sequence[Entry], rng: np.random.Generator | None = None
    ) -> Recall:
        """With `rng` it explores, by Gumbel noise."""
        size = self.settings.candidates
        if not (candidates := candidates[:size]):
            return Recall(())
        memories = np.pad(np.stack([entry.vector for entry in candidates]), ((0, size - len(candidates)), (0, 0)))
        noise = np.where(np.arange(size) < len(candidates), rng.gumbel(size=size) if rng else 0, -np.inf)
        drawn = Feedback(query, memories, noise.astype(np.float32), np.zeros(size, np.float32))
        order = np.argsort(-np.asarray(noisy_scores(self.settings, self._weights(len(query)), drawn)), kind="stable")
        return Recall([candidates[i] for i in order[: min(self.settings.shown, len(candidates))]], candidates, drawn)

    def learn(self, recall: Recall, cited: Collection[int] | None) -> None:
        """`cited` holds the ids of the shown memories that the reply used. None is unknown, and teaches nothing."""
        if cited is None:
            return
        shown = {entry.id for entry in recall.shown}
        if strangers := set(cited) - shown:
            raise UserError(f"{strangers.pop()!r:.60} is not the id of a memory that was shown. Cite only those.")
        if recall.feedback is None:
            return
        rewards = np.zeros_like(recall.feedback.rewards)
        rewards[: len(recall.candidates)] = [2 * (e.id in cited) - (e.id in shown) for e in recall.candidates]
        batch = [np.asarray(array)[None] for array in recall.feedback._replace(rewards=rewards)]
        with self.bank.transaction():
            if (waiting := self._load("feedback")) and waiting[1].shape[1:] == batch[1].shape[1:]:
                batch = [np.concatenate(pair) for pair in zip(waiting, batch, strict=True)]
            if len(batch[0]) >= self.settings.batch:
                self._save("weights", [reinforce(self.settings, self._weights(batch[0].shape[1]), Feedback(*batch))])
                batch = []
            self._save("feedback", batch)

    def _weights(self, width: int) -> Annotated[HostArray, "2 D D"]:
        return (self._load("weights") or [np.zeros((2, width, width), np.float32)])[0]

    def _load(self, key: str) -> list[Annotated[HostArray, "..."]]:
        stored = self.bank.state(f"reranker/{key}")
        return list(np.load(io.BytesIO(stored)).values()) if stored else []

    def _save(self, key: str, arrays: Sequence[Annotated[AnyArray, "..."]]) -> None:
        np.savez(file := io.BytesIO(), *arrays)
        self.bank.set_state(f"reranker/{key}", file.getvalue())
