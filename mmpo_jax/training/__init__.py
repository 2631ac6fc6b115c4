"""Training: a supervised warm start, then RL."""

from mmpo_jax.training.loop import Result, train

__all__ = ["Result", "train"]
