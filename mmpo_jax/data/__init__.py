"""Readers for question-answering data."""

from mmpo_jax.data.examples import Document, Example
from mmpo_jax.data.qa import read_qa

__all__ = ["Document", "Example", "read_qa"]
