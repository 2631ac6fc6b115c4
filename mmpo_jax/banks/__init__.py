"""Stores that outlive an episode, and learn what to retrieve."""

from mmpo_jax.banks.bank import Bank, Entry
from mmpo_jax.banks.experience import ExperienceMemory, Lesson
from mmpo_jax.banks.reranker import Recall, Reranker, Reranking

__all__ = ["Bank", "Entry", "ExperienceMemory", "Lesson", "Recall", "Reranker", "Reranking"]
