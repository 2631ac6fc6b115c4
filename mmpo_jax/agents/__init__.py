"""Agents: short generators that know nothing of batches, devices or training."""

from mmpo_jax.agents.consolidate import Consolidate
from mmpo_jax.agents.overwrite import Overwrite
from mmpo_jax.agents.prune import Prune

__all__ = ["Consolidate", "Overwrite", "Prune"]
