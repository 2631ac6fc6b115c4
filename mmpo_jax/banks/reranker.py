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
    """A `Reranker`'s settings. The paper's are `Reranking(scale=1, baseline=0.5, rate=1e-3, decay=0)`.

    Attributes:
        candidates: how many retrieved memories are ranked.
        shown: how many of them are shown.
        scale: multiplies the scores, which Gumbel noise would otherwise swamp.
        temperature: of the softmax in the REINFORCE loss.
        baseline: subtracted from the rewards. None takes the mean reward of the memories shown.
        rate: the learning rate.
        decay: weight decay, as the share that each update removes. Without it the reranker overfits.
        batch: how many recalls make one update.
    """

    candidates: int = 20
    shown: int = 5
    scale: float = 20.0
    temperature: float = 0.5
    baseline: float | None = None
    rate: float = 3e-3
    decay: float = 3e-3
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
    """The result of `Reranker.rank`. Give it back to `learn` with the citations.

    Attributes:
        shown: the memories to put in the prompt, the best first.
        candidates: all that were ranked, in the retriever's order.
        feedback: the vectors and noise of this ranking. `learn` adds the rewards.
    """

    shown: Sequence[Entry]
    candidates: Sequence[Entry] = dataclasses.field(default=(), repr=False)
    feedback: Feedback | None = dataclasses.field(default=None, repr=False, compare=False)


def citation_reward(id: int, shown: Collection[int], cited: Collection[int]) -> int:
    """A memory's reward: +1 if it was cited, -1 if it was shown but not cited, and 0 if it was not shown."""
    if id in cited:
        return 1
    if id in shown:
        return -1
    return 0


@functools.partial(jax.jit, static_argnums=0)
def noisy_scores(settings: Reranking, weights: Annotated[Array, "2 D D"], drawn: Feedback) -> Annotated[Array, "... K"]:
    return settings.scale * rerank_scores(weights, drawn.query, drawn.memories) + drawn.noise


@functools.partial(jax.jit, static_argnums=0)
def reinforce(settings: Reranking, weights: Annotated[Array, "2 D D"], batch: Feedback) -> Annotated[Array, "2 D D"]:
    """The weights after one step of REINFORCE with weight decay."""
    known = batch.rewards != 0
    mean = batch.rewards.sum(-1, keepdims=True) / jnp.maximum(known.sum(-1, keepdims=True), 1)
    baseline = mean if settings.baseline is None else settings.baseline
    advantages = known * (batch.rewards - baseline)

    def loss(weights: Annotated[Array, "2 D D"]) -> Annotated[Array, ""]:
        scores = noisy_scores(settings, weights, batch)
        return rerank_loss(scores, advantages, jnp.isfinite(batch.noise), settings.temperature).mean()

    return (1 - settings.decay) * weights - settings.rate * jax.grad(loss)(weights)


class Reranker:
    """RMM's reranker (Tan et al., arXiv 2503.08026), trained online by REINFORCE on citations.

    Args:
        bank: keeps, for its user, the weights and the feedback that has not yet filled a batch.
        settings: by default, `Reranking()`.
    """

    def __init__(self, bank: Bank, settings: Reranking | None = None) -> None:
        self.bank = bank
        self.settings = settings or Reranking()

    def rank(
        self, query: Annotated[HostArray, "D"], candidates: Sequence[Entry], rng: np.random.Generator | None = None
    ) -> Recall:
        """Chooses which of the retrieved memories to show.

        Args:
            query: the query's embedding.
            candidates: what the retriever found, the best first. Only the first `settings.candidates` are ranked.
            rng: if given, it explores by adding Gumbel noise to the scores.

        Returns:
            A `Recall` with up to `settings.shown` memories shown.
        """
        size = self.settings.candidates
        candidates = candidates[:size]
        if not candidates:
            return Recall(())
        # Padding to `size` keeps one compiled shape. A padding row has noise -inf, so it ranks last.
        memories = np.pad(np.stack([entry.vector for entry in candidates]), ((0, size - len(candidates)), (0, 0)))
        gumbel = rng.gumbel(size=size) if rng else 0
        noise = np.where(np.arange(size) < len(candidates), gumbel, -np.inf)
        drawn = Feedback(query, memories, noise.astype(np.float32), np.zeros(size, np.float32))
        scores = np.asarray(noisy_scores(self.settings, self._weights(len(query)), drawn))
        best_first = np.argsort(-scores, kind="stable")
        count = min(self.settings.shown, len(candidates))
        return Recall([candidates[index] for index in best_first[:count]], candidates, drawn)

    def learn(self, recall: Recall, cited: Collection[int] | None) -> None:
        """Stores a recall's rewards, and updates the weights once a batch is full.

        Args:
            recall: what `rank` returned.
            cited: the ids of the shown memories that the reply used. None means unknown, and teaches nothing.
        """
        if cited is None:
            return
        shown = {entry.id for entry in recall.shown}
        strangers = set(cited) - shown
        if strangers:
            raise UserError(f"{strangers.pop()!r:.60} is not the id of a memory that was shown. Cite only those.")
        if recall.feedback is None:
            return
        rewards = np.zeros_like(recall.feedback.rewards)
        rewards[: len(recall.candidates)] = [citation_reward(entry.id, shown, cited) for entry in recall.candidates]
        batch = [np.asarray(array)[None] for array in recall.feedback._replace(rewards=rewards)]
        with self.bank.transaction():
            waiting = self._load("feedback")
            # Feedback that was stored with another number of candidates cannot join this batch, and is dropped.
            if waiting and Feedback(*waiting).memories.shape[1:] == recall.feedback.memories.shape:
                batch = [np.concatenate(pair) for pair in zip(waiting, batch, strict=True)]
            feedback = Feedback(*batch)
            count, width = feedback.query.shape
            if count >= self.settings.batch:
                self._save("weights", [reinforce(self.settings, self._weights(width), feedback)])
                batch = []
            self._save("feedback", batch)

    def _weights(self, width: int) -> Annotated[HostArray, "2 D D"]:
        stored = self._load("weights")
        return stored[0] if stored else np.zeros((2, width, width), np.float32)

    def _load(self, key: str) -> list[Annotated[HostArray, "..."]]:
        stored = self.bank.state(f"reranker/{key}")
        return list(np.load(io.BytesIO(stored)).values()) if stored else []

    def _save(self, key: str, arrays: Sequence[Annotated[AnyArray, "..."]]) -> None:
        file = io.BytesIO()
        np.savez(file, *arrays)
        self.bank.set_state(f"reranker/{key}", file.getvalue())
