"""Sums up scored episodes."""

from collections.abc import Mapping, Sequence

import numpy as np

from mmpo_jax.rollout import Episode

COSTS = (
    "peak_tokens",
    "prompt_tokens",
    "total_tokens",
    "dependency",
    "tool_calls",
    "edits",
    "bad_calls",
    "broke_limit",
)


def means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean over the rows that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}


def finite(row: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in row.items() if value is not None and np.isfinite(value)}


def summarise(episodes: Sequence[Episode], headline: str) -> dict[str, float]:
    """An evaluation's metrics. Failed episodes stay in the denominator."""
    scores = [episode.scores[headline] for episode in episodes]
    summary = {
        **means([episode.stats for episode in episodes]),
        **means([episode.scores for episode in episodes]),
        "accuracy": float(np.mean(scores)),
        "standard_error": float(np.std(scores, ddof=1) / np.sqrt(len(scores))) if len(scores) > 1 else np.nan,
        "n": len(episodes),
        "failed": sum(episode.failure is not None for episode in episodes),
    }
    return {f"eval/{name}": value for name, value in summary.items()}
