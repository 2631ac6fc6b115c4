"""Readers for question-answering data and conversations."""

from mmpo_jax.data.conversations import read_conversations
from mmpo_jax.data.dialogues import Conversation
from mmpo_jax.data.examples import Document, Example
from mmpo_jax.data.qa import read_qa

__all__ = ["Conversation", "Document", "Example", "read_conversations", "read_qa"]
