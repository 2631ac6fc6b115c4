"""LifelongAgentBench's database tasks, on SQLite."""

from mmpo_jax.tasks.database.task import Database

__all__ = ["Database"]
