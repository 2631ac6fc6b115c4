"""What answers an agent's calls: the local engine, a served model, or given replies."""

from mmpo_jax.backends.engine.blocks import Workload
from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.backends.policy import Policy

__all__ = ["Engine", "Policy", "Workload"]
