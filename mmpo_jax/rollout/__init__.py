"""The agent protocol, and what runs agents."""

from mmpo_jax.rollout.accounting import contexts
from mmpo_jax.rollout.calls import Act, Agent, Call, Demonstration, Memory, Outcome, Problem, Steps
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.episodes import CallRecord, Episode, Turn
from mmpo_jax.rollout.prompts import Message, Reply, Template, assistant, system, user
from mmpo_jax.rollout.requests import Backend, Request, Sampling
from mmpo_jax.rollout.runner import run_episodes

__all__ = [
    "Act",
    "Agent",
    "Backend",
    "Call",
    "CallRecord",
    "Codec",
    "Demonstration",
    "Episode",
    "Memory",
    "Message",
    "Outcome",
    "Problem",
    "Reply",
    "Request",
    "Sampling",
    "Steps",
    "Template",
    "Turn",
    "assistant",
    "contexts",
    "run_episodes",
    "system",
    "user",
]
