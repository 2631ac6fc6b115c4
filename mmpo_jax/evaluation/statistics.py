"""Estimates with 95% intervals, and paired tests. Resampling is seeded, so a figure is the same each time."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
import scipy.stats

from mmpo_jax.kernels.arrays import HostArray

_RESAMPLES = 4000
FEWEST = 10  # questions; with fewer, a resampled interval is too narrow to decide by


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    n: int

    def text(self, digits: int = 3) -> str:
        if np.isnan(self.mean):
            return "undefined"
        interval = f" [{self.low:.{digits}f}, {self.high:.{digits}f}]" if np.isfinite(self.low) else ""
        return f"{self.mean:.{digits}f}{interval}"


def is_binary(scores: Annotated[HostArray, "..."]) -> bool:
    return bool(np.isin(scores, (0, 1)).all())


def estimate(values: Sequence[float] | Annotated[HostArray, "N"]) -> Estimate:
    """The mean, with Wilson's interval for scores of 0 and 1, and otherwise a percentile bootstrap."""
    scores = np.asarray(values, float)
    if not len(scores):
        return Estimate(np.nan, np.nan, np.nan, 0)
    if is_binary(scores):
        low, high = scipy.stats.binomtest(int(scores.sum()), len(scores)).proportion_ci(method="wilson")
        return Estimate(float(scores.mean()), float(low), float(high), len(scores))
    return _bootstrap(lambda questions: scores[questions].mean(), len(scores))


def mean_difference(differences: Annotated[HostArray, "S N"]) -> Estimate:
    """The mean of paired differences. Both the S seeds and the N questions are resampled."""
    return _bootstrap(lambda questions, seeds: differences[seeds][:, questions].mean(), *differences.shape[::-1])


def mcnemar(wins: int, losses: int) -> float:
    """The exact two-sided p-value, from the pairs in which only one side is right."""
    return float(scipy.stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0


def correlation(x: Annotated[HostArray, "N G"], y: Annotated[HostArray, "N G"], *, within: bool = False) -> Estimate:
    """Pearson's r over G rollouts of N questions, which are resampled whole. A pair with a NaN is left out.

    `within` takes each question's mean away first, as a group's advantages do. Then only the questions in which
    both vary count towards n, and fewer than 10 of them give no interval.
    """
    counted = np.isfinite(x) & np.isfinite(y)

    def centred(values: Annotated[HostArray, "N G"], mask: Annotated[HostArray, "N G"]) -> Annotated[HostArray, "N G"]:
        axis, values = 1 if within else None, np.where(mask, values, 0)
        deviations = mask * (values - values.sum(axis, keepdims=True) / np.maximum(mask.sum(axis, keepdims=True), 1))
        return np.where(np.abs(deviations) > 1e-9, deviations, 0)  # equal values leave a residue

    def pearson(questions: Annotated[HostArray, "N"]) -> float:
        a, b = (centred(values[questions], counted[questions]) for values in (x, y))
        spread = np.sqrt(np.square(a).sum() * np.square(b).sum())
        return (a * b).sum() / spread if spread else np.nan

    result = _bootstrap(pearson, len(x))
    if within:
        result = result._replace(n=int((centred(x, counted).any(1) & centred(y, counted).any(1)).sum()))
    return result if result.n >= FEWEST else result._replace(low=np.nan, high=np.nan)


def _bootstrap(statistic: Callable[..., float], *sizes: int) -> Estimate:
    """`statistic` takes an array of indices for each size. The first size is the estimate's n."""
    rng, value = np.random.default_rng(0), float(statistic(*map(np.arange, sizes)))
    if sizes[0] < 2 or np.isnan(value):
        return Estimate(value, np.nan, np.nan, sizes[0])
    draws = [statistic(*(rng.integers(size, size=size) for size in sizes)) for _ in range(_RESAMPLES)]
    low, high = np.nanpercentile(draws, [2.5, 97.5]).tolist()
    return Estimate(value, low, high, sizes[0])
