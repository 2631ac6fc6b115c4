"""Methods in which the model is frozen and a bank learns."""

from mmpo_jax.methods.base import FrozenMethod, TaskMethod
from mmpo_jax.methods.journal import Journal
from mmpo_jax.runs.trajectories import as_row as episode_row

__all__ = ["FrozenMethod", "Journal", "TaskMethod", "episode_row"]
