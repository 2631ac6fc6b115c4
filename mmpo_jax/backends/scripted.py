"""Runs an agent on given replies instead of a model's: demonstrations, and a rehearsal at full length."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.errors import UserError
from mmpo_jax.rollout.calls import Agent, Call, Memory, Problem
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.episodes import CallRecord
from mmpo_jax.rollout.prompts import Content, Reply
from mmpo_jax.rollout.requests import Request, Sampling
from mmpo_jax.rollout.runner import check_fit

_REHEARSED_STEPS = 32


class Script:
    """A backend that gives the next of `replies`, or of those that they hold for the request's group."""

    can_score = True

    def __init__(
        self, replies: Iterable[Content] | Mapping[Any, Iterable[Content]], codec: Codec, context: int
    ) -> None:
        self.codec, self.context = codec, context
        by_group = replies if isinstance(replies, Mapping) else {None: replies}
        self._replies = {group: iter(own) for group, own in by_group.items()}

    def respond(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        records = []
        for request in requests:
            text = next(self._replies.get(request.group) or self._replies[None], None)
            if text is None:
                raise UserError("A demonstration has fewer replies than its agent makes calls. Give one for each.")
            records.append(scripted_call(request, text, self.codec))
        return records


def scripted_call(request: Request, text: Content, codec: Codec) -> CallRecord:
    """The call in which the model wrote `text`, cut to the token budget as a sampled reply would be."""
    ids = codec.encode_reply(text)[: None if request.choices else request.max_tokens]
    return CallRecord(request.prompt, ids, np.zeros(len(ids), np.float32), 0.0, codec.reply(ids))


def rehearse(
    agent: Agent, problem: Problem, probe: Callable[[Problem, Content], Call] | None, codec: Codec, context: int
) -> None:
    """Refuses a problem whose prompts outgrow the context when replies take their whole budget.

    It follows the first steps only, and ends at an act, which may have effects.
    """
    filler = int(codec.encode_reply("x")[0])
    steps, reply = agent(problem), None
    for _ in range(_REHEARSED_STEPS):
        try:
            step = steps.send(reply)
        except StopIteration:
            return
        if not isinstance(step, Call | Memory):
            return
        call = step if isinstance(step, Call) else probe and probe(problem, step.content)
        if call:
            prompt = codec.encode(call.messages, call.tools)
            try:
                check_fit(Request(prompt, call.max_tokens, choices=call.choices), codec, context)
            except UserError as error:
                raise UserError(f"Problem {problem.id!r}: {error}") from None
        reply = _longest_reply(step, filler, codec) if isinstance(step, Call) else None


def _longest_reply(call: Call, filler: int, codec: Codec) -> Reply:
    if call.choices:
        return codec.reply(codec.encode_reply(max(call.choices, key=len)))
    return codec.reply(np.full(call.max_tokens, filler))
