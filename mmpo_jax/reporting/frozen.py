"""Sums up the episodes and the metrics of runs with a frozen model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmpo_jax.evaluation.heldout import finite, means
from mmpo_jax.evaluation.statistics import estimate
from mmpo_jax.evaluation.table import Table
from mmpo_jax.experiment import registry
from mmpo_jax.reporting.charts import Chart, chart
from mmpo_jax.reporting.comparison import SavedRun, arm_names, data_label, spread_text
from mmpo_jax.reporting.tables import cost_text
from mmpo_jax.runs import trajectories
from mmpo_jax.runs.position import Position

Row = Mapping[str, Any]

_NOT_CURVES = ("step", "warm_step", "n", "failed")


def episodes_name(row: Row) -> str:
    """The name under which the episodes of a row of metrics are saved."""
    label = Position(row["step"]).label
    if "eval/accuracy" in row:
        return f"{row['method']}_eval_{label}"
    return f"{row['method']}_{label}"


def heldout_metrics(rows: Sequence[Row], headline: str) -> dict[str, float]:
    """A score counts where it is defined, as recall is for questions with evidence."""
    metrics = means([finite(row["stats"] | row["scores"]) for row in rows])
    metrics["accuracy"] = metrics.get(headline, math.nan)
    metrics["n"] = len(rows)
    metrics["failed"] = sum(row["failure"] is not None for row in rows)
    return {f"eval/{name}": value for name, value in metrics.items()}


def line(metrics_row: Row, curves: Sequence[str]) -> str:
    keys = ["eval/accuracy", *(curves or _numeric_keys([metrics_row])), "failed", "eval/failed"]
    shown = [f"{key} {number_text(metrics_row[key])}" for key in keys if number_text(metrics_row.get(key))]
    return f"{metrics_row['method']}, step {metrics_row['step']}: {', '.join(shown)}"


def tables(runs: Sequence[SavedRun], own: Sequence[Table] | None = None) -> list[Table]:
    """The methods' `own` tables, by default those of the built-in ones, and then the held-out scores."""
    if own is None:
        own = [table for method, its_runs in _built_in(runs).items() for table in method.tables(its_runs)]
    found = [*own, _heldout(runs), _over_seeds(runs)]
    return [table._replace(caption=table.caption + data_label(runs)) for table in found if table.rows]


def curves(runs: Sequence[SavedRun]) -> Iterator[Chart | None]:
    keys = ["eval/accuracy"]
    for run in runs:
        method = registry.built_in_agent(run.record["config"]["agent"]["name"])
        keys += method.curves if method else _numeric_keys(run.metrics)
    for key in dict.fromkeys(keys):
        lines = {name: [(row["step"], row[key]) for row in rows if key in row] for name, _, rows in by_variant(runs)}
        yield chart(key, "step", lines)


def by_variant(runs: Sequence[SavedRun]) -> Iterator[tuple[str, SavedRun, list[Row]]]:
    """For each variant of each run: a name for it, the run, and its rows of metrics."""
    for run in runs:
        for variant in dict.fromkeys(row["method"] for row in run.metrics):
            name = f"{run.folder}: {variant}" if len(runs) > 1 else variant
            yield name, run, [row for row in run.metrics if row["method"] == variant]


def last_evaluations(runs: Sequence[SavedRun]) -> dict[str, Sequence[Row]]:
    """The episodes of each variant's last evaluation, under its name from `by_variant`."""
    episodes: dict[str, Sequence[Row]] = {}
    for name, run, rows in by_variant(runs):
        evaluations = [row for row in rows if "eval/accuracy" in row]
        if evaluations:
            episodes[name] = trajectories.read(run.folder, episodes_name(evaluations[-1]))
    return episodes


def number_text(value: float | None) -> str:
    if value is None or math.isnan(value):
        return ""
    return f"{value:,}" if isinstance(value, int) else cost_text(value)


def _built_in(runs: Sequence[SavedRun]) -> dict[Any, list[SavedRun]]:
    by_method: dict[Any, list[SavedRun]] = {}
    for run in runs:
        method = registry.built_in_agent(run.record["config"]["agent"]["name"])
        if method:
            by_method.setdefault(method, []).append(run)
    return by_method


def _numeric_keys(rows: Sequence[Row]) -> list[str]:
    """Those of the training rows."""
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if type(value) in (int, float))
    return [key for key in keys if key not in _NOT_CURVES and not key.startswith("eval/")]


def _heldout(runs: Sequence[SavedRun]) -> Table:
    episodes = last_evaluations(runs)
    scores = list(dict.fromkeys(score for own in episodes.values() for row in own for score in row["scores"]))
    cells = []
    for name, own in episodes.items():
        failed = sum(row["failure"] is not None for row in own)
        cells.append([name, *(_estimate(own, score) for score in scores), str(failed)])
    return Table("Held-out scores [95% interval]", ["Method", *scores, "failed"], cells)


def _over_seeds(runs: Sequence[SavedRun]) -> Table:
    """Has no rows unless some runs differ in their seed alone."""
    by_seed: dict[str, dict[int, list[float]]] = {}
    for run, arm in zip(runs, arm_names(runs, "agent.name"), strict=True):
        key = "eval/accuracy" if run.evaluations else run.record["headline"]
        for row in run.metrics:
            if key in row:  # the last one stays
                by_seed.setdefault(f"{arm}: {row['method']}", {})[run.record["config"]["seed"]] = [row[key] or 0]
    cells = [[name, str(len(seeds)), spread_text(list(seeds.values()))] for name, seeds in by_seed.items()]
    if all(len(seeds) == 1 for seeds in by_seed.values()):
        cells = []
    caption = "The last held-out headline score: mean ± standard deviation over seeds"
    if not all(run.evaluations for run in runs):
        caption += ". A run with no held-out problems gives its last step's"
    return Table(caption, ["Method", "Seeds", "Score"], cells)


def _estimate(rows: Sequence[Row], score: str) -> str:
    values = [row["scores"][score] for row in rows if row["scores"].get(score) is not None]
    return f"{estimate(values).text()} n={len(values)}" if values else ""
