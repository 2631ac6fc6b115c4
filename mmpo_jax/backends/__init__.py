"""What answers an agent's calls: the local engine, a served model, or given replies."""

from mmpo_jax.backends.engine.blocks import Workload
from mmpo_jax.backends.engine.engine import Engine

__all__ = ["Engine", "Workload"]
