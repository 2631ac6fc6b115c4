"""Held-out scores, the probe's diagnosis, reports, and answers about a document."""

from mmpo_jax.evaluation.asking import ask
from mmpo_jax.evaluation.by_length import evaluate
from mmpo_jax.evaluation.diagnosis import probe
from mmpo_jax.evaluation.plots import plot_forest, plot_metrics
from mmpo_jax.evaluation.reporting import report

__all__ = ["ask", "evaluate", "plot_forest", "plot_metrics", "probe", "report"]
