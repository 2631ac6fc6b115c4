"""Which of the memories shown an exchange drew on, by a local model's likelihoods.

Each memory alone is put before the exchange, and the model scores the message and its own answer. A memory counts as
used if that log-likelihood is more than a margin above the median of the memories shown. The message is scored too,
since a small model's answer often owes little to any memory. The median takes out what any memory would add, such as
the speakers' names; so where most of those shown are equally useful, none counts.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmpo_jax.backends import Policy
from mmpo_jax.rollout import Message, Template, system, user

_SYSTEM = Template("You ask questions.")
_ABOUT = Template("Ask a question about this, and answer it:\n{memory}")


class Exchange(NamedTuple):
    message: str
    answer: str
    memories: Sequence[str]  # as they were shown


def likely_sources(policy: Policy, exchanges: Sequence[Exchange], margin: float) -> list[list[int] | None]:
    """For each exchange, the places of the memories used. None if it has fewer than two, or overflows the context."""
    prompts: list[list[Message]] = []
    replies: list[str] = []
    counts = []
    for message, answer, memories in exchanges:
        own = [[system(_SYSTEM), user(_ABOUT.fill(memory=memory))] for memory in memories]
        reply = f"{message}\n{answer}"
        room = policy.context - len(policy.codec.encode_reply(reply))
        if any(len(policy.codec.encode(prompt)) > room for prompt in own):
            own = []
        prompts += own
        replies += [reply] * len(own)
        counts.append(len(own))
    # Without the stop token, since the answer may have been cut off.
    likelihoods = (float(logprobs[:-1].sum()) for logprobs in policy.logprobs(prompts, replies))
    return [_above_median(list(itertools.islice(likelihoods, count)), margin) for count in counts]


def _above_median(likelihoods: Sequence[float], margin: float) -> list[int] | None:
    if len(likelihoods) < 2:
        return None
    median = np.median(likelihoods)
    return [place for place, likelihood in enumerate(likelihoods) if likelihood > median + margin]
