"""Agents: short generators that know nothing of batches, devices or training."""

from mmpo_jax.agents.overwrite import Overwrite

__all__ = ["Overwrite"]
