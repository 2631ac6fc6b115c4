"""Whether the memories that the model cites are those that hold the labelled evidence."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.evaluation.table import Table
from mmpo_jax.reporting import frozen
from mmpo_jax.reporting.comparison import SavedRun
from mmpo_jax.runs import trajectories


def citation_metrics(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Over the memories shown in these episodes. Cohen's kappa is 0 at chance."""
    labelled = [(one["cited"], one["evidence"]) for row in rows for one in row["shown"] if one["evidence"] is not None]
    cited, evidence = np.array([pair for pair in labelled if pair[0] is not None], bool).reshape(-1, 2).T
    n = len(cited)
    both = (cited & evidence).sum()
    agreeing = (cited == evidence).sum()
    by_chance = cited.sum() * evidence.sum() + (~cited).sum() * (~evidence).sum()
    return {
        "citations/n": n,
        "citations/unread": len(labelled) - n,
        "citations/cited": _ratio(cited.sum(), n),
        "citations/evidence": _ratio(evidence.sum(), n),
        "citations/precision": _ratio(both, cited.sum()),
        "citations/recall": _ratio(both, evidence.sum()),
        "citations/agreement": _ratio(agreeing, n),
        "citations/kappa": _ratio(n * agreeing - by_chance, n * n - by_chance),
    }


def citation_table(runs: Sequence[SavedRun]) -> Table:
    cells = []
    for name, run, rows in frozen.by_variant(runs):
        steps = [row for row in rows if "eval/accuracy" not in row]
        if steps:
            episodes = [one for row in steps for one in trajectories.read(run.folder, frozen.episodes_name(row))]
            cells.append([name, *map(frozen.number_text, citation_metrics(episodes).values())])
    header = ["Method", *(key.removeprefix("citations/") for key in citation_metrics([]))]
    return Table("Citations against the evidence labels, over the memories shown", header, cells)


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan
