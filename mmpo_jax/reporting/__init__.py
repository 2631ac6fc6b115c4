"""Tables, figures and the HTML report."""

from mmpo_jax.reporting.page import report
from mmpo_jax.reporting.plots import plot_forest, plot_metrics

__all__ = ["plot_forest", "plot_metrics", "report"]
