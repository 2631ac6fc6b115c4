"""Ranks the signals by how well each tells a question's better rollouts from its worse, and names an algorithm."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from mmpo_jax.algorithms.signals import KINDS
from mmpo_jax.evaluation import statistics
from mmpo_jax.evaluation.measuring import Question
from mmpo_jax.evaluation.statistics import FEWEST, Estimate
from mmpo_jax.evaluation.table import Table
from mmpo_jax.experiment import registry

Ranking: TypeAlias = Mapping[str, Mapping[str, Estimate]]  # by signal, the best first, and then by measure

WITHIN = "r with the score, within a question"
_VARIES = "share of questions where it varies"
_RIVALS = "empty", "distractor", "wrong"


def rank(questions: Sequence[Question]) -> Ranking:
    """Of the signals that were measured."""
    scores = np.array([question["scores"] for question in questions])
    known = [question["signals"]["known"] for question in questions]
    ranking = {}
    for name in KINDS:
        values = np.array([[last.get(name) for last in question["signals"]["last"]] for question in questions], float)
        if np.isnan(values).all():
            continue
        varies = [len(set(own[np.isfinite(own)])) > 1 for own in values]
        row = {WITHIN: statistics.correlation(values, scores, within=True), _VARIES: statistics.estimate(varies)}
        for rival in _RIVALS:
            row[f"gold above {rival}"] = _share_above(known, rival, name)
        ranking[name] = row
    return dict(sorted(ranking.items(), key=lambda item: -np.nan_to_num(item[1][WITHIN].mean, nan=-2)))


def table(ranking: Ranking) -> Table:
    names = list(next(iter(ranking.values())))
    rows = [[signal, *(f"{row[name].text(2)} n={row[name].n}" for name in names)] for signal, row in ranking.items()]
    caption = "Signals of the last memory, the best first [95% interval]. Each is turned so that more is better."
    return Table(caption, ["Signal", *names], rows)


def recommendation(ranking: Ranking) -> str:
    """The flags to train with. A signal counts only if its whole interval lies above 0."""
    for name, row in ranking.items():
        if row[WITHIN].n >= FEWEST and row[WITHIN].low > 0:
            flags = f"--config.algorithm.name={registry.BEST_WITH_A_SIGNAL} --config.algorithm.signal={name}"
            return f"{name} best tells a question's better rollouts from its worse. Use {flags}"
    if all(row[WITHIN].n < FEWEST for row in ranking.values()):
        name = registry.BEST_WITH_A_SIGNAL if "answer_likelihood" in ranking else registry.BEST_WITH_NO_SIGNAL
        return (
            "Too few questions have rollouts that differ, so the signals cannot be ranked. "
            f"Until they can, go by our own comparison on generated puzzles, and use --config.algorithm.name={name}"
        )
    return (
        "No signal is shown to tell a question's better rollouts from its worse. "
        f"Use --config.algorithm.name={registry.BEST_WITH_NO_SIGNAL}"
    )


def _share_above(known: Sequence[Mapping[str, Mapping[str, float]]], rival: str, name: str) -> Estimate:
    """The share of questions whose gold memory has the higher value. A tie counts half."""
    pairs = np.array([[by_kind.get(kind, {}).get(name) for kind in ("gold", rival)] for by_kind in known], float)
    leads = pairs[:, 0] - pairs[:, 1]
    return statistics.estimate((np.sign(leads[np.isfinite(leads)]) + 1) / 2)
