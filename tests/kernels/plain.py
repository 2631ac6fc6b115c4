"""Slow float64 versions of the kernels, written from the equations."""

import numpy as np
from scipy import special, stats


def entropy(logits):
    return stats.entropy(special.softmax(np.asarray(logits, np.float64), axis=-1), axis=-1)


def logprobs_and_entropy(hidden, unembed, targets, temperature=1.0):
    logits = np.float64(hidden) @ np.float64(unembed).T / temperature
    return special.log_softmax(logits, axis=-1)[np.arange(len(targets)), targets], entropy(logits)


def standardise(values, floor=0.0):
    values = np.asarray(values, np.float64)
    if len(values) < 2 or np.ptp(values) == 0:
        return np.zeros(len(values))
    return (values - values.mean()) / (max(values.std(ddof=1), floor) + 1e-6)


def mmpo(entropies, outcomes, turns, alpha, floor=0.0):
    bonus = alpha * special.expit(-np.float64(entropies))
    z, advantages = np.zeros(bonus.shape), np.zeros(bonus.shape)
    for depth in range(max(turns)):
        present = turns > depth
        filled = np.where(present, bonus[:, depth], bonus[present, depth].mean())
        z[:, depth] = standardise(filled + outcomes, floor if np.ptp(outcomes) == 0 else 0)
    for rollout, count in enumerate(turns):
        for turn in range(count):
            advantages[rollout, turn] = z[rollout, turn:count].mean()
    return advantages


def causal_attention(q, k, v):
    q, k, v = (np.float64(array) for array in (q, k, v))
    k, v = (np.repeat(array, q.shape[1] // k.shape[1], axis=1) for array in (k, v))
    scores = np.einsum("thd,shd->hts", q, k) / np.sqrt(q.shape[-1])
    weights = special.softmax(np.where(np.tri(len(q), dtype=bool), scores, -np.inf), axis=-1)
    return np.einsum("hts,shd->thd", weights, v)


def forest_attention(q, k, v, slots):
    """Every sequence on its own."""
    out = np.zeros(q.shape)
    for path in slots:
        out[path] = causal_attention(q[path], k[path], v[path])
    return out


def slope(function, point, direction, step=1e-6):
    def at(distance):
        return function(*(np.float64(x) + distance * d for x, d in zip(point, direction, strict=True)))

    return (at(step) - at(-step)) / (2 * step)


def random_sequences(rng, count, vocabulary=3, longest_branch=12):
    """Sequences that branch off each other, with duplicates and with prefixes of others."""
    sequences = [[]]
    for _ in range(count):
        parent = sequences[rng.integers(len(sequences))]
        stem = parent[: rng.integers(len(parent) + 1)]
        sequences.append(stem + rng.integers(vocabulary, size=rng.integers(not stem, longest_branch)).tolist())
    return sequences[1:]
