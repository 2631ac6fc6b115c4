"""Conversations in which facts about the user change."""

from mmpo_jax.tasks.supersede.task import Supersede

__all__ = ["Supersede"]
