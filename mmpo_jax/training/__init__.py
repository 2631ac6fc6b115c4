"""Training: a supervised warm start, then RL."""

from mmpo_jax.training.exporting import export
from mmpo_jax.training.loop import Result, train
from mmpo_jax.training.sweeping import sweep

__all__ = ["Result", "export", "sweep", "train"]
