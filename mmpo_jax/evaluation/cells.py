"""Sums up the saved results of one method at one length."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mmpo_jax.config.schema import length_unit
from mmpo_jax.evaluation import statistics
from mmpo_jax.evaluation.heldout import finite, means
from mmpo_jax.experiment.setup import Setup

Row = dict[str, Any]

JUDGED = "judged"


def scores(setup: Setup, length: int, rows: Sequence[Row], full_context: Sequence[Row]) -> Iterator[Row]:
    """A row of scores.jsonl for each score. `full_context` has that baseline's results, or none."""
    config, method = setup.config, rows[0]["method"]
    for name in rows[0]["scores"]:
        values = [row["scores"][name] for row in rows]
        tested = full_context and method != "full_context" and name in (config.task.headline, JUDGED)
        yield {
            "model": config.model.name,
            "method": method,
            "length": length,
            "unit": length_unit(config.task),
            "tokens": float(np.mean([row["tokens"] for row in rows])),
            "score": name,
            "headline": name == config.task.headline,
            **statistics.estimate([value or 0 for value in values])._asdict(),
            "failed": sum(not _counts(row, name) for row in rows),
            "stats": means([finite(row["stats"]) for row in rows]),
            "generated_data": setup.task.generated,
            **(_gap(full_context, rows, name) if tested else {}),
        }


def _counts(row: Row, name: str) -> bool:
    return row["failure"] is None and row["scores"][name] is not None


def _gap(full_context: Sequence[Row], bounded: Sequence[Row], name: str) -> Row:
    """Only questions that both finished count: a text that does not fit says nothing of memory."""
    pairs = [pair for pair in zip(full_context, bounded, strict=True) if all(_counts(row, name) for row in pair)]
    if not pairs:
        return {}
    values = np.array([[row["scores"][name] for row in pair] for pair in pairs])
    differences = values[:, 0] - values[:, 1]
    wins, losses = int((differences > 0).sum()), int((differences < 0).sum())
    p = statistics.mcnemar(wins, losses) if statistics.is_binary(values) else None
    return {"gap": statistics.mean_difference(differences[None])._asdict() | {"wins": wins, "losses": losses, "p": p}}
