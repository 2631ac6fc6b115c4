"""What each method gains over plain retrieval, question by question."""

from collections.abc import Sequence

import numpy as np

from mmpo_jax.evaluation.statistics import mean_difference
from mmpo_jax.evaluation.table import Table
from mmpo_jax.reporting import frozen
from mmpo_jax.reporting.comparison import SavedRun

_SCORES = ("recall", "recall_any", "f1")


def gain_table(runs: Sequence[SavedRun]) -> Table:
    """Has no rows for a run that has not evaluated `rag`."""
    cells = []
    for run in runs:
        episodes = frozen.last_evaluations([run])
        plain = episodes.pop("rag", None)
        if plain is None:
            continue
        for name, own in episodes.items():
            label = f"{run.folder}: {name}" if len(runs) > 1 else name
            cells.append([label, *(gain_text(own, plain, score) for score in _SCORES)])
    return Table("Each method less rag, paired by question [95% interval]", ["Method", *_SCORES], cells)


def gain_text(own: Sequence[frozen.Row], plain: Sequence[frozen.Row], score: str) -> str:
    """Empty if the two do not list the same questions, or lack the score, as older runs do."""
    if [row["id"] for row in own] != [row["id"] for row in plain]:
        return ""
    pairs = [(one["scores"].get(score), other["scores"].get(score)) for one, other in zip(own, plain, strict=True)]
    gains = [first - second for first, second in pairs if first is not None and second is not None]
    return f"{mean_difference(np.array([gains])).text()} n={len(gains)}" if gains else ""
