"""What an algorithm or a script may ask of a model, outside any episode."""

import abc
from collections.abc import Mapping, Sequence
from typing import Annotated, TypeAlias

from mmpo_jax.errors import UserError
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.rollout import Call, CallRecord, Codec, Message, Request, Sampling
from mmpo_jax.rollout.prompts import Content
from mmpo_jax.rollout.requests import GREEDY
from mmpo_jax.rollout.runner import check_fit

Prompt: TypeAlias = Sequence[Message | Mapping[str, str]]  # a mapping has a `role` and a `content`


class Policy(abc.ABC):
    """A backend that can also be asked directly. These calls count in no episode's statistics.

    With several hosts, every host must make the same calls.
    """

    codec: Codec
    context: int
    can_score: bool

    @abc.abstractmethod
    def respond(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        """A record for each request, in their order."""

    def generate(
        self, calls: Sequence[Call], sampling: Sampling = GREEDY, *, seed: tuple[int, ...] = ()
    ) -> list[CallRecord]:
        """Answers the calls together.

        Args:
            calls: each one's messages and token budget.
            sampling: greedy by default.
            seed: with a call's place in `calls`, it decides a sampled reply.

        Returns:
            A record for each call. Its `reply.text` is what the model wrote.

        Raises:
            UserError: if a call does not fit the model's context.
        """
        requests = []
        for number, call in enumerate(calls):
            if not isinstance(call, Call):
                raise UserError(f"generate cannot take {call!r:.60}. Give calls, such as Call([user(text)], 64).")
            messages = as_messages(call.messages)
            prompt = self.codec.encode(messages, call.tools)
            request = Request(
                prompt, call.max_tokens, (*seed, number), stop=call.stop, choices=call.choices, messages=messages
            )
            check_fit(request, self.codec, self.context)
            requests.append(request)
        return self.respond(requests, sampling)

    def logprobs(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> list[Annotated[HostArray, "L"]]:
        """Scores given replies at temperature 1. What the prompts have in common is computed once.

        Args:
            prompts: a list of messages for each reply.
            replies: texts, or a `Reply` with the ids that were sampled.

        Returns:
            For each reply, the log-probability of each of its tokens and then of its stop token.

        Raises:
            UserError: from an endpoint, or if a prompt and its reply do not fit the model's context.
        """
        raise UserError(
            "logprobs needs the model's whole next-token distribution, which an endpoint does not give. "
            "Unset endpoint.url, and name a local model."
        )


def as_messages(prompt: Prompt) -> tuple[Message, ...]:
    if isinstance(prompt, str | Message | Mapping) or not prompt or not all(map(_is_message, prompt)):
        raise UserError(f"A prompt cannot be {prompt!r:.60}. Give a list of messages, such as [user(text)].")
    return tuple(one if isinstance(one, Message) else Message(one["role"], one["content"]) for one in prompt)


def _is_message(given: object) -> bool:
    if isinstance(given, Mapping):
        return "role" in given and "content" in given
    return isinstance(given, Message)
