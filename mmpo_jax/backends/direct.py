"""Calls that belong to no episode, and a plain function as a backend."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from mmpo_jax.backends.endpoint import UNLIMITED, EstimatingCodec
from mmpo_jax.errors import UserError
from mmpo_jax.rollout.calls import Call, Problem, Steps
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.episodes import CallRecord
from mmpo_jax.rollout.prompts import Reply, plain_text
from mmpo_jax.rollout.requests import Backend, Request, Sampling
from mmpo_jax.rollout.runner import run_episodes

Chat: TypeAlias = Callable[[list[dict[str, str]]], str]  # from messages with a role and a content to the reply


def replies(
    calls: Sequence[Call], backend: Backend, sampling: Sampling, seed: tuple[int, ...] = ()
) -> list[Reply | str]:
    """Each call's reply, or why it failed. They run as one group, so what their prompts open with is read once."""
    waiting = enumerate(calls)
    got: dict[int, Reply] = {}

    def ask(number: int, call: Call) -> Steps:
        got[number] = yield call
        return ""

    problems = [Problem(id="", question="")]
    [episodes] = run_episodes(
        lambda _: ask(*next(waiting)), problems, backend, sampling, group_size=len(calls), seed=seed, keep_calls=False
    )
    return [got.get(number, episode.failure or "") for number, episode in enumerate(episodes)]


class FunctionBackend:
    can_score, context = False, UNLIMITED

    def __init__(self, chat: Chat) -> None:
        self.codec: Codec = EstimatingCodec()
        self._chat = chat

    def respond(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        return [self._record(request) for request in requests]

    def _record(self, request: Request) -> CallRecord:
        text = self._chat([{"role": one.role, "content": plain_text(one.content)} for one in request.messages])
        if not isinstance(text, str):
            raise UserError(f"The model's function gave {text!r:.60}. Make it return the reply's text.")
        ids = self.codec.encode_reply(text)
        return CallRecord(request.prompt, ids, np.zeros(0, np.float32), np.nan, self.codec.reply(ids), trained=False)
