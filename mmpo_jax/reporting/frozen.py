"""Sums up the episodes and the metrics of runs with a frozen model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.evaluation.heldout import finite, means
from mmpo_jax.evaluation.statistics import estimate
from mmpo_jax.evaluation.table import Table
from mmpo_jax.reporting.comparison import SavedRun, data_label
from mmpo_jax.reporting.plots import Chart, chart
from mmpo_jax.reporting.tables import cost_text
from mmpo_jax.runs import trajectories
from mmpo_jax.runs.position import Position

Row = Mapping[str, Any]

_EPOCH = ("success", "cumulative_success", "cold_q_ratio", "feedback_density", "store_size", "q_std")
_CURVES = ("eval/accuracy", "eval/recall_any", "recall_any", "citations/kappa", *_EPOCH, "llm_calls")
_CITATIONS = ("n", "unread", "cited", "evidence", "precision", "recall", "agreement", "kappa")


def episodes_name(row: Row) -> str:
    return f"{row['method']}_{'eval_' * ('eval/accuracy' in row)}{Position(row['step']).label}"


def heldout_metrics(rows: Sequence[Row], headline: str) -> dict[str, float]:
    """A score counts where it is defined, as recall is for questions with evidence."""
    metrics = means([finite(row["stats"] | row["scores"]) for row in rows])
    metrics |= {"accuracy": metrics.get(headline, math.nan), "n": len(rows)}
    metrics |= {"failed": sum(row["failure"] is not None for row in rows)}
    if "recall_any" in rows[0]["scores"]:
        metrics |= {"recall_n": sum(row["scores"]["recall_any"] is not None for row in rows)}
    return {f"eval/{name}": value for name, value in metrics.items()}


def citation_metrics(rows: Sequence[Row]) -> dict[str, float]:
    """Whether the memories cited are those that hold the labelled evidence. Cohen's kappa is 0 at chance."""
    labelled = [(one["cited"], one["evidence"]) for row in rows for one in row["shown"] if one["evidence"] is not None]
    cited, evidence = np.array([pair for pair in labelled if pair[0] is not None], bool).reshape(-1, 2).T
    n, both, agree = len(cited), (cited & evidence).sum(), (cited == evidence).sum()
    by_chance = cited.sum() * evidence.sum() + (~cited).sum() * (~evidence).sum()
    shares = [(cited.sum(), n), (evidence.sum(), n), (both, cited.sum()), (both, evidence.sum()), (agree, n)]
    ratios = [float(a / b) if b else math.nan for a, b in (*shares, (n * agree - by_chance, n * n - by_chance))]
    return {f"citations/{name}": x for name, x in zip(_CITATIONS, (n, len(labelled) - n, *ratios), strict=True)}


def line(row: Row) -> str:
    shown = [f"{key} {_number(row[key])}" for key in (*_CURVES, "failed", "eval/failed") if _number(row.get(key))]
    return f"{row['method']}, step {row['step']}: {', '.join(shown)}"


def tables(runs: Sequence[SavedRun]) -> list[Table]:
    epochs, citations, heldout = [], [], {}
    for name, run, rows in by_method(runs):
        steps = [row for row in rows if "eval/accuracy" not in row]
        if steps and "cold_q_ratio" in steps[-1]:
            values = [
                *(steps[-1][key] for key in ("step", "n", "failed", *_EPOCH)),
                sum(row["llm_calls"] for row in steps),
            ]
            epochs.append([name, *map(_number, values)])
        elif steps:
            episodes = [episode for row in steps for episode in trajectories.read(run.folder, episodes_name(row))]
            citations.append([name, *map(_number, citation_metrics(episodes).values())])
        for row in [row for row in rows if "eval/accuracy" in row][-1:]:
            heldout[name] = trajectories.read(run.folder, episodes_name(row))
    scores = list(dict.fromkeys(score for own in heldout.values() for row in own for score in row["scores"]))
    cells = [
        [name, *(_estimate(own, score) for score in scores), str(sum(row["failure"] is not None for row in own))]
        for name, own in heldout.items()
    ]
    found = [
        Table(
            "The last epoch, and the calls of all",
            ["Method", "epochs", "tasks", "failed", *_EPOCH, "llm_calls"],
            epochs,
        ),
        Table("Citations against the evidence labels, over the memories shown", ["Method", *_CITATIONS], citations),
        Table("Held-out scores [95% interval]", ["Method", *scores, "failed"], cells),
    ]
    return [table._replace(caption=table.caption + data_label(runs)) for table in found if table.rows]


def curves(runs: Sequence[SavedRun]) -> Iterator[Chart | None]:
    for key in _CURVES:
        lines = {name: [(row["step"], row[key]) for row in rows if key in row] for name, _, rows in by_method(runs)}
        yield chart(key, "step", lines)


def by_method(runs: Sequence[SavedRun]) -> Iterator[tuple[str, SavedRun, list[Row]]]:
    for run in runs:
        for method in dict.fromkeys(row["method"] for row in run.metrics):
            yield f"{run.folder}: " * (len(runs) > 1) + method, run, [r for r in run.metrics if r["method"] == method]


def _estimate(rows: Sequence[Row], score: str) -> str:
    values = [value for row in rows if (value := row["scores"].get(score)) is not None]
    return f"{estimate(values).text()} n={len(values)}" if values else ""


def _number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:,}" if isinstance(value, int) else cost_text(value)
