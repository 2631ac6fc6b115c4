"""Agents: short generators that know nothing of batches, devices or training."""

from mmpo_jax.agents.consolidate import Consolidate
from mmpo_jax.agents.experience import Experience
from mmpo_jax.agents.overwrite import Overwrite
from mmpo_jax.agents.prune import Prune
from mmpo_jax.agents.reflection import Reflecting
from mmpo_jax.agents.reflective import ReflectiveMemory

__all__ = ["Consolidate", "Experience", "Overwrite", "Prune", "Reflecting", "ReflectiveMemory"]
