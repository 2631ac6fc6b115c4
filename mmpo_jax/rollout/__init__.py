"""The agent protocol, and what runs agents."""

from mmpo_jax.rollout.accounting import contexts
from mmpo_jax.rollout.calls import Act, Agent, Call, Memory, Outcome, Problem, Steps
from mmpo_jax.rollout.episodes import CallRecord, Episode, Turn
from mmpo_jax.rollout.prompts import Message, Reply, Template, assistant, system, user
from mmpo_jax.rollout.scripted import Demonstration

__all__ = [
    "Act",
    "Agent",
    "Call",
    "CallRecord",
    "Demonstration",
    "Episode",
    "Memory",
    "Message",
    "Outcome",
    "Problem",
    "Reply",
    "Steps",
    "Template",
    "Turn",
    "assistant",
    "contexts",
    "system",
    "user",
]
