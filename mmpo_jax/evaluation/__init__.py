"""Held-out scores, the probe's diagnosis, and answers about a document. It trains nothing."""

from mmpo_jax import moved
from mmpo_jax.evaluation.asking import ask
from mmpo_jax.evaluation.by_length import evaluate
from mmpo_jax.evaluation.diagnosis import probe

__all__ = ["ask", "evaluate", "plot_forest", "plot_metrics", "probe", "report"]
__getattr__ = moved.lazy_names(__name__, dict.fromkeys(["plot_forest", "plot_metrics", "report"], "reporting"))
