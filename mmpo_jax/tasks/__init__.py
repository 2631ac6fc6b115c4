"""What agents are asked, and how their answers are scored."""

from mmpo_jax.tasks.interface import Evidence, Reading, Task

__all__ = ["Evidence", "Reading", "Task"]
