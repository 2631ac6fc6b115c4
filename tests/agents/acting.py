"""A small mission, and ways to play it with given replies."""

import functools

from mmpo_jax.agents import Consolidate, Prune
from mmpo_jax.backends.scripted import Script
from mmpo_jax.config import defaults
from mmpo_jax.config.loading import overridden
from mmpo_jax.rollout import contexts
from mmpo_jax.rollout.requests import GREEDY
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.tasks.objectives import Objectives, Search
from tests import tiny

CODEC = tiny.codec()


def mission(find=lambda query: f"page about {query}", **fields):
    environment = functools.partial(Search, find)
    return Objectives(**{"id": "m", "question": "Q?", "golds": (("x",),), "environment": environment, **fields})


def agent(name="prune", codec=CODEC, **options):
    options = {"name": name, "task_prompt": "{question}", **options}
    config = overridden(defaults(), {f"agent.{key}": value for key, value in options.items()})
    return {"prune": Prune, "consolidate": Consolidate}[name](config, codec)


def play(player, replies, problem=None):
    script = Script(replies, player.codec, 8192)
    return run_episodes(player, [problem or mission()], script, GREEDY, audit=True)[0][0]


def seen(episode):
    """The texts of each call's messages, from the audit log."""
    return [[message.content for message in context] for context in contexts(episode.audit)]
