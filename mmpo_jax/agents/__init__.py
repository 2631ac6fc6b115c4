"""Agents: short generators that know nothing of batches, devices or training."""

from mmpo_jax import moved
from mmpo_jax.agents.consolidate import Consolidate
from mmpo_jax.agents.overwrite import Overwrite
from mmpo_jax.agents.prune import Prune

__all__ = ["Consolidate", "Experience", "Overwrite", "Prune", "Reflecting", "ReflectiveMemory"]
__getattr__ = moved.lazy_names(
    __name__,
    {
        "Experience": "methods.romerl.agent",
        "Reflecting": "methods.rmm.reflection",
        "ReflectiveMemory": "methods.rmm.memory",
    },
)
